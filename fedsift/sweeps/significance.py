"""How far the mean of a few seeds can be trusted."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

Values = NDArray[np.float64]


def interval(values: Values) -> tuple[float, float]:
    """Return the 95% confidence interval of the mean of two or more values."""
    margin = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - margin), float(values.mean() + margin)


def p_value(differences: Values) -> float:
    """Return that of the two-sided paired t-test; NaN unless the differences vary."""
    if len(differences) < 2 or np.allclose(differences, differences[0], rtol=1e-9, atol=1e-12):
        return math.nan
    t = differences.mean() / differences.std(ddof=1) * math.sqrt(len(differences))
    return float(2 * stdtr(len(differences) - 1, -abs(t)))


def holm(chances: Sequence[float]) -> Values:
    """Raise p values, to bound the chance of any false finding among them (Holm, 1979)."""
    raised = np.array(chances, float)
    order = raised.argsort()[: np.isfinite(raised).sum()]
    raised[order] = np.maximum.accumulate(raised[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return raised
