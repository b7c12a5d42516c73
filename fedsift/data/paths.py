"""From the paths and globs that the user gave to files that exist and are not too large."""

import glob
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedsift.core.errors import InputError
from fedsift.data.formats import FORMATS, InFolder

MAX_BYTES = 2 * 2**30
MAX_COLUMNS = 10_000
MAX_CELLS = 2**29

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")

CHANGES_FILE = "changes.csv"  # which a run writes beside each corrected table
CHANGES_COLUMNS = ("row", "from", "to", "decided_by", "action")  # its first ones


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedsift"


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def check_width(columns: int, source: object) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has too many columns; the limit is {MAX_COLUMNS:,}.")


def check_cells(rows: int, columns: int, source: object, most: int = MAX_CELLS) -> None:
    check_width(columns, source)
    if rows * columns > most:
        raise InputError(
            f"{source} has {rows:,} rows of {columns:,} columns; the limit is {most:,} cells."
        )


def one_file(name: str, key: str) -> Path:
    if not os.path.isfile(name):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
        raise InputError(f"{key}: found no file at {name}.")
    _check_size([Path(name)], f"{key}: {name}")
    return Path(name)


def matching(pattern: str) -> list[Path]:
    """Return the path of that name or, if there is none, the glob's matches in order."""
    matches = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH207
    return [Path(match) for match in sorted(matches)]


def is_list_of_changes(path: Path) -> bool:
    """Tell a run's changes.csv from any table of the user's, even one of that name."""
    if path.name != CHANGES_FILE or not (path.is_file() and os.access(path, os.R_OK)):
        return False
    header = ",".join(CHANGES_COLUMNS).encode()
    with path.open("rb") as file:
        return file.read(len(header)) == header


def expand(patterns: Sequence[str], key: str) -> list[Path]:
    """Return the files. A folder stands for the tables in it, or, with none, for its images.

    Among other files, a run's changes.csv is left out, as a glob for corrected.csv may match it.
    """
    paths: list[Path] = []
    for pattern in patterns:
        found = [path for path in matching(pattern) if path.exists()]
        if not found:
            raise InputError(f"{key}: found no file at {pattern}.")
        files = [path for path in found if not path.is_dir()]
        paths += files or [file for folder in found for file in _tables_in(folder) or [folder]]
    paths = list({path.resolve(): path for path in paths}.values())
    paths = [path for path in paths if not is_list_of_changes(path)] or paths
    _check_size(paths, f"{key}: {', '.join(patterns)}")
    return paths


def relative_names(paths: Sequence[Path]) -> list[str]:
    """Name files from the folder that holds them all."""
    root = os.path.commonpath([path.absolute().parent for path in paths])
    return [path.absolute().relative_to(root).as_posix() for path in paths]


def site_names(is_file: Mapping[str, bool]) -> list[str]:
    """Name a site after each of these files or folders."""
    stems = [unpacked_name(Path(name)).stem if file else name for name, file in is_file.items()]
    return stems if len(set(stems)) == len(stems) else list(is_file)


def _tables_in(folder: Path) -> list[Path]:
    """Beside a plain table, a compressed or other file of the same name is taken for its copy."""
    visible = [file for file in folder.iterdir() if not file.name.startswith((".", "~$"))]
    plain = [file for file in visible if _in_folder(file) is InFolder.ALWAYS]
    plain_stems = {file.stem for file in plain}
    accepted = {InFolder.ALWAYS, InFolder.UNLESS_COPY}
    if not plain:
        accepted.add(InFolder.IF_NO_OTHER)
    others = []
    for file in visible:
        unpacked = unpacked_name(file)
        if _in_folder(unpacked) in accepted and unpacked.stem not in plain_stems:
            others.append(file)
    return sorted(plain + others)


def _in_folder(file: Path) -> InFolder:
    format = FORMATS.get(file.suffix.lower())
    return format.in_folder if format else InFolder.NEVER


def _check_size(paths: list[Path], source: str) -> None:
    if (gib := sum(file.stat().st_size for file in paths) / 2**30) > MAX_BYTES / 2**30:
        raise InputError(f"{source} is {gib:.1f} GiB; the limit is {MAX_BYTES // 2**30} GiB.")
