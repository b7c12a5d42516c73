"""Numbers and lists as all pages and the terminal write them."""

from collections.abc import Sequence

Lines = list[list[str]]  # of a summary, each a name and a value

SMALL_SHARE = 0.03  # below it, a percentage is shown with a decimal

_MAX_NAME_LENGTH = 40


def percentage(share: float) -> str:
    """Return an estimated share, with no more digits than an estimate deserves."""
    has_decimal = share < SMALL_SHARE and round(share, 3) > 0
    return f"{share:.1%}" if has_decimal else f"{share:.0%}"


def listed(words: Sequence[str]) -> str:
    """Return "a", "a and b" or "a, b and c"."""
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def short_name(name: str) -> str:
    """Return a user's name for a site or a class on one line, and short enough for a sentence.

    The middle is cut, because long names tend to differ at their ends.
    """
    name = " ".join(name.split())
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    half = _MAX_NAME_LENGTH // 2
    return f"{name[: half - 1]}…{name[-half:]}"
