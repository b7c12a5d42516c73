"""Write files whole or not at all, and give users' text safe names as folders.

A file is readable by its owner alone, unless its writer says that it holds nothing of any row.
"""

import ctypes
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import BinaryIO

from fedsift.core.errors import StoreError

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700

_SHARED_FILE = 0o666  # which the user's umask narrows
_SHARED_FOLDER = 0o777
_MANY_FILES = 64  # from which one sync of the file system beats one for each
_DRAFT = re.compile(r"\..*\..*\.[0-9].*", re.DOTALL)

_batch = ContextVar[dict[Path, Path] | None]("batch", default=None)  # each draft's target


def write_atomically(
    path: Path, content: str | bytes | Iterable[str], *, shared: bool = False
) -> None:
    """Replace the file in one step, so that no reader and no crash meets half of it.

    Args:
        shared: Whether other users may read the file, as far as the umask lets them.
    """
    draft, batch = path.with_name(f".{path.name}.{os.getpid()}"), _batch.get()
    try:
        with _writing(path):
            with _created(draft, shared) as file:
                for piece in [content] if isinstance(content, str | bytes) else content:
                    file.write(piece.encode() if isinstance(piece, str) else piece)
                if batch is None:
                    file.flush()
                    os.fsync(file.fileno())
            if batch is None:
                draft.replace(path)
            else:
                batch[draft] = path
    except BaseException:
        if batch:
            batch.pop(draft, None)
        _remove([draft])
        raise


def write_durably(path: Path, content: str | bytes, *, shared: bool = False) -> None:
    """Do the same, and see to it that a power cut cannot undo it."""
    write_atomically(path, content, shared=shared)
    if _batch.get() is None:
        _sync_folder(path.parent)


@contextmanager
def batched_writes() -> Iterator[None]:
    """Keep this thread's files as drafts until the block ends, and then write all durably.

    A sync costs far more than a small file does, and a batch needs only two. Its files must be on
    one file system. If the block fails, none is written.
    """
    batch: dict[Path, Path] = {}
    token = _batch.set(batch)
    try:
        yield
        _commit(batch)
    except BaseException:
        _remove(batch)
        raise
    finally:
        _batch.reset(token)


@contextmanager
def unbatched_writes() -> Iterator[None]:
    """Write this block's files at once, even inside `batched_writes`."""
    token = _batch.set(None)
    try:
        yield
    finally:
        _batch.reset(token)


def _commit(batch: dict[Path, Path]) -> None:
    """The contents reach the disk before the names do, so a power cut leaves no empty file."""
    at_once = len(batch) >= _MANY_FILES and _sync_file_system(next(iter(batch)))
    for draft, path in batch.items():
        with _writing(path):
            if not at_once:
                with draft.open("rb+") as file:
                    os.fsync(file.fileno())
            draft.replace(path)
    if not (at_once and _sync_file_system(path)):
        folders = {path.parent for path in batch.values()}
        for folder in folders | {folder.parent for folder in folders}:  # as they may be new
            _sync_folder(folder)


def _sync_file_system(path: Path) -> bool:
    """Sync all of the one that holds this file, and say if that worked. Only Linux can."""
    if sys.platform != "linux":
        return False
    with suppress(OSError), path.open("rb") as file:
        return bool(ctypes.CDLL(None).syncfs(file.fileno()) == 0)
    return False


def _sync_folder(path: Path) -> None:
    with suppress(OSError):  # Windows cannot open a folder
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _created(path: Path, shared: bool) -> BinaryIO:
    """Open a new file, and make its folder if need be. It has its permissions from the start."""
    opener = partial(os.open, mode=_SHARED_FILE if shared else PRIVATE_FILE)
    try:
        return open(path, "wb", opener=opener)
    except FileNotFoundError:
        path.parent.mkdir(_SHARED_FOLDER if shared else PRIVATE_FOLDER, parents=True, exist_ok=True)
        return open(path, "wb", opener=opener)


def open_private_log(path: Path) -> BinaryIO:
    """Open a file for appending, which its owner alone may read."""
    path.touch(PRIVATE_FILE)
    path.chmod(PRIVATE_FILE)  # if it was there already
    return path.open("ab")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"Cannot write {path}: {error.strerror or error}.") from error


def _remove(drafts: Iterable[Path]) -> None:
    for draft in drafts:
        with suppress(OSError):
            draft.unlink()


def names_in(folder: Path) -> list[str]:
    """List a folder, which may not exist yet."""
    try:
        return os.listdir(folder)  # noqa: PTH208  (names are enough, and far cheaper)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def remove_drafts(folder: Path, names: Iterable[str]) -> None:
    """Remove what killed writers have left among these files of a folder."""
    for name in filter(_DRAFT.fullmatch, names):
        (folder / name).unlink(missing_ok=True)


def folder_names(names: Iterable[str]) -> dict[str, str]:
    """Give each name a folder that is safe and distinct, even where case is ignored."""
    folders: dict[str, str] = {}
    taken: set[str] = set()
    for name in names:
        folder = re.sub(r"[^\w .-]", "_", name)[:48].strip(". -")
        if folder != name or folder.casefold() in taken:
            folder = f"{folder or 'site'}~{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        folders[name] = folder
        taken.add(folder.casefold())
    return folders
