"""Say what is known of the share of wrong labels, and no more.

A ``noise`` is that of result.json. With the basis "visible", ``low`` is a lower bound at 95%, and
``estimate`` is None where the data cannot tell. With "reviewed", there is a 95% interval.
``low`` is None where no bound is known, as in the results of earlier releases.
"""

import math
from collections.abc import Mapping
from typing import Any

from fedsift.auditing.stages.thresholds import FEW_DISPUTES
from fedsift.core.errors import counted
from fedsift.reports.wording.phrases import SMALL_SHARE, listed, percentage

Noise = dict[str, Any]

UNKNOWN_NOISE: Noise = {"estimate": None, "low": None, "high": None, "basis": "visible"}
SAMPLE_ROWS = 50  # that a reviewer is asked to decide on at a site, to measure its wrong labels

# The values of audit.csv's column ``action``, as the screens name them.
ACTION_NAMES = {
    "review": "needs a look",
    "relabel": "corrected by the audit",
    "fill": "filled in",
    "keep": "kept",
    "drop": "dropped",
}

_CLEAN_NOISE = 0.02  # share of a site's labels
_CLEAN_RELABELS = 0.005  # share of a site's rows

_UNSEEN_MISTAKES = "A mistake that is always made the same way shows only in a review."


def share_words(noise: Noise) -> str:
    """Return the share of wrong labels as a phrase, such as "about 12%, at least 8%"."""
    if noise["estimate"] is None:
        return "cannot tell"
    about = f"about {percentage(noise['estimate'])}"
    if noise["basis"] == "reviewed":
        return f"{about}, between {_interval(noise)}"
    bound = lower_bound(noise)
    if bound:
        return f"{about}, at least {bound}"
    if noise["low"] == 0:
        return f"{about}, possibly none"
    return about


def noise_words(noise: Noise) -> tuple[str, str]:
    """Return a name and a value, for a line of a summary."""
    if noise["basis"] == "reviewed":
        return "Labels still wrong", share_words(noise)
    if noise["estimate"] is None:
        return "Wrong labels", "cannot tell before a review"
    return "Wrong labels", share_words(noise)


def certainty_headline(noise: Noise) -> str:
    """Say in a short sentence how much is sure."""
    if noise["basis"] == "reviewed":
        return f"By the review, between {_interval(noise)} of the labels are still wrong."
    if noise["estimate"] is None:
        return "Nothing is sure before a review."
    estimate = percentage(noise["estimate"])
    bound = lower_bound(noise)
    if bound:
        return f"At least {bound} of the labels are wrong. The estimate is {estimate}."
    return f"It is only an estimate: about {estimate} of the labels look wrong."


def certainty_words(noise: Noise) -> str:
    """Explain `certainty_headline`."""
    if noise["estimate"] is None:
        return (
            "A hard case looks just like a wrong label, and a mistake that is always made the same "
            "way looks right. So there may be few wrong labels, or many."
        )
    if noise["basis"] == "reviewed":
        return (
            f"The best estimate is {percentage(noise['estimate'])}. The range holds with 95% "
            "confidence, if the reviewer's decisions are right. More decisions narrow it."
        )
    sentences = ["The estimate can err either way.", _UNSEEN_MISTAKES]
    if lower_bound(noise):
        sentences.insert(0, "“At least” holds with 95% confidence.")
    elif noise["low"] == 0:
        sentences.insert(0, "No label is proven wrong.")
    return " ".join(sentences)


def decision_words(decisions: Mapping[str, int]) -> str:
    """Return "21 rows: 15 kept, 4 changed and 2 dropped", from ``decisions`` in result.json."""
    names = {"kept": "kept", "changed": "changed", "dropped": "dropped", "unsure": "marked unsure"}
    parts = [f"{decisions[key]:,} {name}" for key, name in names.items() if decisions[key]]
    return f"{counted(decisions['total'], 'row')}: {listed(parts)}"


def unmeasured_words(noise: Noise) -> str:
    """Say why some decisions have not measured the share, or nothing if they have."""
    if noise["basis"] == "reviewed":
        return ""
    return "Too few decisions were made in the review's order to measure the share."


def action_words(totals: Mapping[str, int]) -> str:
    """Return "4 rows need a look and 1 label was filled in", or "" if no row has such an action.

    Args:
        totals: The numbers of rows with the actions ``review``, ``relabel`` and ``fill``.
    """
    corrected = ACTION_NAMES["relabel"]
    counts = [
        (totals["review"], "row needs a look", "rows need a look"),
        (totals["relabel"], f"label was {corrected}", f"labels were {corrected}"),
        (totals["fill"], "label was filled in", "labels were filled in"),
    ]
    return listed([counted(count, singular, plural) for count, singular, plural in counts if count])


def is_clean(totals: Mapping[str, Any], noise: Noise) -> bool:
    """Say whether the data shows a site's labels to be clean.

    Args:
        totals: The site's ``rows``, and how many of them to ``relabel``.
        noise: The site's noise.
    """
    if noise["estimate"] is None or noise["low"] != 0:
        return False
    if noise["basis"] == "reviewed" and noise["high"] >= FEW_DISPUTES:
        return False  # the sample is too small to rule out many wrong labels
    has_few_relabels = totals["relabel"] <= _CLEAN_RELABELS * totals["rows"]
    return bool(noise["estimate"] < _CLEAN_NOISE and has_few_relabels)


def lower_bound(noise: Noise) -> str | None:
    """Return ``low`` rounded down, so that it is still a bound, or None if that leaves zero."""
    low = _rounded(noise["low"] or 0, up=False)
    return percentage(low) if low else None


def _interval(noise: Noise) -> str:
    """Return a reviewed interval, rounded outwards."""
    return f"{lower_bound(noise) or '0%'} and {percentage(_rounded(noise['high'], up=True))}"


def _rounded(share: float, up: bool) -> float:
    """Round a share up or down to the digits that `percentage` shows."""
    steps = 1000 if share < SMALL_SHARE else 100
    exact_steps = round(share * steps, 9)  # 0.29 × 100 is just under 29
    return (math.ceil(exact_steps) if up else math.floor(exact_steps)) / steps
