"""The two ways in which a run can fail."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A setting or a file is wrong. Raised before training starts; exit status 2."""


class Refusal(InputError):
    """A deployed site declines. The message holds nothing of its rows, so the server may see it."""


class RunError(RuntimeError):
    """A run that had started could not go on; exit status 1."""


class StoreError(RunError):
    """A file of the run could not be written, or read back."""


def tagged(error: InputError | RunError) -> str:
    """Return an error as text that keeps its kind, since Flower passes on only text."""
    return f"[{'InputError' if isinstance(error, InputError) else 'RunError'}] {error}"


def raise_if_tagged(text: str) -> None:
    for kind in (InputError, RunError):
        if (tag := f"[{kind.__name__}] ") in text:
            raise kind(text.partition(tag)[2])


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that points from a mistyped word to the choice that was meant."""
    choices = list(choices)
    if matches := get_close_matches(word, choices, n=1):
        return f"Did you mean {matches[0]!r}?"
    return f"Choose from: {some(choices, 20)}."


def some(names: Iterable[str], most: int = 8) -> str:
    """Join names for a message, counting those past the first few."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def first_line(error: BaseException) -> str:
    """Return the gist of another library's error."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
