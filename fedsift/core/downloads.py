"""A switch that keeps a dry run from fetching anything."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_allowed = ContextVar("downloads_allowed", default=True)


class DownloadSkippedError(Exception):
    """Something would have been fetched inside `without_downloads`. The message is its name."""


@contextmanager
def without_downloads() -> Iterator[None]:
    """Forbid downloads inside the block: `before_download` raises there."""
    token = _allowed.set(False)
    try:
        yield
    finally:
        _allowed.reset(token)


def before_download(name: str) -> None:
    """Call this before fetching a data set or a model.

    Raises:
        DownloadSkippedError: Inside `without_downloads`.
    """
    if not _allowed.get():
        raise DownloadSkippedError(name)
