"""Write files whole or not at all, and turn users' names into safe names for folders.

A file is first written as a hidden draft beside its target, and then renamed. Only its owner can
read it, unless the writer passes ``shared=True`` to say that it holds nothing of any row.
"""

import ctypes
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from fedsift.core.errors import StoreError

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700

_SHARED_FILE = 0o666  # the user's umask narrows these two
_SHARED_FOLDER = 0o777
_MIN_FILES_FOR_SYNCFS = 64  # from here on, one sync of the file system beats one for each file
_LOCK_SECONDS = 60
_DRAFT_NAME = re.compile(r"\..*\..*\.[0-9].*", re.DOTALL)  # as in .result.json.PID

# Inside `batched_writes`, the target of each draft that has been written so far.
_batch = ContextVar[dict[Path, Path] | None]("batch", default=None)
# Inside `paced_writes`, what to call after each piece of a file.
_pause = ContextVar[Callable[[], None] | None]("pause", default=None)


def write_atomically(
    path: Path, content: str | bytes | Iterable[str], *, shared: bool = False
) -> None:
    """Replace a file in one step, so that neither a reader nor a crash finds half of it.

    Args:
        path: The file. Its folder is created if need be.
        content: Bytes, or text in one piece or many, which is written as UTF-8.
        shared: Whether other users may read the file, as far as the umask lets them.

    Raises:
        StoreError: The file cannot be written. Any earlier version of it is unchanged.
    """
    pieces = [content] if isinstance(content, str | bytes) else content
    batch = _batch.get()
    if batch is None:
        with _draft(path, pieces, shared=shared, sync=True) as draft:
            draft.replace(path)
        return
    try:
        with _draft(path, pieces, shared=shared, sync=False) as draft:
            batch[draft] = path
    except BaseException:
        batch.pop(_draft_of(path), None)  # an earlier draft of this file is gone too
        raise


def write_durably(path: Path, content: str | bytes, *, shared: bool = False) -> None:
    """Write a file as `write_atomically` does, and make sure that a power cut cannot undo that."""
    write_atomically(path, content, shared=shared)
    if _batch.get() is None:
        _sync_folder(path.parent)


def write_unsynced(path: Path, content: str) -> None:
    """Replace a private file in one step, without waiting for the disk. A power cut may empty it.

    Raises:
        StoreError: The file cannot be written. Any earlier version of it is unchanged.
    """
    with _draft(path, [content], shared=False, sync=False) as draft:
        draft.replace(path)


@contextmanager
def drafted(path: Path, pieces: Iterable[str]) -> Iterator[Path]:
    """Write a private draft of a file, and yield its path for the block to rename it to ``path``.

    So the block can check at the last moment that the file may be replaced. The result is durable,
    also inside `batched_writes`.

    Raises:
        StoreError: The file cannot be written. Any earlier version of it is unchanged.
    """
    with _draft(path, pieces, shared=False, sync=True) as draft:
        yield draft
    _sync_folder(path.parent)


@contextmanager
def _draft(
    path: Path, pieces: Iterable[str | bytes], *, shared: bool, sync: bool
) -> Iterator[Path]:
    """Write a file's draft, and yield its path. If that or the block fails, remove the draft."""
    draft = _draft_of(path)
    try:
        with _as_store_error(path):
            with _create(draft, shared) as file:
                _write_pieces(file, pieces)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            yield draft
    except BaseException:
        _discard([draft])
        raise


def append_durably(path: Path, content: bytes, length: int) -> None:
    """Add to a private file, so that a power cut cannot undo it.

    Args:
        path: The file. It is created if need be.
        content: What to add.
        length: How many of the file's bytes to keep. Any more are left from a write that failed.

    Raises:
        StoreError: It could not be written. The file then has only its first ``length`` bytes.
    """
    with _as_store_error(path):
        try:
            with open(path, "ab", opener=partial(os.open, mode=PRIVATE_FILE)) as file:
                if file.tell() > length:
                    file.truncate(length)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            with suppress(OSError):
                os.truncate(path, length)
            raise
    if not length:  # the file may be new
        _sync_folder(path.parent)


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Hold a lock against fedsift's other processes and threads. It ends if the process is killed.

    Raises:
        StoreError: The lock's file cannot be written, or another holds the lock for a minute.
    """
    lock = FileLock(path, _LOCK_SECONDS, mode=PRIVATE_FILE)
    with _as_store_error(path):
        try:
            lock.acquire()
        except Timeout:
            raise StoreError(f"Another review is writing to {path.parent}.") from None
    try:
        yield
    finally:
        lock.release()


def _write_pieces(file: BinaryIO, pieces: Iterable[str | bytes]) -> None:
    pause = _pause.get()
    for number, piece in enumerate(pieces):
        file.write(piece.encode() if isinstance(piece, str) else piece)
        if pause and number > 0:  # A file of one piece is too short to need a pause.
            pause()


@contextmanager
def paced_writes(pause: Callable[[], None]) -> Iterator[None]:
    """Call ``pause`` between the pieces of this thread's files, to let urgent work go first."""
    token = _pause.set(pause)
    try:
        yield
    finally:
        _pause.reset(token)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}")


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
        _discard(batch)
        raise
    finally:
        _batch.reset(token)


def _commit(batch: dict[Path, Path]) -> None:
    """Rename a batch's drafts to their targets.

    The contents reach the disk before the new names do, so a power cut leaves no empty file.
    """
    is_large = len(batch) >= _MIN_FILES_FOR_SYNCFS
    contents_synced = is_large and _sync_file_system(next(iter(batch)))
    for draft, path in batch.items():
        with _as_store_error(path):
            if not contents_synced:
                with draft.open("rb+") as file:
                    os.fsync(file.fileno())
            draft.replace(path)

    names_synced = contents_synced and _sync_file_system(next(iter(batch.values())))
    if not names_synced:
        folders = {path.parent for path in batch.values()}
        parents = {folder.parent for folder in folders}  # as the folders may be new too
        for folder in folders | parents:
            _sync_folder(folder)


def _sync_file_system(path: Path) -> bool:
    """Sync the whole file system that holds this file, and say if that worked. Only Linux can."""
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


def _create(path: Path, shared: bool) -> BinaryIO:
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
def _as_store_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"Cannot write {path}: {error.strerror or error}.") from error


def _discard(drafts: Iterable[Path]) -> None:
    for draft in drafts:
        with suppress(OSError):
            draft.unlink()


def names_in(folder: Path) -> list[str]:
    """Return the names in a folder, or none if it does not exist or cannot be read."""
    try:
        return os.listdir(folder)  # noqa: PTH208  (names are enough, and far cheaper)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def remove_drafts(folder: Path, names: Iterable[str]) -> None:
    """Remove the drafts that killed writers have left. ``names`` is the folder's `names_in`."""
    for name in filter(_DRAFT_NAME.fullmatch, names):
        (folder / name).unlink(missing_ok=True)


def folder_names(names: Iterable[str]) -> dict[str, str]:
    """Return a safe folder name for each name.

    A name that had to be changed, or that differs from an earlier one only in case, gets a short
    hash appended. The folders are thus distinct even on a file system that ignores case.
    """
    folders: dict[str, str] = {}
    taken: set[str] = set()
    for name in names:
        folder = re.sub(r"[^\w .-]", "_", name)[:48].strip(". -")
        if folder != name or folder.casefold() in taken:
            digest = hashlib.sha256(name.encode()).hexdigest()[:8]
            folder = f"{folder or 'site'}~{digest}"
        folders[name] = folder
        taken.add(folder.casefold())
    return folders
