"""Label noise for simulations: each site's rate, and the kinds of noise that ``noise.kind`` names.

Start at `add_label_noise`. Labels are held as evidence, an n × C matrix of booleans: one True for
a single label, several for a candidate set, and all for no label.

To add a kind of noise:

1. Write a function here that takes a site's `CleanRows` and a random generator, and returns new
   n × C evidence. Draw only from that generator, so that the seed decides the result, and do not
   write to the arrays. To make labels wrong, choose a replacement for every row and let
   `_replace_labels` apply them at the site's rate. It skips the rows whose label is ``NO_LABEL``
   (−1), but you must leave those out of any counts of your own::

       def _first_class(rows: CleanRows, rng: np.random.Generator) -> Evidence:
           replacements = np.zeros_like(rows.labels)
           return _replace_labels(rows, replacements, rows.rate, rng)

2. Enter it under its name at the end of this file: in `WRONG_LABEL_KINDS`, or in
   `VAGUE_LABEL_KINDS` if it only adds candidates.
3. Add the name to ``NoiseKind`` in config/schema.py, which checks settings without importing the
   simulation. If the rate is about the share of labels that become wrong, also add it to
   ``NoiseSettings.assumed_share`` there. A setting of its own is a field of ``NoiseSettings``, and
   reaches the function as ``rows.settings``.
4. Describe it in the table of kinds in docs/methods.md, and run scripts/reference.py.

tests/sim/test_noise.py then checks that the names agree, and that unlabelled rows stay unlabelled.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedsift.config.schema import NoiseSettings
from fedsift.core.errors import InputError, nearest
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, from_labels, single_labels
from fedsift.core.seeds import generator
from fedsift.data.array_types import Features


@dataclass(frozen=True)
class CleanRows:
    """One site's n rows before noise, with all that a kind of noise may depend on.

    A site's training rows, and any rows that it only audits, get their noise in separate calls. So
    a statistic of these rows, such as their most common class, may differ between the two.

    Attributes:
        evidence: n × C, the labels as they were read.
        labels: Each row's class, or ``NO_LABEL`` if it has no label or several candidates.
        features: The n encoded rows, which may be images that are read on demand.
        rate: This site's noise rate, from 0 to 1.
        settings: The ``noise.*`` keys.
        seed: The data's seed, for draws that must be the same at every site.
        matrix: C × C, from `transitions.transition_matrix`, for the kinds that have one.
    """

    evidence: Evidence
    labels: Labels
    features: Features
    rate: float
    settings: NoiseSettings
    seed: int
    matrix: NDArray[np.float64] | None

    @property
    def class_count(self) -> int:
        """C, the number of classes at all sites together."""
        return int(self.evidence.shape[1])

    def present_classes(self) -> Labels:
        """Return the classes that occur as a single label at this site, in ascending order."""
        return np.unique(self.labels[self.labels != NO_LABEL])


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
    """Return a site's n × C evidence with noise added. Only single labels are made wrong.

    Args:
        noise: The ``noise.*`` keys, of which ``kind`` chooses the noise.
        rate: This site's rate, from `site_rates` or `named_rates`.
        evidence: n × C, without noise.
        features: The n encoded rows.
        seed: The data's seed.
        site: The site's name, which keys the draws together with ``seed`` and ``purpose``.
        matrix: The `transitions.transition_matrix`, for the kinds that have one.
        purpose: Gives different sets of rows at one site independent draws.
    """
    rows = CleanRows(evidence, single_labels(evidence), features, rate, noise, seed, matrix)
    rng = generator(seed, purpose, site)
    if noise.kind in VAGUE_LABEL_KINDS:
        return VAGUE_LABEL_KINDS[noise.kind](rows, rng)
    if rate == 0 or (rows.labels == NO_LABEL).all():
        return evidence
    if noise.kind not in WRONG_LABEL_KINDS:
        raise InputError(f"noise.kind={noise.kind} cannot make labels wrong.")
    return WRONG_LABEL_KINDS[noise.kind](rows, rng)


def site_rates(
    noise: NoiseSettings, site_count: int, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Draw each site's rate. A share ρ of the sites has rates of mean τ, and the others have 0."""
    rates = np.zeros(site_count)
    if noise.kind == "none" or noise.sites == 0:
        return rates
    if noise.draw == "bernoulli":
        noisy_sites = np.flatnonzero(rng.random(site_count) < noise.sites)
    else:
        noisy_count = max(1, int(noise.sites * site_count + 0.5))
        noisy_sites = rng.permutation(site_count)[:noisy_count]
    half_width = min(noise.rate, 1 - noise.rate) if noise.spread == "uniform" else 0
    low = noise.rate - half_width
    high = noise.rate + half_width
    rates[noisy_sites] = rng.uniform(low, high, len(noisy_sites))
    return rates


