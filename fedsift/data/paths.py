"""Find the files that the user's paths and globs name, and enforce the limits on their size."""

import glob
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedsift.core.errors import InputError
from fedsift.data.formats import FORMATS, InFolder

MAX_BYTES = 2 * 2**30  # of all the files that one setting names
MAX_COLUMNS = 10_000
MAX_CELLS = 2**29

CHANGES_FILE = "changes.csv"  # a run writes one beside each corrected table
CHANGES_COLUMNS = ("row", "from", "to", "decided_by", "action")  # the first columns of that file

_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_HIDDEN_PREFIXES = (".", "~$")  # the second marks Excel's lock files


def expand_paths(patterns: Sequence[str], key: str) -> list[Path]:
    """Return the files that some paths, folders and globs name, each file once.

    A folder is replaced by the tables in it. If it has none, it is returned itself, as a folder of
    images. A run's changes.csv is left out unless there is no other file, because a glob for
    corrected.csv may match it.

    Args:
        patterns: The paths and globs.
        key: The setting that gave them, for messages.

    Raises:
        InputError: A pattern matches nothing, or the files together exceed `MAX_BYTES`.
    """
    paths: list[Path] = []
    for pattern in patterns:
        paths += _expand_pattern(pattern, key)
    by_real_path = {path.resolve(): path for path in paths}
    paths = list(by_real_path.values())
    paths = [path for path in paths if not is_list_of_changes(path)] or paths
    _check_size(paths, f"{key}: {', '.join(patterns)}")
    return paths


def existing_file(name: str, key: str) -> Path:
    """Return the path of the single file that the setting ``key`` names.

    Raises:
        InputError: There is no such file, or it exceeds `MAX_BYTES`.
    """
    if not os.path.isfile(name):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
        raise InputError(f"{key}: found no file at {name}.")
    path = Path(name)
    _check_size([path], f"{key}: {name}")
    return path


def matching_paths(pattern: str) -> list[Path]:
    """Return the path with exactly this name or, if there is none, the glob's sorted matches."""
    if os.path.lexists(pattern):
        return [Path(pattern)]
    matches = glob.glob(pattern, recursive=True)  # noqa: PTH207
    return [Path(match) for match in sorted(matches)]


def array_files(folder: Path, suffix: str) -> list[Path]:
    """Return a folder's .mat or .npz files in order, without hidden ones such as macOS adds."""
    files = folder.glob(f"*{suffix}")
    return sorted(file for file in files if not file.name.startswith(_HIDDEN_PREFIXES))


def is_list_of_changes(path: Path) -> bool:
    """Say whether a file is a run's changes.csv, and not a user's table of the same name."""
    if path.name != CHANGES_FILE or not (path.is_file() and os.access(path, os.R_OK)):
        return False
    header = ",".join(CHANGES_COLUMNS).encode()
    with path.open("rb") as file:
        return file.read(len(header)) == header


def cache_folder() -> Path:
    """Return the folder that holds downloaded data sets and cached features."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedsift"


def unpacked_name(path: Path) -> Path:
    """Return a path without any suffix of compression: rows.csv for rows.csv.gz."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSION_SUFFIXES else path


def relative_names(paths: Sequence[Path]) -> list[str]:
    """Return each path relative to the deepest folder that holds them all."""
    root = os.path.commonpath([path.absolute().parent for path in paths])
    return [path.absolute().relative_to(root).as_posix() for path in paths]


def site_names(is_file: Mapping[str, bool]) -> list[str]:
    """Name a site after each file or folder. Files go by their stems, unless two names would clash.

    Args:
        is_file: For the name of each file or folder, whether it is a file.
    """
    stems = [unpacked_name(Path(name)).stem if is_file[name] else name for name in is_file]
    are_distinct = len(set(stems)) == len(stems)
    return stems if are_distinct else list(is_file)


def check_width(columns: int, source: object) -> None:
    """Refuse a table of more than `MAX_COLUMNS` columns. ``source`` names it in the message."""
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has too many columns; the limit is {MAX_COLUMNS:,}.")


def check_cells(rows: int, columns: int, source: object, max_cells: int = MAX_CELLS) -> None:
    """Refuse a table with too many columns or cells. ``source`` names it in the message."""
    check_width(columns, source)
    if rows * columns > max_cells:
        raise InputError(
            f"{source} has {rows:,} rows of {columns:,} columns; the limit is {max_cells:,} cells."
        )


def _expand_pattern(pattern: str, key: str) -> list[Path]:
    """Return the files that one pattern names. Folders count only if it matches no file."""
    matches = [path for path in matching_paths(pattern) if path.exists()]
    if not matches:
        raise InputError(f"{key}: found no file at {pattern}.")
    files = [path for path in matches if not path.is_dir()]
    if not files:
        for folder in matches:
            files += _tables_in(folder) or [folder]
    return files


def _tables_in(folder: Path) -> list[Path]:
    """List a folder's tables, by the `InFolder` rule of each format.

    A compressed file is skipped beside a plain table of the same stem, as a copy of that table.
    """
    visible = [file for file in folder.iterdir() if not file.name.startswith(_HIDDEN_PREFIXES)]
    plain_tables = [file for file in visible if _folder_rule(file) is InFolder.ALWAYS]
    plain_stems = {file.stem for file in plain_tables}

    accepted_rules = {InFolder.ALWAYS, InFolder.UNLESS_COPY}
    if not plain_tables:
        accepted_rules.add(InFolder.IF_NO_OTHER)
    other_tables = []
    for file in visible:
        unpacked = unpacked_name(file)
        if _folder_rule(unpacked) in accepted_rules and unpacked.stem not in plain_stems:
            other_tables.append(file)
    return sorted(plain_tables + other_tables)


def _folder_rule(file: Path) -> InFolder:
    format = FORMATS.get(file.suffix.lower())
    return format.in_folder if format else InFolder.NEVER


def _check_size(paths: list[Path], source: str) -> None:
    size = sum(file.stat().st_size for file in paths)
    if size > MAX_BYTES:
        raise InputError(
            f"{source} is {size / 2**30:.1f} GiB; the limit is {MAX_BYTES // 2**30} GiB."
        )
