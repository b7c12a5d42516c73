"""FedProx (Li et al., MLSys 2020): a site minimises F_k(w_k) + (μ / 2) ‖w_k − w‖²."""

from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.client.training import ModelRequest
from fedsift.core.task import task
from fedsift.core.trainer import Batch
from fedsift.methods.losses import squared_distance
from fedsift.models.networks.network import Network
from fedsift.strategies.fedavg import FedAvg, FedAvgState, scored_update
from fedsift.strategies.stopping import ScoredUpdate


@task
def train(context: TaskContext, request: ModelRequest) -> ScoredUpdate:
    mu: float = context.settings.proximal

    def loss(network: Network, batch: Batch) -> Tensor:
        own = context.trainer.loss(network, batch)
        return own + mu / 2 * squared_distance(network, request.model.weights)

    return scored_update(context, request, loss)


class FedProx(FedAvg[FedAvgState]):
    """FedAvg, with each site held near the shared network."""

    tasks = (train,)
