"""What trainers on graphs share: nearest neighbours where there is no graph, and PTA's recipe."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsift.config.schema import Config
from fedsift.core.errors import InputError
from fedsift.core.site import Site
from fedsift.core.stats import SPARSE, DatasetInfo
from fedsift.data.graph import Adjacency
from fedsift.methods.neighbours import neighbour_graph
from fedsift.models.networks.heads import Shallow, scale_rows
from fedsift.models.networks.network import Network
from fedsift.models.networks.sparse_matrix import SparseMatrix

MAX_ROWS = 200_000  # the search compares every pair


def check_size(rows: dict[str, int]) -> None:
    if (most := max(rows.values())) > MAX_ROWS:
        raise InputError(
            f"{max(rows, key=rows.__getitem__)} has {most:,} rows; nearest neighbours are sought "
            f"among at most {MAX_ROWS:,}. Set data.limit, or trainer.name=ce."
        )


def nearest_graph(site: Site, neighbours: int, among: NDArray[np.bool_] | None = None) -> Adjacency:
    """Return the graph over the site's rows, or over some of them."""
    chosen = slice(None) if among is None else among
    return site.cached("nearest", lambda: neighbour_graph(site.flat_rows()[chosen], neighbours))


def recipe(config: Config, info: DatasetInfo, published_rate: float) -> dict[str, Any]:
    """Return the defaults for a shallow network that takes all of a site's rows in each step."""
    common = {"model.name": "shallow", "trainer.batch-size": 0, "trainer.weight-decay": 0}
    if info.stopping:
        common["trainer.schedule"] = "constant"
    if config.strategy.name == "fedsgd":
        return common | {
            "rounds": 2000 if info.stopping else 200,
            "patience": 100,
            "model.scaling": "sum" if info.sparse else "none",
            "trainer.learning-rate": published_rate if info.sparse else 0.01,
        }
    # Adam at those rates needs its state, and drifts far at a site that holds few classes.
    return common | {
        "rounds": 200 if info.stopping else 40,
        "model.scaling": "length" if info.sparse or not info.images else "none",
        "trainer.epochs": 10,
        "trainer.learning-rate": 0.5 if info.sparse else 0.1,
    }


def all_logits(network: Network, site: Site, device: str) -> Tensor:
    """Return a shallow network's outputs for all rows, using their zeros if there are many."""

    def whole() -> Tensor | SparseMatrix:
        rows, dense = site.features, site.rows
        if not isinstance(dense, Tensor):
            dense = torch.from_numpy(np.asarray(dense))
        takes_sparse = rows.ndim == 2 and not isinstance(network.head, nn.Identity)
        if not takes_sparse or (rows != 0).mean() >= SPARSE or rows.min() < 0:
            return dense.to(device)
        return SparseMatrix.of(scale_rows(dense, network.architecture.scaling).numpy(), device)

    logits: Tensor = network(site.cached("whole", whole))
    return logits


def first_layer_norm(network: Network) -> Tensor:
    """Return ‖W₁‖² / 2 for a shallow network, and 0 for any other."""
    if not isinstance(network.head, Shallow):
        return torch.zeros(())
    return network.head.first.weight.square().sum() / 2
