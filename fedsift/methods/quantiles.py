"""Where to cut standard scores into pieces with equally many rows, from summed histograms."""

import numpy as np
from scipy.special import ndtr, ndtri

from fedsift.methods.neighbours import Array

_REACH = 10.01  # standard scores are clipped at 10
_LEAST_ROWS = 1.5  # in a cell; fewer may be jitter


def first_edges(columns: int, cells: int) -> Array:
    """Return columns × (cells + 1) edges, which are closest around 0."""
    edges = np.sinh(np.linspace(-1, 1, cells + 1) * np.arcsinh(2 * _REACH)) / 2
    return np.tile(edges, (columns, 1))


def histograms(values: Array, edges: Array) -> Array:
    """Count n × columns values in each column's cells."""
    pairs, cells = zip(edges, values.T, strict=True), edges.shape[1] - 1
    return np.array([np.bincount(e[1:-1].searchsorted(v), minlength=cells) for e, v in pairs])


def refined(edges: Array, counts: Array) -> Array:
    """Move one column's edges to where its rows are. One common value does not draw them all."""
    weights = np.sqrt(counts * (counts > _LEAST_ROWS)) + 1e-6
    cumulative = np.append(0, weights.cumsum())
    return np.asarray(np.interp(np.linspace(0, cumulative[-1], len(edges)), cumulative, edges))


def knots(edges: Array, counts: Array, pieces: int) -> tuple[Array, Array]:
    """Return one column's pieces + 1 knots, and each piece's mean `ramp` over the rows.

    A value that very many rows have, such as 0, counts for half a piece.
    """
    filled = counts > _LEAST_ROWS
    if filled.sum() < 2:
        return normal_knots(pieces)
    middles, rows = ((edges[1:] + edges[:-1]) / 2)[filled], counts[filled]
    weights = rows.clip(max=max(rows.sum() / pieces / 2, np.median(rows)))
    shares = (weights.cumsum() - weights / 2) / weights.sum()
    found = np.interp(np.linspace(shares[0], shares[-1], pieces + 1), shares, middles)
    ramps = ((middles[:, None] - found[:-1]) / np.diff(found)).clip(0, 1)
    return found, rows @ ramps / rows.sum()


def normal_knots(pieces: int) -> tuple[Array, Array]:
    """Return the same for a normal distribution."""
    found = ndtri((np.arange(pieces + 1) + 0.5) / (pieces + 1))
    return found, 1 - ndtr((found[1:] + found[:-1]) / 2)
