"""Read JSON Lines, or a JSON list of records, with every cell as text."""

import io
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from fedsift.core.errors import InputError
from fedsift.data.cells import BAR
from fedsift.data.paths import check_cells

SUFFIXES = (".jsonl", ".ndjson", ".json")
_BATCH_ROWS = 10_000
# A key that a record lacks is an empty cell, which takes room that the file's size does not show.
# So a table may have this many cells for each filled one, and this many more.
_MAX_CELLS_PER_VALUE = 20
_EXTRA_CELLS = 2**24

# Numbers stay as they are written, so that no digit is lost.
_decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode


def read_json_lines(path: Path, text: bytes) -> pd.DataFrame:
    """Return a row for each record. A nested record gives columns such as ``patient.age``.

    Args:
        path: The file, for messages.
        text: Its content, in UTF-8.
    """
    records = map(_flatten, _parse_records(path, text))
    batches = [pd.DataFrame()]  # `concat` needs a frame, even if there are no records
    columns: set[str] = set()
    row_count = 0
    value_count = 0
    while batch := list(islice(records, _BATCH_ROWS)):
        row_count += len(batch)
        value_count += sum(map(len, batch))
        columns.update(*batch)
        max_cells = _MAX_CELLS_PER_VALUE * value_count + _EXTRA_CELLS
        check_cells(row_count, len(columns), path, max_cells)
        batches.append(pd.DataFrame(batch, dtype="string"))
    return pd.concat(batches, ignore_index=True).fillna("")


def _parse_records(path: Path, text: bytes) -> Iterator[dict[str, Any]]:
    """Yield the record on each line or, if the whole text is one list, the records in that."""
    is_list = text[:1024].lstrip().startswith(b"[")
    lines = [text.decode()] if is_list else io.TextIOWrapper(io.BytesIO(text), "utf-8")
    for number, line in enumerate(lines):
        if not line.strip():
            continue
        try:
            value = _decode(line.rstrip())
        except json.JSONDecodeError as error:
            location = f"{path}, line {number + error.lineno}"
            raise InputError(f"{location}: not a whole JSON record ({error.msg}).") from None
        except RecursionError:
            raise InputError(f"{path}, line {number + 1}: nested too deeply.") from None
        records = value if is_list else [value]
        for record in records:
            if not isinstance(record, dict):
                raise InputError(f"{path}, line {number + 1}: expected a record in braces.")
            yield record


def _flatten(record: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Return a record's cells as text, with the keys of nested records joined by dots."""
    cells = {}
    for key, value in record.items():
        if isinstance(value, dict):
            cells.update(_flatten(value, f"{prefix}{key}."))
        else:
            cells[prefix + key] = _as_text(value)
    return cells


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return BAR.join(map(_as_text, value))
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(value).encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
