"""Read the user's files, folders or data frames as one table."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsift.config.schema import IN_MEMORY, DataSettings, as_tuple
from fedsift.core.errors import InputError, some
from fedsift.data.cells import folded, has_decimal_commas, in_one_piece, is_arrow_text
from fedsift.data.images import decoding as images
from fedsift.data.images.given_tensors import GIVEN
from fedsift.data.images.items import ITEMS
from fedsift.data.layout import REPEATED, UNNAMED, Header, common_layout, spelled_like
from fedsift.data.paths import STATS, WORKBOOKS, check_width, expand, relative_names, unpacked_name
from fedsift.data.readers import json_lines
from fedsift.data.readers.delimited import count_lines, read_cells
from fedsift.data.readers.frames import GIVEN_DTYPES, NOTES, as_frame
from fedsift.data.readers.parquet_file import is_parquet, read_parquet
from fedsift.data.readers.python_objects import Frames, from_python
from fedsift.data.readers.sheet_layout import find_table
from fedsift.data.readers.stats_file import read_stats
from fedsift.data.readers.text_file import read_utf8
from fedsift.data.readers.workbook import read_workbook
from fedsift.data.tables import Part, Table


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
        kind = self.has_header, self.comma, is_file, is_folder
        attrs = self.frame.attrs
        return Part(name, len(self.frame), folder, *kind, attrs.get(ITEMS), attrs.get(GIVEN))


def read_rows(data: DataSettings, frames: Frames | None, notes: list[str]) -> Table:
    return read_table(as_tuple(data.path), "data.path", data.named_columns(), notes, frames, data)


def read_table(
    patterns: Sequence[str],
    key: str,
    known: Collection[str],
    notes: list[str],
    frames: Frames | None = None,
    data: DataSettings = DataSettings(),  # noqa: B008  (it is frozen)
    for_model: bool = False,
) -> Table:
    """Read files, folders and globs. Columns are matched by name across them.

    ``known`` are names that a header is expected to have, and no file may lack one that another
    has. Rows ``for_model`` to predict may lack them, and may be a single column or image.
    """
    if all(pattern.startswith(IN_MEMORY) for pattern in patterns):
        names = [pattern.removeprefix(IN_MEMORY) for pattern in patterns]
        given = {name: from_python(frames, key, name) for name in patterns}
        files = [_File(Path.cwd() / name.replace("/", "")[:99], given[name]) for name in patterns]
        notes += [note for frame in given.values() for note in frame.attrs.get(NOTES, ())]
        source = some(names)
    else:
        try:
            files = [_read(path, known, data, for_model) for path in expand(patterns, key)]
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror or error}.") from None
        names = relative_names([file.path for file in files])
        source = some(patterns, 2)
    given_names: dict[str, Any] = {}
    given_dtypes: dict[str, str] = {}
    for file, name in zip(files, names, strict=True):
        header = file.frame.columns.tolist()
        file.frame = _checked(file, name, () if for_model else known)
        for column, given_name in zip(file.frame.columns.tolist(), header, strict=True):
            given_names.setdefault(column, given_name)
        for place, dtype in file.frame.attrs.get(GIVEN_DTYPES, {}).items():
            given_dtypes.setdefault(file.frame.columns[place], dtype)
    _note_inferred(files, names, notes)
    parts = [file.part(name) for file, name in zip(files, names, strict=True)]
    frame = _joined(files, names, () if for_model else known, notes)
    files.clear()  # so that each column's pieces are freed as it is joined
    for name in [name for name, kind in frame.dtypes.items() if is_arrow_text(kind)]:
        # Arrow would join them again for each site that takes its rows.
        frame[name] = in_one_piece(frame[name])
    rows = np.arange(len(frame))
    return Table(source, frame, parts, rows, given_names=given_names, given_dtypes=given_dtypes)


def _read(path: Path, known: Collection[str], data: DataSettings, for_model: bool) -> _File:
    suffix, inferred = path.suffix.lower(), list[str]()
    if path.is_dir():
        return _File(path, _image_folder(path, data, inferred), inferred=inferred)
    if for_model and suffix in images.SUFFIXES:
        return _File(path, pd.DataFrame({"image": [path.name]}, dtype=object))
    if suffix in STATS:
        frame = read_stats(path, data.encoding, data.named_columns(), inferred)
        return _File(path, frame, inferred=inferred)
    if suffix in (".npy", ".npz"):
        from fedsift.data.readers.array_table import read_npy, read_npz_table  # which loads torch

        frame = as_frame(read_npy(path)) if suffix == ".npy" else read_npz_table(path, inferred)
        return _File(path, frame, inferred=inferred)
    if is_parquet(path):
        return _File(path, read_parquet(path))
    if suffix in WORKBOOKS:
        grid, has_fractions = read_workbook(path, data.sheet, known, inferred)
        frame, has_header = find_table(grid, known, inferred)
        comma = not has_fractions and _has_commas(frame, data, inferred)
        return _File(path, frame, has_header, comma, inferred)
    text, suffix = read_utf8(path, data.encoding, inferred), unpacked_name(path).suffix.lower()
    if suffix in json_lines.SUFFIXES or text[:1024].lstrip().startswith(b'{"'):
        return _File(path, json_lines.read_json_lines(path, text), inferred=inferred)
    first = folded(b"".join(text[:1024].strip().splitlines()[:1]).decode(errors="ignore"))
    single = for_model and first.strip('"') in map(folded, known)
    grid = read_cells(path, text, inferred, known, single)
    frame, has_header = find_table(grid, known, inferred)
    used = len(frame) + has_header
    if text.strip().count(b"\n") + 1 != used and (lines := count_lines(text)) > used:
        inferred.append(f"in all {len(frame):,} rows of data in {lines:,} lines")
    return _File(path, frame, has_header, _has_commas(frame, data, inferred), inferred)


def _has_commas(frame: pd.DataFrame, data: DataSettings, inferred: list[str]) -> bool:
    """Say whether a file's numbers have decimal commas."""
    rows = frame.iloc[:: 1 + frame.size // 20_000]
    sample = pd.Series(rows.to_numpy(object).ravel(), dtype=str)
    if comma := has_decimal_commas(sample):
        inferred.append("decimal commas")
    if comma is not None or data.decimal:
        return data.decimal == "comma" if comma is None else comma
    ambiguous = sample.str.fullmatch(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*").to_numpy(bool)
    if ambiguous.any():
        columns = rows.columns[ambiguous.reshape(rows.shape).any(axis=0)]
        inferred.append(
            f"a comma before three digits in {some(map(repr, columns))}, read as thousands "
            "(data.decimal=comma reads a fraction)"
        )
    return False


def _image_folder(path: Path, data: DataSettings, inferred: list[str]) -> pd.DataFrame:
    if (frame := images.list_images(path, top=data.label == "top")).empty:
        raise InputError(f"{path} holds neither tables nor images.")
    if not frame["site"].any():
        return frame.drop(columns="site")
    if not data.site:
        inferred.append(
            f"nested folders, of which the inner ones, such as {frame['label'].iloc[-1]!r}, "
            "are the classes (data.label=top takes the outer ones, and --site makes them sites)"
        )
    return frame


def _note_inferred(files: list[_File], names: list[str], notes: list[str]) -> None:
    alike: dict[str, list[str]] = {}
    for file, name in zip(files, names, strict=True):
        if file.inferred:
            alike.setdefault(", ".join(dict.fromkeys(file.inferred)), []).append(name)
    notes += [f"Found in {some(group)}: {inferred}." for inferred, group in alike.items()]


def _checked(file: _File, name: str, known: Collection[str]) -> pd.DataFrame:
    """Give each column a name of its own. One of the ``known`` must not be in doubt."""
    if (frame := file.frame).empty:
        raise InputError(f"{name} has no rows.")
    check_width(frame.shape[1], name)
    # A column without a name is a saved index, or what a trailing separator leaves.
    columns = [" ".join(str(c).split()) or f"{UNNAMED}{n})" for n, c in enumerate(frame, 1)]
    seen, wanted = Counter[str](), set(map(folded, known))
    for place, column in enumerate(columns):
        seen[column] += 1
        if seen[column] > 1 and folded(column) in wanted:
            raise InputError(
                f"{name}: more than one column is called {column!r}. Give its number instead."
            )
        if seen[column] > 1:
            columns[place] = f"{column}{REPEATED}{seen[column]})"
    if again := [repr(column) for column in columns if REPEATED in column]:
        file.inferred.append(f"columns with the name of another, read as {some(again, 3)}")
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
