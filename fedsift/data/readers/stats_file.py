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

_PYREADSTAT_NAMES = {".zsav": "sav", ".xpt": "xport"}  # of the formats, where not their suffix


def read_stats(path: Path, options: ReadOptions) -> FileTable:
    """Read a file, with each code as its value label, and every kind of missing as missing.

    A column in which most distinct values have no label is a measurement, and stays numbers.
    A column of labels, sites or ids is never a measurement.
    """
    import pyreadstat

    suffix = path.suffix.lower()
    kind = _PYREADSTAT_NAMES.get(suffix, suffix.removeprefix("."))
    read = getattr(pyreadstat, f"read_{kind}")
    encoding = {} if kind == "por" else {"encoding": options.data.encoding}
    try:
        _, about = read(str(path), metadataonly=True, **encoding)
        check_cells(about.number_rows or 0, about.number_columns, path)
        frame, about = read(str(path), **encoding)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InputError(
            f"{path}: not readable as a {path.suffix} file ({error}). If its text is the cause, "
            "set data.encoding."
        ) from None
    wanted = set(map(folded, options.data.named_columns()))
    with_gaps = []
    for name, labels in about.variable_value_labels.items():
        codes = frame[name]
        has_role = folded(name) in wanted or str(frame.columns.get_loc(name) + 1) in wanted
        if has_role or not _is_measurement(codes, labels):
            frame[name] = codes.map(labels).astype("string").fillna(tidy(codes))
        elif missing := _missing_codes(codes, labels):
            frame[name] = codes.mask(codes.isin(missing))
            with_gaps.append(repr(name))
    if with_gaps:
        add_note(f"labelled codes among the numbers of {some(with_gaps)}, read as missing")
    return FileTable(frame)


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
    lowest, highest = codes[~is_labelled].min(), codes[~is_labelled].max()
    start = lowest - 1 if lowest < 0 else max(lowest - 1, 0)
    return [code for code in codes[is_labelled].unique() if not start <= code <= highest + 1]
