"""FedProx (Li et al., MLSys 2020): a site minimises F_k(w_k) + (μ / 2) ‖w_k − w‖²."""

from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.client.shared_model import ModelRequest
from fedsift.core.task import task
from fedsift.core.trainer import Batch
from fedsift.methods.losses import squared_distance
from fedsift.models.networks.network import Network
from fedsift.strategies.fedavg import FedAvg, FedAvgState
from fedsift.strategies.fedavg import scored_update as local_update
from fedsift.strategies.stopping import ScoredUpdate as Update


@task
def train(context: TaskContext, request: ModelRequest) -> Update:
    """Train on the trainer's loss, plus the proximal term."""
    mu: float = context.settings.proximal

    def loss(network: Network, batch: Batch) -> Tensor:
        trainer_loss = context.trainer.loss(network, batch)
        return trainer_loss + mu / 2 * squared_distance(network, request.model.weights)

    return local_update(context, request, loss)


class FedProx(FedAvg[FedAvgState]):
    """FedAvg, with each site held near the shared network."""

    tasks = (train,)
