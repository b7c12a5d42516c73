"""What FedCova leaves out of its covariances so that no row shows, and how it tells the user.

Σ zzᵀ over fewer rows than features gives the span of those rows. Where rows must stay hidden,
FedCova therefore takes fewer features (`max_dim`). A class that still has too few rows is described
by its mean alone (`coarse_classes`).
"""

import math
from collections.abc import Mapping

from fedsift.config.schema import Config
from fedsift.core.errors import some
from fedsift.core.stats import SiteStats, label_counts
from fedsift.methods.fedcova.covariance import EMPTY_COUNT, Moments
from fedsift.privacy.hiding import anonymity_set_size
from fedsift.privacy.limits import Limits

StatsBySite = Mapping[str, SiteStats]

_MIN_DIM = 8  # the features are never narrowed below this
_NOTABLE_SHARE = 0.1  # of the labels; if more are withheld, a note says so


def max_dim(config: Config, sites: StatsBySite) -> float:
    """Return the maximum number of features that the classes' rows can hide, or infinity.

    A class's rows are hidden only if they outnumber the features. Reducing the features costs less
    accuracy than describing the class by its mean, as `coarse_classes` does. But the result is at
    least the number of classes, and classes with at most `_MIN_DIM` rows do not lower it.
    """
    if not Limits.of(config).must_hide_rows:
        return math.inf
    set_sizes = _anonymity_set_sizes(config, sites)
    smallest = min((size for size in set_sizes if size > _MIN_DIM), default=0)
    return max(math.ceil(smallest) - 1, _MIN_DIM, len(set_sizes))


def coarse_classes(config: Config, sites: StatsBySite, dim: int) -> list[int]:
    """Return the classes that have too few rows to hide in a covariance of ``dim`` features."""
    if not Limits.of(config).must_hide_rows:
        return []
    set_sizes = _anonymity_set_sizes(config, sites)
    return [label for label, size in enumerate(set_sizes) if size <= dim]


def notes_on_withheld(
    limits: Limits, sites: StatsBySite, classes: list[str], moments: Moments, coarse: list[int]
) -> list[str]:
    """Say what the final ``moments`` lack, where that may cost accuracy."""
    notes = []
    totals = label_counts(sites)
    withheld = sum(
        count for site in sites.values() for count in site.counts if not limits.allows_sum(count)
    )
    if withheld > _NOTABLE_SHARE * sum(totals):
        notes.append(
            f"{withheld / sum(totals):.0%} of the labels are of classes with fewer than "
            f"{limits.min_rows} rows at their site, whose covariances are withheld. "
            "privacy.least-rows=1 may be more accurate, but gives those rows' features away."
        )
    unseen = [
        repr(name)
        for name, labelled, sent in zip(classes, totals, moments.counts, strict=True)
        if labelled and sent <= EMPTY_COUNT
    ]
    if unseen:
        notes.append(f"Never predicted, as every site withholds them: {some(unseen)}.")
    if coarse:
        names = [repr(classes[label]) for label in coarse]
        notes.append(
            "Too few rows hide each other for a covariance, so privacy.level=masked describes "
            f"these classes by their means: {some(names)}."
        )
    return notes


def _anonymity_set_sizes(config: Config, sites: StatsBySite) -> list[float]:
    """Return each class's `anonymity_set_size`, scaled by the share of the sites in a round."""
    limits = Limits.of(config)
    rows_by_site = [  # rows with candidate sets count as spread evenly over the classes
        [count + site.ambiguous / len(site.counts) for count in site.counts]
        for site in sites.values()
    ]
    sizes = []
    for class_rows in zip(*rows_by_site, strict=True):
        sent = [rows for rows in class_rows if limits.allows_sum(rows)]
        sizes.append(config.sites.fraction * anonymity_set_size(sent))
    return sizes
