"""Write files whole or not at all, and give users' text safe names as folders."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedsift.core.errors import StoreError


def write_atomically(path: Path, content: str | bytes | Iterable[str]) -> None:
    """Replace the file in one step, so that no reader and no crash meets half of it."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            for piece in [content] if isinstance(content, str | bytes) else content:
                file.write(piece.encode() if isinstance(piece, str) else piece)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise StoreError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_durably(path: Path, content: str | bytes) -> None:
    """Do the same, and see to it that a power cut cannot undo it."""
    write_atomically(path, content)
    with suppress(OSError):  # Windows cannot open a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_drafts(folder: Path) -> None:
    """Remove what killed writers have left in a folder."""
    for draft in folder.glob(".*.*.[0-9]*"):
        draft.unlink(missing_ok=True)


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
