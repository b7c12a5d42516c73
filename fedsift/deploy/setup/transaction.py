"""Change several files of a deployment's folder, either all of them or none."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedsift.core.errors import InputError, StoreError


class Transaction:
    """Changes that are prepared as hidden drafts, and put in place together at the end.

    Each file is replaced in one step, so a running service never reads half of one.
    """

    def __init__(self) -> None:
        self._drafts: dict[Path, Path | None] = {}  # by target, in order. None deletes the target.
        self._new_parents: list[Path] = []

    def draft(self, target: Path) -> Path:
        """Return the path at which to write the file or folder that will replace ``target``."""
        target = target.resolve()  # so that a symbolic link stays one
        for parent in reversed(target.parents):
            if not parent.exists():
                parent.mkdir()
                self._new_parents.append(parent)
                _inherit_owner(parent, parent.parent)
        draft = _hidden_sibling(target, "new")
        _delete(draft)
        self._drafts[target] = draft
        return draft

    def write(self, target: Path, content: str | bytes) -> None:
        """Replace a file's content. Text is written as UTF-8, with its line ends as they are."""
        self.draft(target).write_bytes(content.encode() if isinstance(content, str) else content)

    def copy(self, source: Path, target: Path) -> None:
        """Replace ``target`` with a copy of a file or folder."""
        copy_path(source, self.draft(target))

    def delete(self, target: Path) -> None:
        """Delete a file or folder."""
        target = target.parent.resolve() / target.name
        self._drafts[target] = None

    def commit(self) -> None:
        """Make the changes in order. If one fails, undo those before it."""
        with ExitStack() as undo:
            for target, draft in self._drafts.items():
                _replace(target, draft, undo)
            undo.pop_all()
        self._delete_hidden("old")
        self._delete_hidden("new")  # A target may have been drafted, and then deleted after all.

    def discard(self) -> None:
        """Delete the drafts, and the folders that were made for them."""
        self._delete_hidden("new")
        for parent in reversed(self._new_parents):
            with suppress(OSError):
                parent.rmdir()

    def _delete_hidden(self, ending: str) -> None:
        for target in self._drafts:
            with suppress(OSError):
                _delete(_hidden_sibling(target, ending))


@contextmanager
def transaction(folder: Path) -> Iterator[Transaction]:
    """Lock a deployment's or a site's folder, and commit the block's changes unless it fails.

    Raises:
        InputError: The folder does not exist, or another command is changing it.
        StoreError: A file cannot be written. Nothing has changed.
    """
    if not os.path.isdir(folder):  # noqa: PTH112  (Path.is_dir raises on a name that is too long)
        raise InputError(f"{folder} is not a folder. `fedsift deploy init` writes a deployment's.")
    changes = Transaction()
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
        yield changes
        changes.commit()
    except BaseException as error:
        changes.discard()
        if isinstance(error, Timeout):
            raise InputError(f"Another command is changing {folder}.") from None
        if isinstance(error, OSError):
            raise StoreError(f"Cannot change {folder}, and left it as it was: {error}") from error
        raise
    finally:
        if lock.is_locked:
            with suppress(OSError):
                (folder / ".lock").unlink()
            lock.release()


def copy_path(source: Path, target: Path) -> None:
    """Copy a file or a folder with its permissions, and make the target's parents if need be."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copy2(source, target)


def give_to_user(path: Path, user: int, group: int) -> None:
    """Hand root's files at or under a path to a user, whose containers must be able to use them.

    For any other user than root, this does nothing.
    """
    if not hasattr(os, "chown") or os.getuid() != 0:
        return
    for entry in [path, *path.rglob("*")]:
        with suppress(OSError):
            if entry.lstat().st_uid == 0:
                os.chown(entry, user, group, follow_symlinks=False)


def _replace(target: Path, draft: Path | None, undo: ExitStack) -> None:
    """Put a draft in its target's place, or delete the target. Tell ``undo`` how to reverse it."""
    old = _hidden_sibling(target, "old")
    _delete(old)
    if draft:
        _inherit_owner(draft, target if target.exists() else target.parent)

    if draft and draft.is_file() and target.is_file():
        shutil.copymode(target, draft)
        undo.callback(_delete, old)
        shutil.copy2(target, old)  # and not a rename, so that the target is never absent
        _inherit_owner(old, target)
        _sync(draft)
        draft.replace(target)
        undo.callback(old.replace, target)
        return
    if os.path.lexists(target):
        target.rename(old)
        undo.callback(old.rename, target)
    if draft:
        draft.rename(target)
        undo.callback(target.rename, draft)


def _inherit_owner(path: Path, model: Path) -> None:
    owner = model.stat()
    give_to_user(path, owner.st_uid, owner.st_gid)


def _sync(path: Path) -> None:
    with suppress(PermissionError), path.open("rb+") as file:  # It may be read-only.
        os.fsync(file.fileno())


def _hidden_sibling(path: Path, ending: str) -> Path:
    return path.with_name(f".{path.name}.{ending}")


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
