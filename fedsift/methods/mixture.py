"""Tell noisy from clean by a mixture of two Gaussians, as FedCorr, FedNoRo and FedGR do."""

from collections import Counter
from warnings import catch_warnings

import numpy as np
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import threadpool_limits

_MOST_POINTS = 20_000


def lower_chances(centres: NDArray[np.float64], counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return, for each bin of a histogram, the probability of the component with the lower mean."""
    from sklearn.exceptions import ConvergenceWarning  # slow to import
    from sklearn.mixture import GaussianMixture

    if np.count_nonzero(counts) < 2:
        return np.ones(len(centres))
    values = np.repeat(centres, np.ceil(counts * min(1, _MOST_POINTS / counts.sum())).astype(int))
    mixture = GaussianMixture(2, tol=1e-2, reg_covar=5e-4, max_iter=50, random_state=0)
    with catch_warnings(action="ignore", category=ConvergenceWarning), threadpool_limits(1):
        chances = mixture.fit(values[:, None]).predict_proba(centres[:, None])
    return np.asarray(chances[:, mixture.means_.argmin()])


def upper_component(points: ArrayLike, fits: int = 1) -> NDArray[np.bool_]:
    """Mark the values, or rows of values, that fall to the component with the larger mean.

    Several ``fits`` from different starts vote. Points that are all equal have no upper part.
    """
    from sklearn.exceptions import ConvergenceWarning  # slow to import
    from sklearn.mixture import GaussianMixture

    values = np.asarray(points, float)
    values = values[:, None] if values.ndim == 1 else values
    if len(np.unique(values, axis=0)) < 2:
        return np.zeros(len(values), bool)
    votes: Counter[bytes] = Counter()
    with catch_warnings(action="ignore", category=ConvergenceWarning), threadpool_limits(1):
        for start in range(fits):
            mixture = GaussianMixture(2, random_state=start)
            upper = mixture.fit_predict(values) == mixture.means_.sum(1).argmax()
            votes[(upper & ~upper.all()).tobytes()] += 1
    return np.frombuffer(votes.most_common(1)[0][0], bool).copy()
