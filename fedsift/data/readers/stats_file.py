"""Read the files of Stata, SPSS and SAS."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from fedsift.core.errors import InputError, some
from fedsift.core.notes import add_note
from fedsift.data.cells import folded, tidy
from fedsift.data.paths import check_cells
from fedsift.data.readers.base import FileTable, ReadOptions

_PYREADSTAT_NAMES = {".zsav": "sav", ".xpt": "xport"}  # other formats go by their suffix


def read_stats(path: Path, options: ReadOptions) -> FileTable:
    """Read a file, with each code as its value label, and every kind of missing as missing.

    A column in which most distinct values have no label is a measurement, and stays numbers.
    A column of labels, sites or ids is never a measurement.
    """
    frame, value_labels = _load(path, options.data.encoding)
    role_columns = set(map(folded, options.data.named_columns()))  # by name or by number
    columns_with_gaps = []
    for name, labels in value_labels.items():
        codes = frame[name]
        number = frame.columns.get_loc(name) + 1
        has_role = folded(name) in role_columns or str(number) in role_columns
        if has_role or not _is_measurement(codes, labels):
            frame[name] = codes.map(labels).astype("string").fillna(tidy(codes))
            continue
        missing_codes = _missing_codes(codes, labels)
        if missing_codes:
            frame[name] = codes.mask(codes.isin(missing_codes))
            columns_with_gaps.append(repr(name))
    if columns_with_gaps:
        add_note(f"labelled codes among the numbers of {some(columns_with_gaps)}, read as missing")
    return FileTable(frame)


def _load(path: Path, encoding: str | None) -> tuple[pd.DataFrame, dict[str, dict[Any, str]]]:
    """Return the stored values and, by column, the value label of each code."""
    import pyreadstat

    suffix = path.suffix.lower()
    format_name = _PYREADSTAT_NAMES.get(suffix, suffix.removeprefix("."))
    read = getattr(pyreadstat, f"read_{format_name}")
    arguments = {} if format_name == "por" else {"encoding": encoding}  # `read_por` takes none
    try:
        _, metadata = read(str(path), metadataonly=True, **arguments)
        check_cells(metadata.number_rows or 0, metadata.number_columns, path)
        frame, metadata = read(str(path), **arguments)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InputError(
            f"{path}: not readable as a {path.suffix} file ({error}). If its text is the cause, "
            "set data.encoding."
        ) from None
    return frame, metadata.variable_value_labels


def _is_measurement(codes: pd.Series, labels: Mapping[Any, str]) -> bool:
    """Say whether a column holds numbers, of which most distinct ones have no label."""
    is_labelled = codes.dropna().drop_duplicates().isin(list(labels))
    mostly_unlabelled = 2 * is_labelled.sum() < len(is_labelled)
    return bool(pd.api.types.is_numeric_dtype(codes) and mostly_unlabelled)


def _missing_codes(codes: pd.Series, labels: Mapping[Any, str]) -> list[float]:
    """Return the labelled codes that are off a measurement's scale, such as 99 for "refused".

    A label may also name a point of the scale, as "never" does for 0, or "agree" for the 7 of
    1 to 7. Such a code is at most 1 away from the other values, and negative only if some are.
    """
    is_labelled = codes.isin(list(labels))
    lowest = codes[~is_labelled].min()
    highest = codes[~is_labelled].max()
    scale_start = lowest - 1 if lowest < 0 else max(lowest - 1, 0)
    scale_end = highest + 1
    return [code for code in codes[is_labelled].unique() if not scale_start <= code <= scale_end]
