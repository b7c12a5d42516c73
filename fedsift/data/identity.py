"""What tells a table's rows apart.

Fingerprints stand in audit files that users keep, so how they are made must not change.
"""

import hashlib
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.core.errors import InputError
from fedsift.data.cells import as_names, folded, is_nested, tidy
from fedsift.data.dataset import TableSource
from fedsift.data.tables import Indices, Names, Table

Hashes = NDArray[np.uint64]

_BITS = 40  # of a number, which a spreadsheet keeps
_FINGERPRINT = re.compile(r"(r[0-9a-f]{16})(?:-[0-9]+of[0-9]+)?")


def row_ids(cells: TableSource, sites: Names | None) -> Names:
    """Return each row's ``data.id``, or else a fingerprint of its cells, without its label."""
    table, roles = cells.table, cells.roles
    if column := roles.get("data.id"):
        return _own_ids(table, column, sites if cells.site_in_id else None)
    columns = {*cells.columns, *(roles[key] for key in ("data.site", "data.group") if key in roles)}
    return _fingerprints(row_hashes(table, columns), table.part_numbers)


def is_fingerprint(id: object) -> bool:
    return bool(_FINGERPRINT.fullmatch(str(id)))


def without_twin_number(ids: pd.Series) -> pd.Series:
    """Return the ids without the ending, such as ``-1of2``, that tells equal rows apart."""
    return ids.astype(str).str.replace(f"^{_FINGERPRINT.pattern}$", r"\1", regex=True)


def id_hashes(ids: Names) -> Names:
    """Return a name for each id that no spreadsheet takes for a number or a date."""
    hashes = pd.util.hash_array(ids, categorize=False)
    return np.array([f"h{number:016x}" for number in hashes.tolist()], object)


def row_hashes(table: Table, columns: Iterable[str]) -> Hashes:
    """Hash what the cells say, whatever the kind of file and the order of its columns."""
    hashes = np.zeros(len(table), np.uint64)
    for column in columns:
        if is_nested(table.frame[column]):
            cells = pd.util.hash_array(table.cells(column).map(_digest).to_numpy(object))
        else:
            values, is_text = table.numbers(column)
            fractions, exponents = np.frexp(np.nan_to_num(values, nan=np.pi) + 0.0)
            rounded = np.ldexp((fractions * 2**_BITS).round(), exponents - _BITS)
            cells = pd.util.hash_array(rounded)
            if is_text.any():
                cells[is_text] = pd.util.hash_array(
                    as_names(table.cells(column)[is_text]).to_numpy()
                )
        hashes += pd.util.hash_array(cells ^ pd.util.hash_array(np.array([folded(column)], object)))
    return hashes


def _digest(cell: object) -> str:
    content = cell.tolist() if isinstance(cell, np.ndarray) else cell
    return hashlib.sha256(cell if isinstance(cell, bytes) else repr(content).encode()).hexdigest()


def _fingerprints(hashes: Hashes, files: Indices) -> Names:
    """Name each row by its hash. Equal rows of a file are counted, so that losing one shows."""
    ids = np.array([f"r{number:016x}" for number in hashes.tolist()], object)
    equal = pd.Series(hashes).groupby([files, hashes])
    place, count = equal.cumcount().to_numpy() + 1, equal.transform("size").to_numpy()
    several = count > 1
    ids[several] += [f"-{k}of{n}" for k, n in zip(place[several], count[several], strict=True)]
    return ids


def _own_ids(table: Table, column: str, sites: Names | None) -> Names:
    """Return the cells of ``data.id``. Each must name one row of its file, and of its site."""
    ids = tidy(table.cells(column))
    if (empty := (ids == "").to_numpy()).any():
        raise InputError(f"{table.place(int(empty.argmax()))}: data.id={column} is empty.")
    keys = pd.DataFrame({"id": ids, "file": table.part_numbers, "site": sites})
    if (again := keys.duplicated().to_numpy()).any():
        raise InputError(
            f"{table.place(int(again.argmax()))}: data.id={column} repeats "
            f"{ids[again.argmax()]!r}. For rows that belong together, set data.group instead."
        )
    return np.asarray(ids.to_numpy(object))
