"""Read the user's files, folders or data frames as one table."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.config.schema import IN_MEMORY
from fedsift.core.errors import InputError, some
from fedsift.data import images, json_lines, workbook
from fedsift.data.cells import folded, has_decimal_commas
from fedsift.data.delimited import read_cells
from fedsift.data.layout import UNNAMED, Header, common_layout, spelled_like
from fedsift.data.parquet_file import is_parquet, read_parquet
from fedsift.data.paths import expand, relative_names
from fedsift.data.sheet_layout import find_table
from fedsift.data.tables import Part, Table
from fedsift.data.text_file import read_utf8

MAX_COLUMNS = 10_000

Frames = Mapping[str, pd.DataFrame]
"""Tables from Python, under the names that stand for them in the settings."""


@dataclass
class _File:
    path: Path
    frame: pd.DataFrame
    has_header: bool = True
    comma: bool = False
    inferred: list[str] = field(default_factory=list)

    def part(self, name: str) -> Part:
        is_file, is_folder = self.path.is_file(), self.path.is_dir()
        folder = self.path if is_folder else self.path.parent
        return Part(name, len(self.frame), folder, self.has_header, self.comma, is_file, is_folder)


def read_table(
    patterns: Sequence[str],
    key: str,
    known: Collection[str],
    notes: list[str],
    frames: Frames | None = None,
    for_model: bool = False,
) -> Table:
    """Read files, folders and globs. Columns are matched by name across them.

    ``known`` are names that a header is expected to have, and no file may lack one that another
    has. Rows ``for_model`` to predict may lack them, and may be a single column or image.
    """
    if all(pattern.startswith(IN_MEMORY) for pattern in patterns):
        names = [pattern.removeprefix(IN_MEMORY) for pattern in patterns]
        if not frames or not frames.keys() >= set(patterns):
            raise InputError(f"{key} was a table in Python, not a file. Give it again.")
        files = [_File(Path.cwd() / name.replace("/", "")[:99], frames[name]) for name in patterns]
        source = some(names)
    else:
        try:
            files = [_read(path, known, for_model) for path in expand(patterns, key)]
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror or error}.") from None
        names = relative_names([file.path for file in files])
        source = some(patterns, 2)
    _note_inferred(files, names, notes)
    for file, name in zip(files, names, strict=True):
        file.frame = _checked(file.frame, name)
    parts = [file.part(name) for file, name in zip(files, names, strict=True)]
    frame = _joined(files, names, () if for_model else known, notes)
    return Table(source, frame, parts, np.arange(len(frame)))


def _read(path: Path, known: Collection[str], for_model: bool) -> _File:
    if path.is_dir():
        return _image_folder(path)
    if for_model and path.suffix.lower() in images.SUFFIXES:
        return _File(path, pd.DataFrame({"image": [path.name]}, dtype=object))
    if is_parquet(path):
        return _File(path, read_parquet(path))
    inferred: list[str] = []
    if path.suffix.lower() in workbook.SUFFIXES:
        grid = workbook.read_workbook(path, known, inferred)
        return _File(path, *find_table(grid, known, inferred), inferred=inferred)
    text = read_utf8(path, inferred)
    if path.suffix.lower() in json_lines.SUFFIXES or text[:1024].lstrip().startswith(b'{"'):
        return _File(path, json_lines.read_json_lines(path, text), inferred=inferred)
    first = folded(b"".join(text[:1024].strip().splitlines()[:1]).decode(errors="ignore"))
    single = for_model and first.strip('"') in map(folded, known)
    frame, has_header = find_table(read_cells(path, text, inferred, single), known, inferred)
    sample = frame.iloc[:: 1 + frame.size // 20_000].to_numpy(object)
    if comma := has_decimal_commas(pd.Series(sample.ravel())):
        inferred.append("decimal commas")
    return _File(path, frame, has_header, comma, inferred)


def _image_folder(path: Path) -> _File:
    if (frame := images.list_images(path)).empty:
        raise InputError(f"{path} holds neither tables nor images.")
    return _File(path, frame if frame["site"].any() else frame.drop(columns="site"))


def _note_inferred(files: list[_File], names: list[str], notes: list[str]) -> None:
    alike: dict[str, list[str]] = {}
    for file, name in zip(files, names, strict=True):
        if file.inferred:
            alike.setdefault(", ".join(dict.fromkeys(file.inferred)), []).append(name)
    notes += [f"Found in {some(group)}: {inferred}." for inferred, group in alike.items()]


def _checked(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    if frame.empty:
        raise InputError(f"{name} has no rows.")
    if frame.shape[1] > MAX_COLUMNS:
        raise InputError(f"{name} has {frame.shape[1]:,} columns; the limit is {MAX_COLUMNS:,}.")
    # A column without a name is a saved index, or what a trailing separator leaves.
    columns = [" ".join(str(c).split()) or f"{UNNAMED}{n})" for n, c in enumerate(frame, 1)]
    if repeated := [column for column, count in Counter(columns).items() if count > 1]:
        raise InputError(f"{name}: more than one column is called {repeated[0]!r}.")
    return frame.set_axis(columns, axis=1).reset_index(drop=True)


def _joined(
    files: list[_File], names: list[str], known: Collection[str], notes: list[str]
) -> pd.DataFrame:
    """Put the files one under the other. A column that a file lacks is missing in its rows."""
    if len(files) == 1:
        return files[0].frame
    headers = [Header(columns=list(file.frame), named=file.has_header) for file in files]
    layout = common_layout(dict(zip(names, headers, strict=True)), known, notes)
    pairs = zip(files, headers, strict=True)
    frames = [file.frame.set_axis(spelled_like(header, layout), axis=1) for file, header in pairs]
    return pd.concat(frames, ignore_index=True)[layout]