def named_rates(rates: tuple[float, ...] | dict[str, float], sites: list[str]) -> dict[str, float]:
    """Return ``noise.rates`` by site. A site that is not named gets no noise."""
    if isinstance(rates, dict):
        unknown = rates.keys() - set(sites)
        if unknown:
            name = min(unknown)
            raise InputError(f"noise.rates: no site is called {name!r}. {nearest(name, sites)}")
        return dict.fromkeys(sites, 0.0) | rates
    if len(rates) != len(sites):
        raise InputError(f"noise.rates has {len(rates)} rates, for {len(sites)} sites.")
    return dict(zip(sites, rates, strict=True))


# The kinds of noise


def _symmetric(rows: CleanRows, rng: np.random.Generator) -> Evidence:
    """Redraw labels uniformly from the site's classes. A redrawn label may be right again."""
    replacements = rng.choice(rows.present_classes(), len(rows.labels))
    return _replace_labels(rows, replacements, rows.rate, rng)


def _asymmetric(rows: CleanRows, rng: np.random.Generator) -> Evidence:
    """Move labels to the next of the site's classes, and from the last to the first."""
    classes = rows.present_classes()
    next_places = (np.searchsorted(classes, rows.labels) + 1) % len(classes)
    return _replace_labels(rows, classes[next_places], rows.rate, rng)


def _by_matrix(rows: CleanRows, rng: np.random.Generator) -> Evidence:
    """Redraw labels from their true class's row of the transition matrix."""
    if rows.matrix is None:
        raise InputError(f"noise.kind={rows.settings.kind} cannot make labels wrong.")
    replacements = rows.labels.copy()
    for label in rows.present_classes():
        in_class = rows.labels == label
        replacements[in_class] = rng.choice(rows.class_count, in_class.sum(), p=rows.matrix[label])
    return _replace_labels(rows, replacements, rows.rate, rng)


def _by_instance(rows: CleanRows, rng: np.random.Generator) -> Evidence:
    """Let a row's features decide how likely it is to be mislabelled, and as what.

    Each class has a random linear map, the same at every site, that scores the other classes.
    The best-scoring one is the wrong label, and the chance of it rises with that score's rank.
    """
    row_count = len(rows.labels)
    vectors = np.asarray(rows.features).reshape(row_count, -1).astype(np.float64)
    vectors -= vectors.mean(0)
    scores = np.zeros((row_count, rows.class_count))
    for label in rows.present_classes():
        shared_rng = generator(rows.seed, f"instance {label}")
        weights = shared_rng.standard_normal((vectors.shape[1], rows.class_count))
        in_class = rows.labels == label
        scores[in_class] = vectors[in_class] @ weights
        scores[in_class, label] = -np.inf

    tie_breakers = rng.random(row_count)
    ranks = np.lexsort((tie_breakers, scores.max(1))).argsort()
    spread = (2 * ranks + 1) / row_count - 1  # even over (−1, 1), so the mean chance is the rate
    chances = rows.rate + min(rows.rate, 1 - rows.rate) * spread
    return _replace_labels(rows, scores.argmax(1), chances, rng)


def _replace_labels(
    rows: CleanRows,
    replacements: Labels,
    chance: float | NDArray[np.float64],
    rng: np.random.Generator,
) -> Evidence:
    """Replace single labels at random. ``chance`` is one number for all rows, or one for each."""
    is_hit = (rows.labels != NO_LABEL) & (rng.random(len(rows.labels)) < chance)
    return np.where(is_hit[:, None], from_labels(replacements, rows.class_count), rows.evidence)


def _candidates(rows: CleanRows, rng: np.random.Generator) -> Evidence:
    """Add each class to each row's candidates, with the rate as its chance."""
    return rows.evidence | (rng.random(rows.evidence.shape) < rows.rate)


def _missing(rows: CleanRows, rng: np.random.Generator) -> Evidence:
    """Remove labels, by making every class a candidate."""
    is_removed = rng.random((len(rows.labels), 1)) < rows.rate
    return rows.evidence | is_removed


NoiseFunction = Callable[[CleanRows, np.random.Generator], Evidence]

WRONG_LABEL_KINDS: dict[str, NoiseFunction] = {
    "symmetric": _symmetric,
    "asymmetric": _asymmetric,
    "instance": _by_instance,
    "flip": _by_matrix,  # these three differ in their matrix, which sim/transitions.py makes
    "pairs": _by_matrix,
    "matrix": _by_matrix,
}
"""The kinds that make labels wrong. They skip a site with no single label, or with a rate of 0."""

VAGUE_LABEL_KINDS: dict[str, NoiseFunction] = {"candidates": _candidates, "missing": _missing}
"""The kinds that add candidates to a row, and leave its label among them."""
