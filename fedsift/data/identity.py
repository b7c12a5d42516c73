"""What tells a table's rows apart, so that a reviewer's decision finds its row again.

A row's id is its cell in the column ``data.id``. Without such a column it is a fingerprint: a hash
of the row's cells, such as ``r00a1b2c3d4e5f607``. Equal rows of a file are twins, and their
fingerprints end in ``-1of2``, ``-2of2`` and so on.

Fingerprints stand in audit files that users keep, so how they are made must not change.
"""

import hashlib
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.core.arrays import Indices
from fedsift.core.errors import InputError
from fedsift.core.reuse import reused
from fedsift.data.array_types import Names
from fedsift.data.cells import as_names, folded, tidy
from fedsift.data.dataset import TableSource
from fedsift.data.tables import Table

Hashes = NDArray[np.uint64]

_SIGNIFICANT_BITS = 40  # as many of a number's bits as survive being saved by a spreadsheet
_FINGERPRINT = re.compile(r"(r[0-9a-f]{16})(?:-[0-9]+of[0-9]+)?")


def row_ids(cells: TableSource, sites: Names | None) -> Names:
    """Return each row's ``data.id``, or else a fingerprint of its cells, without its label.

    Args:
        cells: A table of n rows, and the roles of its columns.
        sites: The n rows' sites, if they are known.

    Raises:
        InputError: If a cell of ``data.id`` is empty or repeated.
    """
    table = cells.table
    id_column = cells.roles.get("data.id")
    if id_column:
        return _ids_in_column(table, id_column, sites if cells.site_in_id else None)
    columns = set(cells.columns)
    columns.update(cells.roles[key] for key in ("data.site", "data.group") if key in cells.roles)
    return _fingerprints(row_hashes(table, columns), table.part_numbers)


def is_fingerprint(id: object) -> bool:
    """Say whether an id has the form of a fingerprint."""
    return bool(_FINGERPRINT.fullmatch(str(id)))


def row_name(row_id: str | None, number: int | str) -> str:
    """Return what a page calls a row: the user's own id, or else its number in audit.csv."""
    if row_id is None or is_fingerprint(row_id):
        return f"Row {number}"
    return row_id


def without_twin_number(ids: pd.Series) -> pd.Series:
    """Return the ids without the ending, such as ``-1of2``, that tells equal rows apart."""
    return ids.astype(str).str.replace(f"^{_FINGERPRINT.pattern}$", r"\1", regex=True)


def id_hashes(ids: Names) -> Names:
    """Return a name for each id that no spreadsheet takes for a number or a date."""
    hashes = pd.util.hash_array(ids, categorize=False)
    return np.array([f"h{number:016x}" for number in hashes.tolist()], object)


def row_hashes(table: Table, columns: Iterable[str]) -> Hashes:
    """Hash what each row's cells say, whatever the kind of file and the order of its columns."""
    hashes = np.zeros(len(table), np.uint64)
    for column in columns:
        name_hash = pd.util.hash_array(np.array([folded(column)], object))
        hashes += pd.util.hash_array(_cell_hashes(table, column) ^ name_hash)
    return hashes


def _cell_hashes(table: Table, column: str) -> Hashes:
    """Hash a number by its rounded value, text as a name, and lists and bytes by their content."""
    if table.is_nested(column):
        whole_column = table.frame[column]
        of_all_rows = table.cached("hashes", column, lambda: _content_hashes(whole_column))
        return of_all_rows[table.positions]

    values, is_text = table.numbers(column)
    values = np.nan_to_num(values, nan=np.pi) + 0.0  # π stands for no value, and −0 becomes 0
    fractions, exponents = np.frexp(values)
    rounded = np.ldexp((fractions * 2**_SIGNIFICANT_BITS).round(), exponents - _SIGNIFICANT_BITS)
    hashes: Hashes = pd.util.hash_array(rounded)
    if is_text.any():
        names = as_names(table.cells(column)[is_text])
        hashes[is_text] = pd.util.hash_array(names.to_numpy())
    return hashes


def _content_hashes(cells: pd.Series) -> Hashes:
    """Hash lists, records or bytes, unless an earlier run of a sweep has done so."""
    contents = tuple(map(_as_bytes, cells.tolist()))

    def compute() -> Hashes:
        digests = [hashlib.sha256(content).hexdigest() for content in contents]
        return np.asarray(pd.util.hash_array(np.array(digests, object), categorize=False))

    # Python's own hash is much faster, but holds only within a process. Unlike the contents
    # themselves, it keeps no images in memory.
    key = ("content hashes", len(contents), hash(contents))
    return reused(key, compute, size=lambda hashes: hashes.nbytes)


def _as_bytes(cell: object) -> bytes:
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    return cell if isinstance(cell, bytes) else repr(cell).encode()


def _fingerprints(hashes: Hashes, files: Indices) -> Names:
    """Name each row by its hash. Equal rows of a file are counted, so that losing one shows."""
    ids = np.array([f"r{number:016x}" for number in hashes.tolist()], object)
    twins = pd.Series(hashes).groupby([files, hashes])
    twin_numbers = twins.cumcount().to_numpy() + 1
    twin_counts = twins.transform("size").to_numpy()
    has_twin = twin_counts > 1
    pairs = zip(twin_numbers[has_twin], twin_counts[has_twin], strict=True)
    ids[has_twin] += [f"-{number}of{count}" for number, count in pairs]
    return ids


def _ids_in_column(table: Table, column: str, sites: Names | None) -> Names:
    """Return the cells of ``data.id``. Each must name one row of its file, and of its site."""
    ids = tidy(table.cells(column))
    is_empty = (ids == "").to_numpy()
    if is_empty.any():
        raise InputError(f"{table.place(int(is_empty.argmax()))}: data.id={column} is empty.")

    keys = pd.DataFrame({"id": ids, "file": table.part_numbers, "site": sites})
    is_repeat = keys.duplicated().to_numpy()
    if is_repeat.any():
        row = int(is_repeat.argmax())
        raise InputError(
            f"{table.place(row)}: data.id={column} repeats {ids[row]!r}. For rows that belong "
            "together, set data.group instead."
        )
    return np.asarray(ids.to_numpy(object))
