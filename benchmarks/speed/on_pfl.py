"""pfl-research, with one process for each core under torchrun, and its evaluation shared out."""

import os
import sys
import time
from functools import partial
from itertools import chain

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.central_evaluation import CentralEvaluationCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn

from benchmarks.speed.work import TEST_BATCH, open_work


class Scored(nn.Module):
    """A network with the two methods that pfl calls."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return a batch's cross-entropy."""
        if not self.training:
            self.train()
        return nn.functional.cross_entropy(self.model(images), labels)

    @torch.no_grad()
    def metrics(self, images: Tensor, labels: Tensor) -> dict[str, Weighted]:
        """Return a batch's accuracy."""
        if self.training:
            self.eval()
        right = (self.model(images).argmax(1) == labels).sum()
        return {"accuracy": Weighted(int(right), len(labels))}


class Timed(CentralEvaluationCallback):
    """Scores the model after each round, and notes the time."""

    def __init__(self, test_rows: Dataset) -> None:
        super().__init__(test_rows, NNEvalHyperParams(TEST_BATCH), format_fn=str)
        self.ends = []
        self.accuracy = 0.0

    def after_central_iteration(self, *arguments, **named) -> tuple[bool, Metrics]:
        """Score as pfl does, and keep the accuracy and the time."""
        stop, metrics = super().after_central_iteration(*arguments, **named)
        self.accuracy = metrics.to_simple_dict(to_lowercase=True).get("accuracy")
        self.ends.append(time.time())
        return stop, metrics


def shuffled(sites: list[tuple[Tensor, Tensor]], site: int) -> Dataset:
    """Return a site's rows in a new order, as pfl does not shuffle them itself."""
    order = torch.randperm(len(sites[site][1]))
    return Dataset([tensor.index_select(0, order) for tensor in sites[site]], user_id=str(site))


def main(folder: str) -> None:
    """Do this process's share of the folder's work. The first process reports."""
    torch.set_num_threads(1)
    work = open_work(folder)
    torch.manual_seed(work["seed"])
    np.random.seed(work["seed"])  # noqa: NPY002  (pfl's processes agree through it)
    scored = Scored(work.model())
    # pfl averages parameters alone. The others also average BatchNorm's statistics.
    statistics = {name: t for name, t in scored.named_buffers() if t.is_floating_point()}
    central = torch.optim.SGD([*scored.parameters(), *statistics.values()], lr=1.0)
    model = PyTorchModel(scored, work.optimizer(), central)
    model.variable_map.update(statistics)

    # All sites are of one size, so there is nothing for pfl to balance.
    order = chain.from_iterable(work.participants)
    sites = FederatedDataset(partial(shuffled, work.sites()), partial(next, order))
    timed = Timed(Dataset(list(work.rows("test"))))
    never = work["rounds"] + 1  # the interval at which pfl would also score at the sites
    FederatedAveraging().run(
        NNAlgorithmParams(work["rounds"], never, len(work.participants[0]), None),
        SimulatedBackend(sites, None, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(work["trainer.batch-size"], 1, work["trainer.learning-rate"]),
        NNEvalHyperParams(TEST_BATCH),
        [timed],
        send_metrics_to_platform=False,
    )
    if os.environ["RANK"] == "0":
        work.report(timed.ends, timed.accuracy)
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an ordinary exit


if __name__ == "__main__":
    main(sys.argv[1])
