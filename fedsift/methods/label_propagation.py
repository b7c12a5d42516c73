"""Label propagation (Zhu and Ghahramani, 2002), on a sparse graph.

With weights W and P = D⁻¹W, an unlabelled row's scores say where a random walk from it is
absorbed: F_u = (I − P_uu)⁻¹ P_ul Y_l. Times D, that is a symmetric system in the Laplacian.

A walk may also leave the graph, for another site's nodes or for a model's opinion. ``leak`` (n)
is the weight of a row's links to the outside, and ``inflow`` (n × C) the weighted sum of the
scores at their far ends.
"""

from typing import Literal

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu
from scipy.special import entr

from fedsift.methods.neighbours import Array, conjugate_gradients

Solver = Literal["iterative", "direct"]

_TOLERANCE = 1e-12
_VALUES_PER_SOLVE = 2**22  # bounds the memory of a large graph with many classes


def propagate(
    weights: sparse.csr_array,
    labels: Array,
    solver: Solver = "iterative",
    leak: Array | None = None,
    inflow: Array | None = None,
) -> Array:
    """Return n × C scores. ``weights`` is symmetric; a row of zeros in ``labels`` is unlabelled.

    A row from which no walk is absorbed keeps its zeros, which mark it as having no evidence.
    """
    scores = labels.astype(np.float64)
    labelled = labels.any(1)
    leak = np.zeros(len(labels)) if leak is None else leak
    _, components = connected_components(weights, directed=False)
    free = np.flatnonzero(~labelled & np.isin(components, components[labelled | (leak > 0)]))
    if not len(free):
        return scores
    links = weights[free].astype(np.float64)
    right = links @ scores if inflow is None else links @ scores + inflow[free]
    system = sparse.csr_array(sparse.diags_array(links.sum(1) + leak[free]) - links[:, free])
    if solver == "direct":
        scores[free] = splu(system.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0).solve(right)
    else:
        width = max(1, _VALUES_PER_SOLVE // len(free))
        for start in range(0, right.shape[1], width):
            block = slice(start, start + width)
            scores[free, block] = conjugate_gradients(system, right[:, block], _TOLERANCE)
    return np.maximum(scores, 0, out=scores)


def as_shares(scores: Array) -> Array:
    """Scale each row to sum to 1. A row of zeros stays so."""
    totals = scores.sum(1, keepdims=True)
    return np.asarray(scores / np.where(totals > 0, totals, 1))


def by_certainty(shares: Array) -> Array:
    """Weight each row of shares by 1 − entropy / log C."""
    certainty = 1 - entr(shares).sum(1, keepdims=True) / np.log(shares.shape[1])
    return np.asarray(shares * certainty.clip(min=0))


def balanced(soft: Array) -> Array:
    """Give the classes equal weight in all, but raise none more than twofold.

    Walks favour the classes that happen to have more labels, or labels in better places.
    """
    mass = soft.sum(0)
    return np.asarray(soft * mass.mean() / np.maximum(mass, mass.mean() / 2 or 1))
