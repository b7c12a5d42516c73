"""Tell identifiers, and columns that give the label away, from the sites' summaries."""

import math
import re
from collections.abc import Sequence

import numpy as np

from fedsift.data.columns.summaries import CellCounts, ColumnStats, LabelAssociation, MeanVariance
from fedsift.data.layout import UNNAMED

_SURE_NAMES = {"id", "uid", "uuid", "guid", "mrn", "ssn", "identifier"}
_LIKELY_NAMES = {"number", "no", "nr", "num", "key", "#"}
_WHOLE_NAMES = {"index", "idx", "row", "serial", "unnamed 0", "level 0"}
_FEW_VALUES = 20  # a column with no more is a code for something, whatever its name


def is_named_identifier(name: str, looks: Sequence[CellCounts]) -> bool:
    """Say whether a column is called like an identifier, and has enough values to be one."""
    words = re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()) or [""]
    total = CellCounts.total(looks)
    if 2 * total.fractions > total.filled:
        return False
    many = max(look.distinct for look in looks) > _FEW_VALUES
    if _SURE_NAMES & {words[0], words[-1]} or " ".join(words) in _WHOLE_NAMES:
        return many or 2 * total.repeated < total.filled
    if name.startswith(UNNAMED):
        return not total.repeated
    return words[-1] in _LIKELY_NAMES and many and 2 * total.distinct > total.filled


def is_counter(looks: Sequence[CellCounts], measures: Sequence[ColumnStats]) -> bool:
    """Say whether whole numbers never repeat at a site, in a way that no quantity would."""
    moments = MeanVariance.total([measure.moments for measure in measures])
    if any(look.repeated for look in looks) or not all(m.whole for m in measures):
        return False
    pairs = sum(look.numbers * (look.numbers - 1) / 2 for look in looks)
    # How many pairs would be equal, if the numbers were drawn from a normal distribution.
    expected = pairs / math.sqrt(4 * math.pi * max(moments.variance, 1))
    patterned = all(m.rising for m in measures) or all(m.long for m in measures)
    return expected > 7 or (patterned and pairs >= 100)


def gives_label_away(associations: Sequence[LabelAssociation], labelled: int) -> bool:
    """Say whether a column is the label in another form, as far as single sites can see."""

    def share(figure: str, least_chance: float) -> float:
        found, chance = np.sum(
            [getattr(association, figure) for association in associations], axis=0
        )
        return float(found / chance) if chance > least_chance else 1.0

    grouped, spelling = (
        sum(getattr(association, n) for association in associations)
        for n in ("grouped", "spelling")
    )
    return (
        (2 * grouped > labelled and share("mixed", 10) < 0.05)
        or (2 * spelling > labelled and share("misspelled", 10) < 0.5)
        or (labelled >= 30 and share("spread", 0) < 0.01)
    )
