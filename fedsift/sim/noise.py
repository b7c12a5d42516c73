"""Ways to add noise to a site's labels."""

import numpy as np
from numpy.typing import NDArray

from fedsift.config.schema import NoiseSettings
from fedsift.core.errors import InputError, nearest
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, from_labels, single_labels
from fedsift.core.seeds import generator
from fedsift.data.site_data import Features


def site_rates(noise: NoiseSettings, sites: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Draw each site's rate. A share ρ of the sites has rates of mean τ."""
    rates = np.zeros(sites)
    if noise.kind == "none" or noise.sites == 0:
        return rates
    if noise.draw == "bernoulli":
        affected = np.flatnonzero(rng.random(sites) < noise.sites)
    else:
        affected = rng.permutation(sites)[: max(1, int(noise.sites * sites + 0.5))]
    reach = min(noise.rate, 1 - noise.rate) if noise.spread == "uniform" else 0
    rates[affected] = rng.uniform(noise.rate - reach, noise.rate + reach, len(affected))
    return rates


def named_rates(rates: tuple[float, ...] | dict[str, float], sites: list[str]) -> dict[str, float]:
    """Return ``noise.rates`` by site. A site that is not named gets no noise."""
    if isinstance(rates, dict):
        for name in sorted(rates.keys() - set(sites)):
            raise InputError(f"noise.rates: no site is called {name!r}. {nearest(name, sites)}")
        return dict.fromkeys(sites, 0.0) | rates
    if len(rates) != len(sites):
        raise InputError(f"noise.rates has {len(rates)} rates, for {len(sites)} sites.")
    return dict(zip(sites, rates, strict=True))


def add_label_noise(
    noise: NoiseSettings,
    rate: float,
    evidence: Evidence,
    features: Features,
    seed: int,
    site: str,
    matrix: NDArray[np.float64] | None = None,
    purpose: str = "noise",
) -> Evidence:
    """Return the evidence that a site with this rate gets. Only single labels are made wrong.

    ``matrix`` is the `transition_matrix`, for the kinds that have one. ``seed``, ``site`` and
    ``purpose`` key the draws.
    """
    labels, classes = single_labels(evidence), evidence.shape[1]
    labelled = labels != NO_LABEL
    rng = generator(seed, purpose, site)
    if noise.kind == "candidates":
        return evidence | (rng.random(evidence.shape) < rate)
    if noise.kind == "missing":
        return evidence | (rng.random((len(labels), 1)) < rate)
    if rate == 0 or not labelled.any():
        return evidence

    held = np.unique(labels[labelled])
    chances = np.full(len(labels), rate)
    if matrix is not None:
        replacements = labels.copy()
        for label in held:
            own = labels == label
            replacements[own] = rng.choice(classes, own.sum(), p=matrix[label])
    elif noise.kind == "symmetric":
        replacements = rng.choice(held, len(labels))
    elif noise.kind == "asymmetric":
        replacements = held[(np.searchsorted(held, labels) + 1) % len(held)]
    elif noise.kind == "instance":
        chances, replacements = _by_instance(rate, evidence, features, seed, rng)
    else:
        raise InputError(f"noise.kind={noise.kind} cannot make labels wrong.")
    hit = labelled & (rng.random(len(labels)) < chances)
    return np.where(hit[:, None], from_labels(replacements, classes), evidence)


def _by_instance(
    rate: float, evidence: Evidence, features: Features, seed: int, rng: np.random.Generator
) -> tuple[NDArray[np.float64], Labels]:
    """Let a row's features decide how likely it is to be mislabelled, and as what.

    Each class has a random linear map, the same at every site, that scores the other classes.
    The best-scoring one is the wrong label, and the chance of it rises with that score's rank.
    """
    labels, classes = single_labels(evidence), evidence.shape[1]
    flat = np.asarray(features).reshape(len(labels), -1).astype(np.float64)
    flat -= flat.mean(0)
    scores = np.zeros((len(labels), classes))
    for label in np.unique(labels[labels != NO_LABEL]):
        weights = generator(seed, f"instance {label}").standard_normal((flat.shape[1], classes))
        scores[labels == label] = flat[labels == label] @ weights
        scores[labels == label, label] = -np.inf
    ranks = np.lexsort((rng.random(len(labels)), scores.max(1))).argsort()
    spread = (2 * ranks + 1) / len(labels) - 1  # even over (−1, 1), so the mean chance is `rate`
    return rate + min(rate, 1 - rate) * spread, scores.argmax(1)
