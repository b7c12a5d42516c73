"""What PTA and its baselines share: the published recipe, and a site's rows as one matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fedsift.config.schema import Config
from fedsift.data.traits import Traits, is_sparse
from fedsift.models.heads import Shallow, scaled
from fedsift.models.network import Network
from fedsift.models.sparse_matrix import SparseMatrix

if TYPE_CHECKING:
    from fedsift.client.site import Site


def recipe(config: Config, traits: Traits, published_rate: float) -> dict[str, Any]:
    """Return the defaults for a shallow network that takes all of a site's rows in each step."""
    common = {"model.name": "shallow", "trainer.batch-size": 0, "trainer.weight-decay": 0}
    if traits.stopping:
        common["trainer.schedule"] = "constant"
    if config.strategy.name == "fedsgd":
        return common | {
            "rounds": 2000 if traits.stopping else 200,
            "patience": 100,
            "model.scaling": "sum" if traits.sparse else "none",
            "trainer.learning-rate": published_rate if traits.sparse else 0.01,
        }
    # Adam at those rates needs its state, and drifts far at a site that holds few classes.
    return common | {
        "rounds": 200 if traits.stopping else 40,
        "model.scaling": "length" if traits.sparse or not traits.images else "none",
        "trainer.epochs": 10,
        "trainer.learning-rate": 0.5 if traits.sparse else 0.1,
    }


def all_logits(network: Network, site: Site, device: str) -> Tensor:
    """Return a shallow network's outputs for all rows, using their zeros if there are many."""

    def whole() -> Tensor | SparseMatrix:
        if not is_sparse(site.rows.numpy()):
            return site.rows.to(device)
        return SparseMatrix.of(scaled(site.rows, network.architecture.scaling).numpy(), device)

    logits: Tensor = network(site.resident("whole", whole))
    return logits


def first_layer_norm(network: Network) -> Tensor:
    """Return ‖W₁‖² / 2 for a shallow network, and 0 for any other."""
    if not isinstance(network.head, Shallow):
        return torch.zeros(())
    return network.head.first.weight.square().sum() / 2
