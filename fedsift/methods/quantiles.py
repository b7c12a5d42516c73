"""Where to cut standard scores into pieces with equally many rows, from summed histograms.

The sites count their `histograms` in the `first_edges`, and again after `refine_edges` has moved
those to where the rows are. The second count gives the `knots` of the piecewise model. That model
encodes a number as one *ramp* for each piece, which rises from 0 to 1 between the piece's knots.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from fedsift.core.arrays import FloatArray

_MAX_SCORE = 10.01  # standard scores are clipped at 10
_MIN_CELL_ROWS = 1.5  # a smaller count may be only the jitter that hides single rows


def first_edges(columns: int, cells: int) -> FloatArray:
    """Return columns × (cells + 1) edges that span all standard scores, and are closest near 0."""
    edges = np.sinh(np.linspace(-1, 1, cells + 1) * np.arcsinh(2 * _MAX_SCORE)) / 2
    return np.tile(edges, (columns, 1))


def histograms(values: FloatArray, edges: FloatArray) -> FloatArray:
    """Count n × columns values between columns × (cells + 1) edges. Return columns × cells."""
    cell_count = edges.shape[1] - 1
    counts = []
    for column_edges, column in zip(edges, values.T, strict=True):
        cells = column_edges[1:-1].searchsorted(column)
        counts.append(np.bincount(cells, minlength=cell_count))
    return np.array(counts)


def refine_edges(edges: FloatArray, counts: FloatArray) -> FloatArray:
    """Move one column's edges to where its rows are.

    A cell weighs the square root of its count, so that one common value does not draw all edges.
    """
    weights = np.sqrt(counts * (counts > _MIN_CELL_ROWS)) + 1e-6
    cumulative = np.append(0, weights.cumsum())
    even_steps = np.linspace(0, cumulative[-1], len(edges))
    return np.asarray(np.interp(even_steps, cumulative, edges))


def knots(edges: FloatArray, counts: FloatArray, pieces: int) -> tuple[FloatArray, FloatArray]:
    """Return one column's pieces + 1 knots, and the mean of each piece's ramp over the rows.

    A value that very many rows have, such as 0, counts for half a piece.
    """
    is_filled = counts > _MIN_CELL_ROWS
    if is_filled.sum() < 2:
        return normal_knots(pieces)
    centres = ((edges[1:] + edges[:-1]) / 2)[is_filled]
    rows = counts[is_filled]

    max_weight = max(rows.sum() / pieces / 2, np.median(rows))
    weights = rows.clip(max=max_weight)
    levels = (weights.cumsum() - weights / 2) / weights.sum()  # the quantile of each centre
    positions = np.interp(np.linspace(levels[0], levels[-1], pieces + 1), levels, centres)

    ramps = ((centres[:, None] - positions[:-1]) / np.diff(positions)).clip(0, 1)
    return positions, rows @ ramps / rows.sum()


def normal_knots(pieces: int) -> tuple[FloatArray, FloatArray]:
    """Return the `knots` and mean ramps of a column with a standard normal distribution."""
    positions = ndtri((np.arange(pieces + 1) + 0.5) / (pieces + 1))
    midpoints = (positions[1:] + positions[:-1]) / 2
    return positions, 1 - ndtr(midpoints)
