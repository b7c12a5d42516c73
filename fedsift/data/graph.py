"""Graphs over rows: undirected, weighted and sparse."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fedsift.core.errors import InputError

Adjacency: TypeAlias = sparse.csr_array

MAX_EDGES = 50_000_000


def undirected(
    first: NDArray[Any], second: NDArray[Any], weights: NDArray[Any], nodes: int, source: str
) -> Adjacency:
    """Join the nodes of each pair both ways, without loops. A repeat keeps its largest weight."""
    if len(weights) > MAX_EDGES:
        raise InputError(f"{source} has {len(weights):,} edges; the limit is {MAX_EDGES:,}.")
    if not (sound := (weights >= 0) & (weights < 1e30)).all():
        place = sound.argmin()
        raise InputError(f"{source}: edge {place} has weight {weights[place]}, not 0 or more.")
    kept = np.flatnonzero((first != second) & (weights > 0))
    kept = kept[np.argsort(-weights[kept].astype(np.float32), kind="stable")]
    low = np.minimum(first[kept], second[kept]).astype(np.int32)
    high = np.maximum(first[kept], second[kept]).astype(np.int32)
    _, heaviest = np.unique(low.astype(np.int64) * nodes + high, return_index=True)
    edges = weights[kept[heaviest]].astype(np.float32), (low[heaviest], high[heaviest])
    upper = Adjacency(edges, shape=(nodes, nodes))
    return Adjacency(upper + upper.T)
