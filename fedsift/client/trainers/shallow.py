"""Run a shallow network on all of a site's rows at once, as training on a graph does."""

import numpy as np
import torch
from torch import Tensor, nn

from fedsift.core.site import Site
from fedsift.core.stats import SPARSE
from fedsift.models.networks.heads import Shallow, scale_rows
from fedsift.models.networks.network import Network
from fedsift.models.networks.sparse_matrix import SparseMatrix


def all_logits(network: Network, site: Site, device: str) -> Tensor:
    """Return a shallow network's n × C outputs for all of a site's rows, with their gradient."""
    rows = site.cached("whole", lambda: _all_rows(network, site, device))
    logits: Tensor = network(rows)
    return logits


def first_layer_norm(network: Network) -> Tensor:
    """Return ‖W₁‖² / 2 for a shallow network, and 0 for any other."""
    if not isinstance(network.head, Shallow):
        return torch.zeros(())
    return network.head.first.weight.square().sum() / 2


def _all_rows(network: Network, site: Site, device: str) -> Tensor | SparseMatrix:
    """Return the rows on the device, as a sparse matrix if they are like counts of words."""
    features = site.features
    rows = site.rows
    if not isinstance(rows, Tensor):
        rows = torch.from_numpy(np.asarray(rows))

    takes_sparse = features.ndim == 2 and not isinstance(network.head, nn.Identity)
    if not takes_sparse or (features != 0).mean() >= SPARSE or features.min() < 0:
        return rows.to(device)
    scaled = scale_rows(rows, network.architecture.scaling)
    return SparseMatrix.of(scaled.numpy(), device)
