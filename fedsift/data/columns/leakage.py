"""Detect identifiers, and columns that give the label away, from the sites' summaries."""

import math
import re
from fractions import Fraction

from fedsift.data.columns.summaries import CellCounts, ColumnStats, NumberSums
from fedsift.data.layout import UNNAMED

# An identifier's name starts or ends in a sure word, ends in a likely one, or is a whole name.
_SURE_WORDS = {"id", "uid", "uuid", "guid", "mrn", "ssn", "identifier"}
_LIKELY_WORDS = {"number", "no", "nr", "num", "key", "#"}
_WHOLE_NAMES = {"index", "idx", "row", "serial", "unnamed 0", "level 0"}


def _words(name: str) -> list[str]:
    """Split a column's name into lower-case words, camelCase included. There is always one."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+|#", spaced.casefold()) or [""]


def is_called_identifier(name: str) -> bool:
    """Say whether a column's name is surely an identifier's, or it has no name."""
    words = _words(name)
    if words[0] in _SURE_WORDS or words[-1] in _SURE_WORDS:
        return True
    return " ".join(words) in _WHOLE_NAMES or name.startswith(UNNAMED)


def is_named_identifier(name: str, cells: CellCounts) -> bool:
    """Say whether a column is called like an identifier, and has enough values to be one."""
    if 2 * cells.fractions > cells.filled:
        return False
    words = _words(name)
    has_many_values = bool(cells.varied)
    if name.startswith(UNNAMED) and " ".join(words) not in _WHOLE_NAMES:
        return not cells.repeated
    if is_called_identifier(name):
        return has_many_values or 2 * cells.repeated < cells.filled
    return words[-1] in _LIKELY_WORDS and has_many_values and 2 * cells.distinct > cells.filled


def is_counter(cells: CellCounts, stats: ColumnStats, sums: NumberSums) -> bool:
    """Say whether whole numbers never repeat at a site, in a way that no quantity would."""
    if cells.repeated or stats.fractional:
        return False
    # How many pairs would be equal, if the numbers were drawn from a normal distribution.
    _, variance = sums.moments(stats)
    expected_equal_pairs = sums.pairs / math.sqrt(4 * math.pi * max(variance, 1))
    looks_serial = not stats.unordered or not stats.uneven
    return expected_equal_pairs > 7 or (looks_serial and sums.pairs >= 100)


def gives_label_away(stats: ColumnStats, sums: NumberSums | None, labelled: int) -> bool:
    """Say whether a column is the label in another form, as far as single sites can see.

    Args:
        stats: The column's totals.
        sums: Its sums, if it holds numbers or dates.
        labelled: The number of labelled rows at all sites.
    """
    mixed = _ratio_to_chance(stats.mixed, stats.mixed_by_chance)
    misspelled = _ratio_to_chance(stats.misspelled, stats.misspelled_by_chance)
    spread = _ratio_to_chance(sums.spread, sums.spread_by_chance, min_chance=0) if sums else 1

    value_decides_label = 2 * stats.grouped > labelled and mixed < 0.05
    spells_out_label = 2 * stats.spelling > labelled and misspelled < 0.5
    is_constant_within_classes = labelled >= 30 and spread < 0.01
    return value_decides_label or spells_out_label or is_constant_within_classes


def _ratio_to_chance(
    observed: float | Fraction, by_chance: float | Fraction, min_chance: float = 10
) -> float:
    """Return observed / by_chance, or 1 if chance gives too little to compare with."""
    return float(observed / by_chance) if by_chance > min_chance else 1.0
