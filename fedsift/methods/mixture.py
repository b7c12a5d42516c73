"""Tell noisy from clean by a mixture of two Gaussians, as FedCorr, FedNoRo and FedGR do."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from warnings import catch_warnings

import numpy as np
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import threadpool_limits

_MAX_POINTS = 20_000  # a histogram of more is scaled down before the fit


def upper_component(points: ArrayLike, fits: int = 1) -> NDArray[np.bool_]:
    """Mark the points that belong to the component with the larger mean.

    Args:
        points: n values, or n × d. If they are all equal, none is marked.
        fits: How many mixtures to fit, from different starts. The most common split wins.
    """
    from sklearn.mixture import GaussianMixture  # slow to import

    values = np.asarray(points, float)
    if values.ndim == 1:
        values = values[:, None]
    if len(np.unique(values, axis=0)) < 2:
        return np.zeros(len(values), bool)

    votes: Counter[bytes] = Counter()
    with _quietly_on_one_thread():
        for seed in range(fits):
            mixture = GaussianMixture(2, random_state=seed)
            components = mixture.fit_predict(values)
            is_upper = components == mixture.means_.sum(1).argmax()
            if is_upper.all():  # the fit has found no split
                is_upper[:] = False
            votes[is_upper.tobytes()] += 1
    winner, _ = votes.most_common(1)[0]
    return np.frombuffer(winner, bool).copy()


def lower_component_probabilities(
    centres: NDArray[np.float64], counts: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return, for each bin of a histogram, the probability of the component with the lower mean."""
    from sklearn.mixture import GaussianMixture  # slow to import

    if np.count_nonzero(counts) < 2:
        return np.ones(len(centres))
    scale = min(1, _MAX_POINTS / counts.sum())
    values = np.repeat(centres, np.ceil(counts * scale).astype(int))
    mixture = GaussianMixture(2, tol=1e-2, reg_covar=5e-4, max_iter=50, random_state=0)
    with _quietly_on_one_thread():
        probabilities = mixture.fit(values[:, None]).predict_proba(centres[:, None])
    return np.asarray(probabilities[:, mixture.means_.argmin()])


@contextmanager
def _quietly_on_one_thread() -> Iterator[None]:
    """Have a fit repeat bit for bit, and not warn if it has yet to converge."""
    from sklearn.exceptions import ConvergenceWarning

    with catch_warnings(action="ignore", category=ConvergenceWarning), threadpool_limits(1):
        yield
