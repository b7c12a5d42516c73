"""What FedCova leaves out of its covariances so that no row shows, and how it tells the user."""

import math
from collections.abc import Mapping

from fedsift.config.schema import Config
from fedsift.core.errors import some
from fedsift.core.stats import SiteStats, label_counts
from fedsift.methods.fedcova.covariance import EMPTY_COUNT, Moments
from fedsift.privacy.hiding import hidden_rows

Sites = Mapping[str, SiteStats]

_LEAST_DIM = 8  # to which masks narrow the features
_MUCH_WITHHELD = 0.1  # the share of the labels at which a note says so


def max_dim(config: Config, sites: Sites) -> float:
    """Return the most features that the classes' rows can hide. Without masks, there is no limit.

    Fewer features cost less accuracy than `coarse_classes` do.
    """
    if config.privacy.level != "masked":
        return math.inf
    hidden = _hidden_by_class(config, sites)
    enough = min((rows for rows in hidden if rows > _LEAST_DIM), default=0)
    return max(math.ceil(enough) - 1, _LEAST_DIM, len(hidden))


def coarse_classes(config: Config, sites: Sites, dim: int) -> list[int]:
    """Under masks, return the classes that have no more rows to hide in than there are features."""
    if config.privacy.level != "masked":
        return []
    return [j for j, rows in enumerate(_hidden_by_class(config, sites)) if rows <= dim]


def notes_on_withheld(
    config: Config, sites: Sites, classes: list[str], moments: Moments, coarse: list[int]
) -> list[str]:
    """Say what the final ``moments`` lack, where that may cost accuracy."""
    least_rows = config.privacy.least_rows
    totals = label_counts(sites)
    notes = []
    withheld = sum(n for site in sites.values() for n in site.counts if n < least_rows)
    if withheld > _MUCH_WITHHELD * sum(totals):
        notes.append(
            f"{withheld / sum(totals):.0%} of the labels are of classes with fewer than "
            f"{least_rows} rows at their site, whose covariances are withheld. "
            "privacy.least-rows=1 may be more accurate, but gives those rows' features away."
        )
    counts = zip(classes, totals, moments.counts, strict=True)
    unseen = [repr(name) for name, given, sent in counts if given and sent <= EMPTY_COUNT]
    if unseen:
        notes.append(f"Never predicted, as every site withholds them: {some(unseen)}.")
    if coarse:
        notes.append(
            "Too few rows hide each other for a covariance, so privacy.level=masked describes "
            f"these classes by their means: {some([repr(classes[j]) for j in coarse])}."
        )
    return notes


def _hidden_by_class(config: Config, sites: Sites) -> list[float]:
    """Return about how many rows hide each other in each class's sums, in a round."""
    spread = [[n + s.ambiguous / len(s.counts) for n in s.counts] for s in sites.values()]
    sent = (
        [n for n in rows if n >= config.privacy.least_rows] for rows in zip(*spread, strict=True)
    )
    return [config.sites.fraction * hidden_rows(rows) for rows in sent]
