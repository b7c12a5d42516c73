"""From the paths and globs that the user gave to files that exist and are not too large."""

import glob
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedsift.core.errors import InputError
from fedsift.data import workbook

MAX_BYTES = 2 * 2**30
_TABLES = (".csv", ".tsv", ".tab", ".data", ".parquet", ".jsonl", ".ndjson", *workbook.SUFFIXES)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedsift"


def one_file(name: str, key: str) -> Path:
    if not os.path.isfile(name):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
        raise InputError(f"{key}: found no file at {name}.")
    _check_size([Path(name)], f"{key}: {name}")
    return Path(name)


def expand(patterns: Sequence[str], key: str) -> list[Path]:
    """Return the files. A folder stands for the tables in it, or, with none, for its images."""
    paths: list[Path] = []
    for pattern in patterns:
        matches = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH207
        found = [path for path in map(Path, sorted(matches)) if path.exists()]
        if not found:
            raise InputError(f"{key}: found no file at {pattern}.")
        files = [path for path in found if not path.is_dir()]
        paths += files or [file for folder in found for file in _tables_in(folder) or [folder]]
    paths = list({path.resolve(): path for path in paths}.values())
    _check_size(paths, f"{key}: {', '.join(patterns)}")
    return paths


def relative_names(paths: Sequence[Path]) -> list[str]:
    """Name files from the folder that holds them all."""
    root = os.path.commonpath([path.absolute().parent for path in paths])
    return [path.absolute().relative_to(root).as_posix() for path in paths]


def site_names(is_file: Mapping[str, bool]) -> list[str]:
    """Name a site after each of these files or folders."""
    stems = [Path(name).stem if file else name for name, file in is_file.items()]
    return stems if len(set(stems)) == len(stems) else list(is_file)


def _tables_in(folder: Path) -> list[Path]:
    visible = (file for file in folder.iterdir() if not file.name.startswith((".", "~$")))
    return sorted(file for file in visible if file.suffix.lower() in _TABLES)


def _check_size(paths: list[Path], source: str) -> None:
    if (gib := sum(file.stat().st_size for file in paths) / 2**30) > MAX_BYTES / 2**30:
        raise InputError(f"{source} is {gib:.1f} GiB; the limit is {MAX_BYTES // 2**30} GiB.")
