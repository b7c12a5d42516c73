"""Calibrate the trained model: one temperature for all sites, and class offsets for each site.

    P(y | x) = softmax(logits / temperature + offsets)

The given labels cannot calibrate a model: it has seen them, and some are wrong. So the temperature
is fitted to the audit's probabilities, and the offsets to the labels through the noise matrix.
"""

import numpy as np
from scipy.special import softmax

from fedsift.auditing.stages import thresholds
from fedsift.auditing.stages.noise import posterior
from fedsift.core.arrays import Array

TEMPERATURES = 2 ** (np.arange(-18, 19) / 6)
"""The temperatures that are tried, from 1/8 to 8."""

_TEMPERATURE_SPREAD = 0.25  # the standard deviation of the prior on the log temperature
_MIN_PROBABILITY = 1e-4  # so that one row cannot dominate a loss
_EM_STEPS = 20


def temperature_losses(logits: Array, targets: Array, centre: Array | float = 0) -> Array:
    """Return the summed cross-entropy at each of `TEMPERATURES`. The sites' losses add up.

    Args:
        logits: n × C, those of the model that is to be calibrated.
        targets: n × C probabilities that do not depend on the model.
        centre: C logits. The temperature scales only the difference from them.
    """
    losses = []
    for temperature in TEMPERATURES:
        probabilities = softmax(centre + (logits - centre) / temperature, axis=1)
        losses.append(-(targets * np.log(probabilities.clip(min=_MIN_PROBABILITY))).sum())
    return np.array(losses)


def best_temperature(losses: Array) -> tuple[float, float]:
    """Return the most probable temperature and its penalised loss, from `temperature_losses`.

    The penalty is a log-normal prior, so that a few rows move the temperature only a little from 1.
    """
    penalised = losses + (np.log(TEMPERATURES) / _TEMPERATURE_SPREAD) ** 2 / 2
    return float(TEMPERATURES[penalised.argmin()]), float(penalised.min())


def site_offsets(logits: Array, likelihoods: Array) -> Array:
    """Return C offsets that adapt a shared model's logits to how common each class is at one site.

    The labels count through the site's noise matrix, so that wrong ones do not make a class seem
    more common. The offsets b are fitted by EM. With the prior softmax(logits + b), a step is

        b ← b + log(Σ posterior / Σ prior)

    A few pseudo-rows in both sums pull b towards 0. The result is centred, and shrunk as far as
    chance could explain it.

    Args:
        logits: n × C, for the site's labelled rows.
        likelihoods: n × C, the probability of each row's label if the row were of each class.
    """
    classes = logits.shape[1]
    offsets = np.zeros(classes)
    pseudo_rows = thresholds.MIX_PRIOR_ROWS / classes
    for _ in range(_EM_STEPS):
        prior = softmax(logits + offsets, axis=1)
        observed = posterior(prior, likelihoods).sum(0) + pseudo_rows
        expected = prior.sum(0) + pseudo_rows * np.exp(offsets)
        offsets += np.log(observed / expected)

    def log_likelihood(shift: Array | float) -> float:
        prior = softmax(logits + shift, axis=1)
        return float(np.log((prior * likelihoods).sum(1) + _MIN_PROBABILITY).sum())

    # James-Stein shrinkage: by chance alone, χ² would be about its C − 1 degrees of freedom.
    chi_squared = 2 * (log_likelihood(offsets) - log_likelihood(0))
    shrinkage = 1 - (classes - 1) / max(chi_squared, classes - 1)
    return np.asarray(shrinkage * (offsets - offsets.mean()))
