"""Detect identifiers, and columns that give the label away, from the sites' summaries."""

import math
import re
from fractions import Fraction

from fedsift.data.columns.summaries import CellCounts, ColumnStats, NumberSums
from fedsift.data.layout import UNNAMED

_SURE_NAMES = {"id", "uid", "uuid", "guid", "mrn", "ssn", "identifier"}
_LIKELY_NAMES = {"number", "no", "nr", "num", "key", "#"}
_WHOLE_NAMES = {"index", "idx", "row", "serial", "unnamed 0", "level 0"}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()) or [""]


def is_called_identifier(name: str) -> bool:
    words = _words(name)
    sure = bool(_SURE_NAMES & {words[0], words[-1]}) or " ".join(words) in _WHOLE_NAMES
    return sure or name.startswith(UNNAMED)


def is_named_identifier(name: str, total: CellCounts) -> bool:
    """Say whether a column is called like an identifier, and has enough values to be one."""
    if 2 * total.fractions > total.filled:
        return False
    many = bool(total.varied)
    if name.startswith(UNNAMED) and " ".join(_words(name)) not in _WHOLE_NAMES:
        return not total.repeated
    if is_called_identifier(name):
        return many or 2 * total.repeated < total.filled
    return _words(name)[-1] in _LIKELY_NAMES and many and 2 * total.distinct > total.filled


def is_counter(total: CellCounts, stats: ColumnStats, sums: NumberSums) -> bool:
    """Say whether whole numbers never repeat at a site, in a way that no quantity would."""
    if total.repeated or stats.fractional:
        return False
    # How many pairs would be equal, if the numbers were drawn from a normal distribution.
    expected = sums.pairs / math.sqrt(4 * math.pi * max(sums.moments(stats)[1], 1))
    return expected > 7 or (not (stats.unordered and stats.uneven) and sums.pairs >= 100)


def gives_label_away(stats: ColumnStats, sums: NumberSums | None, labelled: int) -> bool:
    """Say whether a column is the label in another form, as far as single sites can see."""

    def share(found: float | Fraction, chance: float | Fraction, least_chance: float = 10) -> float:
        return float(found / chance) if chance > least_chance else 1.0

    mixed = share(stats.mixed, stats.mixed_by_chance)
    misspelled = share(stats.misspelled, stats.misspelled_by_chance)
    spread = share(sums.spread, sums.spread_by_chance, 0) if sums else 1
    return (
        (2 * stats.grouped > labelled and mixed < 0.05)
        or (2 * stats.spelling > labelled and misspelled < 0.5)
        or (labelled >= 30 and spread < 0.01)
    )
