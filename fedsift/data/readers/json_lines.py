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
_MOST_EMPTY = 2**24  # cells that no record has; they take room that the file's size does not show

_decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode


def read_json_lines(path: Path, text: bytes) -> pd.DataFrame:
    """A nested record gives columns such as ``patient.age``."""
    records = map(_flat, _records(path, text))
    batches, keys, rows, filled = [pd.DataFrame()], set[str](), 0, 0
    while batch := list(islice(records, _BATCH_ROWS)):
        rows, filled = rows + len(batch), filled + sum(map(len, batch))
        keys.update(*batch)
        check_cells(rows, len(keys), path, most=20 * filled + _MOST_EMPTY)
        batches.append(pd.DataFrame(batch, dtype="string"))
    return pd.concat(batches, ignore_index=True).fillna("")


def _records(path: Path, text: bytes) -> Iterator[dict[str, Any]]:
    listed = text[:1024].lstrip().startswith(b"[")
    lines = [text.decode()] if listed else io.TextIOWrapper(io.BytesIO(text), "utf-8")
    for number, line in enumerate(lines):
        if not line.strip():
            continue
        try:
            value = _decode(line.rstrip())
        except json.JSONDecodeError as error:
            place = f"{path}, line {number + error.lineno}"
            raise InputError(f"{place}: not a whole JSON record ({error.msg}).") from None
        except RecursionError:
            raise InputError(f"{path}, line {number + 1}: nested too deeply.") from None
        for record in value if listed else [value]:
            if not isinstance(record, dict):
                raise InputError(f"{path}, line {number + 1}: expected a record in braces.")
            yield record


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat.update(_flat(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = _text(value)
    return flat


def _text(value: Any) -> str:
    if isinstance(value, list):
        return BAR.join(map(_text, value))
    if value is None or isinstance(value, bool):
        return {None: "", True: "true", False: "false"}[value]
    return str(value).encode(errors="replace").decode()  # JSON can spell half of a character
