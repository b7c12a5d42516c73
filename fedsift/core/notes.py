"""Notes: sentences that tell the user what was inferred, skipped or left out.

They work like Python's warnings. Code at any depth calls `add_note`, and the caller that wants
them opens `collect_notes`::

    with collect_notes() as notes:
        table = read_rows(data, frames)

A note goes only to the innermost collector of its own thread, and is dropped if there is none. So
runs in different threads never see each other's notes, and work that is handed to a thread pool
must return what it has to say. Do not ``yield`` inside a collector, as it would then take the
notes of whoever consumes the generator.

A note may name files and quote cells. A deployed site therefore writes its notes to its own log,
and never sends them.

A note that starts with "Check" is about something odd in the user's files, which may well be right.
Only if `as_fault` has marked it is the user told to mend them.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_FAULT_MARK = " This must be mended."

_collector: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def add_note(note: str) -> None:
    """Give a note to the current collector, if there is one."""
    add_notes([note])


def add_notes(notes: Iterable[str]) -> None:
    """Give several notes to the current collector, in order."""
    collector = _collector.get()
    if collector is not None:
        collector.extend(notes)


def as_fault(note: str) -> str:
    """Mark a note as one on something that is surely wrong. Results store notes as plain text."""
    return note + _FAULT_MARK


def is_fault(note: str) -> bool:
    """Say whether `as_fault` has marked a note."""
    return note.endswith(_FAULT_MARK)


@contextmanager
def collect_notes() -> Iterator[list[str]]:
    """Yield a list that receives the notes of the block. An outer collector does not get them."""
    notes: list[str] = []
    token = _collector.set(notes)
    try:
        yield notes
    finally:
        _collector.reset(token)


@contextmanager
def discard_notes() -> Iterator[None]:
    """Drop the notes of the block."""
    with collect_notes():
        yield


def notes_so_far() -> list[str]:
    """Return a copy of the current collector's notes, for an error that they may explain."""
    return list(_collector.get() or ())
