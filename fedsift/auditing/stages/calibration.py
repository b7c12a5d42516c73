"""Make a model's probabilities right: one temperature for all sites, and offsets for each."""

import numpy as np
from scipy.special import softmax

from fedsift.auditing.stages import thresholds
from fedsift.auditing.stages.noise import posterior
from fedsift.core.tensors import Array

TEMPERATURES = 2 ** (np.arange(-18, 19) / 6)

_TEMPERATURE_SPREAD = 0.25  # the deviation of the prior on its logarithm
_FLOOR = 1e-4  # of a probability, so that one row cannot decide
_EM_STEPS = 20


def temperature_losses(logits: Array, targets: Array, centre: Array | float = 0) -> Array:
    """Return the summed cross-entropy at each of `TEMPERATURES`. The sites' losses add up.

    Args:
        logits: n × C.
        targets: n × C probabilities that owe nothing to the model.
        centre: C logits that the temperature leaves as they are.
    """
    losses = []
    for temperature in TEMPERATURES:
        probabilities = softmax(centre + (logits - centre) / temperature, axis=1)
        losses.append(-(targets * np.log(probabilities.clip(min=_FLOOR))).sum())
    return np.array(losses)


def best_temperature(losses: Array) -> tuple[float, float]:
    """Return the likeliest temperature and its loss. A few rows move it only a little from 1."""
    with_prior = losses + (np.log(TEMPERATURES) / _TEMPERATURE_SPREAD) ** 2 / 2
    return float(TEMPERATURES[with_prior.argmin()]), float(with_prior.min())


def site_offsets(logits: Array, likelihoods: Array) -> Array:
    """Return the C numbers that fit a shared model's logits to one site's risks.

    The labels count through the site's noise matrix, so wrong ones do not pass for a higher risk.
    What chance could explain is shrunk away, as James and Stein would.

    Args:
        logits: n × C, for the site's labelled rows.
        likelihoods: n × C, of their labels: see `NoiseModel.likelihoods`.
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
        return float(np.log((prior * likelihoods).sum(1) + _FLOOR).sum())

    chi_squared = 2 * (log_likelihood(offsets) - log_likelihood(0))
    kept_share = 1 - (classes - 1) / max(chi_squared, classes - 1)
    return np.asarray(kept_share * (offsets - offsets.mean()))
