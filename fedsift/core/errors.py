"""fedsift's exceptions, and helpers for wording their messages.

A run fails in one of two ways: with an `InputError` before it starts, or a `RunError` after.
"""

from collections.abc import Iterable
from difflib import get_close_matches

BAD_INPUT_STATUS = 2  # with which a command exits at an `InputError`


class InputError(ValueError):
    """A setting or a file is wrong. Raised before training starts; exit status 2."""


class Refusal(InputError):
    """A deployed site declines a request.

    The server gets to see the message, so it must hold nothing of the site's rows.
    """


class RunError(RuntimeError):
    """A run that had started could not go on; exit status 1."""


class StoreError(RunError):
    """A file of the run could not be written, or read back."""


def tag_error(error: InputError | RunError) -> str:
    """Return an error's message with its kind in front, since Flower passes on only text."""
    kind = "InputError" if isinstance(error, InputError) else "RunError"
    return f"[{kind}] {error}"


def raise_if_tagged(text: str) -> None:
    """Raise the original error, if the text contains a message from `tag_error`."""
    for kind in (InputError, RunError):
        tag = f"[{kind.__name__}] "
        if tag in text:
            _, _, message = text.partition(tag)
            raise kind(message)


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice nearest to a mistyped word, or lists them all."""
    choices = list(choices)
    matches = get_close_matches(word, choices, n=1)
    if matches:
        return f"Did you mean {matches[0]!r}?"
    return f"Choose from: {some(choices, 20)}."


def some(names: Iterable[str], limit: int = 8) -> str:
    """Join up to ``limit`` names for a message, and count the rest: "a, b and 3 more"."""
    names = list(names)
    listed = ", ".join(names[:limit])
    if len(names) > limit:
        return f"{listed} and {len(names) - limit} more"
    return listed


def counted(count: int, noun: str, plural: str = "") -> str:
    """Return "1 row" or "2,400 rows". Give the ``plural`` of a noun that does not just add an s."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or f'{noun}s'}"


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or the name of its type if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def one_line(text: str, max_length: int = 600) -> str:
    """Cut a peer's text to one short line of printable characters, for a note or a terminal."""
    single_spaced = " ".join(text.split())
    printable = "".join(filter(str.isprintable, single_spaced))
    return printable[:max_length]
