"""Detect identifiers, and columns that give the label away, from the sites' summaries."""

import math
import re
from collections.abc import Sequence

import numpy as np

from fedsift.data.columns.summaries import CellCounts, ColumnStats, MeanVariance
from fedsift.data.layout import UNNAMED

_SURE_NAMES = {"id", "uid", "uuid", "guid", "mrn", "ssn", "identifier"}
_LIKELY_NAMES = {"number", "no", "nr", "num", "key", "#"}
_WHOLE_NAMES = {"index", "idx", "row", "serial", "unnamed 0", "level 0"}
_FEW_VALUES = 20  # a column with no more is a code for something, whatever its name


def is_named_identifier(name: str, total: CellCounts, by_site: Sequence[CellCounts]) -> bool:
    """Say whether a column is called like an identifier, and has enough values to be one."""
    words = re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()) or [""]
    if 2 * total.fractions > total.filled:
        return False
    many = max(site.distinct for site in by_site) > _FEW_VALUES
    if _SURE_NAMES & {words[0], words[-1]} or " ".join(words) in _WHOLE_NAMES:
        return many or 2 * total.repeated < total.filled
    if name.startswith(UNNAMED):
        return not total.repeated
    return words[-1] in _LIKELY_NAMES and many and 2 * total.distinct > total.filled


def is_counter(by_site: Sequence[CellCounts], stats: Sequence[ColumnStats]) -> bool:
    """Say whether whole numbers never repeat at a site, in a way that no quantity would."""
    moments = MeanVariance.total([site.moments for site in stats])
    if any(site.repeated for site in by_site) or not all(site.whole for site in stats):
        return False
    pairs = sum(site.numbers * (site.numbers - 1) / 2 for site in by_site)
    # How many pairs would be equal, if the numbers were drawn from a normal distribution.
    expected = pairs / math.sqrt(4 * math.pi * max(moments.variance, 1))
    patterned = all(site.rising for site in stats) or all(site.long for site in stats)
    return expected > 7 or (patterned and pairs >= 100)


def gives_label_away(stats: Sequence[ColumnStats], labelled: int) -> bool:
    """Say whether a column is the label in another form, as far as single sites can see."""

    def share(field: str, least_chance: float) -> float:
        found, chance = np.sum([getattr(site.association, field) for site in stats], axis=0)
        return float(found / chance) if chance > least_chance else 1.0

    grouped = sum(site.association.grouped for site in stats)
    spelling = sum(site.association.spelling for site in stats)
    return (
        (2 * grouped > labelled and share("mixed", 10) < 0.05)
        or (2 * spelling > labelled and share("misspelled", 10) < 0.5)
        or (labelled >= 30 and share("spread", 0) < 0.01)
    )
