"""The check that a site makes of its data when its service starts.

Only a site without any data is refused, and that takes no slow import, as Docker restarts a service
that ends. Whatever else is wrong is logged, and the site stays connected. Each run reads the files
anew, so they can be mended without a restart.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedsift.core.errors import InputError

# Larger data is left to the run, so that it is not read twice.
MAX_BYTES_AT_START = 16 * 2**20
MAX_FILES_AT_START = 1000

_HIDDEN_PREFIXES = (".", "~$", "__MACOSX")  # "~$" marks Excel's lock files
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")  # which Windows puts into folders

log = logging.getLogger(__name__)


def check_at_start(folder: Path, data: Path, required: Mapping[str, Any]) -> None:
    """Refuse a site without data. Before its first run, also log what its files hold.

    Args:
        folder: The site's folder.
        data: Its table, or its folder of files.
        required: Its manifest's ``require``.

    Raises:
        InputError: As `require_data` does.
    """
    require_data(data)
    has_joined_a_run = any(folder.glob("runs/*/start.json"))
    if has_joined_a_run:
        return
    if _is_large(data):
        log.info("The data is too large to check at the start. `fedsift deploy check` reads it.")
        return

    from fedsift.deploy.inspection.data_check import check_data

    try:
        lines = check_data(data, required).lines()
    except Exception:  # A check must not keep the site from a run.
        log.exception("The data could not be checked.")
        return
    for line in lines:
        log.info("%s", line)


def require_data(data: Path) -> None:
    """Raise `InputError` if a site's data is missing, unreadable, or a folder without files."""
    if not os.path.exists(data):  # noqa: PTH110  (Path.exists raises if a parent is unreadable)
        raise InputError(
            f"{data} is missing. Put the site's data there, or mend its path in deployment.toml."
        )
    if not os.access(data, os.R_OK):
        raise InputError(f"{data} cannot be read by this user. Change its owner or permissions.")
    if not any(_visible_files(data)):
        raise InputError(
            f"{data} is empty. Put the site's table, or its folders of images, into it."
        )


def _is_large(data: Path) -> bool:
    size = 0
    for count, file in enumerate(_visible_files(data), start=1):
        if os.path.exists(file):  # noqa: PTH110  (a link may be broken)
            size += file.stat().st_size
        if count > MAX_FILES_AT_START or size > MAX_BYTES_AT_START:
            return True
    return False


def _visible_files(data: Path) -> Iterator[Path]:
    """Yield a file itself, or a folder's files at any depth, without those that systems add."""
    if not data.is_dir():
        yield data
    visited = set()
    for parent, subfolders, names in os.walk(data, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:  # A link leads back up.
            subfolders.clear()
            continue
        visited.add(real_parent)
        subfolders[:] = [name for name in subfolders if not name.startswith(_HIDDEN_PREFIXES)]
        for name in names:
            if not name.startswith(_HIDDEN_PREFIXES) and name.lower() not in _SYSTEM_FILES:
                yield Path(parent, name)
