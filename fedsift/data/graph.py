"""Graphs over rows: undirected, weighted and sparse."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fedsift.core.errors import InputError
from fedsift.data.array_types import Features

Adjacency: TypeAlias = sparse.csr_array
"""The symmetric n × n matrix of the edges' weights, as float32, with nothing on its diagonal."""

MAX_EDGES = 50_000_000
_MAX_WEIGHT = 1e30

FEATURELESS = "The nodes have no features, so only the trainer labelprop can tell them apart."
"""The note on a graph for which `is_featureless` holds."""


def undirected(
    first: NDArray[Any], second: NDArray[Any], weights: NDArray[Any], nodes: int, source: str
) -> Adjacency:
    """Return the graph that joins the two nodes of each of m edges in both directions.

    Loops and edges of weight 0 are dropped. An edge that is repeated keeps its largest weight.

    Args:
        first: The m nodes at which the edges start, numbered from 0.
        second: The m nodes at which they end.
        weights: Their m weights.
        nodes: The number of nodes.
        source: Where the edges are from, for messages.

    Raises:
        InputError: If there are too many edges, or a weight is negative, huge or NaN.
    """
    if len(weights) > MAX_EDGES:
        raise InputError(f"{source} has {len(weights):,} edges; the limit is {MAX_EDGES:,}.")
    is_valid = (weights >= 0) & (weights < _MAX_WEIGHT)
    if not is_valid.all():
        edge = is_valid.argmin()
        raise InputError(f"{source}: edge {edge} has weight {weights[edge]}, not 0 or more.")

    # With the heaviest edges first, the first edge between two nodes is the one to keep.
    edges = np.flatnonzero((first != second) & (weights > 0))
    edges = edges[np.argsort(-weights[edges].astype(np.float32), kind="stable")]
    low = np.minimum(first[edges], second[edges]).astype(np.int32)
    high = np.maximum(first[edges], second[edges]).astype(np.int32)
    _, heaviest = np.unique(low.astype(np.int64) * nodes + high, return_index=True)

    kept_weights = weights[edges[heaviest]].astype(np.float32)
    upper = Adjacency((kept_weights, (low[heaviest], high[heaviest])), shape=(nodes, nodes))
    return Adjacency(upper + upper.T)


def is_featureless(features: Features) -> bool:
    """Say whether rows have only the constant feature that stands in for a graph's lack of any."""
    return features.shape[1:] == (1,) and bool((features == 1).all())
