"""Refuse a mistyped metric before any cell runs.

`metrics.KNOWN_NAMES` lists all that fedsift and its own methods report. A method of the user's may
log any name in any round, so `Results.check_named_metrics` checks again once the cells have run.
"""

from difflib import get_close_matches

from fedsift.core.errors import InputError, nearest
from fedsift.sweeps.cells import SweepLayout
from fedsift.sweeps.metrics import KNOWN_NAMES
from fedsift.sweeps.output.presentation import named_metrics, read_presentation
from fedsift.sweeps.user_methods import has_user_method

_TYPO_SIMILARITY = 0.85  # from 0 to 1, as difflib measures it


def check_metrics(layout: SweepLayout) -> None:
    """Refuse a metric, of the sweep or of its tables and figures, that no cell will have.

    With a method of the user's in the sweep, an unknown name is refused only if it looks like a
    misspelling of a known one. Even that is accepted if the part ``names`` gives it a title.
    """
    may_log_any_name = any(has_user_method(cell.settings) for cell in layout.runs())
    titles = read_presentation(layout).names
    for name in named_metrics(layout):
        if name in KNOWN_NAMES:
            continue
        if not may_log_any_name:
            raise InputError(f"metric: no run will have {name!r}. {nearest(name, KNOWN_NAMES)}")
        similar_names = get_close_matches(name, KNOWN_NAMES, n=1, cutoff=_TYPO_SIMILARITY)
        if similar_names and name not in titles:
            raise InputError(
                f"metric: fedsift reports no {name!r}. Did you mean {similar_names[0]!r}? "
                "If your own method logs it, give it a title under [names]."
            )
