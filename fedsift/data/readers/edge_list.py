"""Read the edges between a table's rows."""

import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.core.errors import InputError
from fedsift.core.notes import add_note, discard_notes
from fedsift.data.cells import as_numbers, tidy
from fedsift.data.graph import Adjacency, undirected
from fedsift.data.readers.array_table import read_npy
from fedsift.data.readers.delimited import read_cells
from fedsift.data.readers.parquet_file import is_parquet, read_parquet
from fedsift.data.readers.sheet_layout import without_blank_rows
from fedsift.data.readers.text_file import read_utf8
from fedsift.data.tables import Indices, Table

_NODE_COLUMNS = ("id", "node", "node_id", "nodeid")
_FIRST = ("source", "src", "from", "source_id", "u")
_SECOND = ("target", "dst", "to", "target_id", "v")
_WEIGHT = ("weight", "weights", "w")
_MOST_COLUMNS = 5


def node_column(table: Table, wanted: str | None) -> str | None:
    """Return the column that names the nodes; None if they go by their row numbers."""
    if wanted:
        return table.column(wanted, "data.node")
    return next((name for name in table.columns if name.casefold() in _NODE_COLUMNS), None)


def read_edges(path: Path, table: Table, column: str | None, encoding: str | None) -> Adjacency:
    """Read pairs of nodes, with or without a header and weights."""
    nodes = pd.Index(tidy(table.cells(column) if column else pd.Series(range(len(table)))))
    if nodes.has_duplicates:
        row = int(nodes.duplicated().argmax())
        raise InputError(f"{table.place(row)}: the node {nodes[row]!r} is listed twice.")
    try:
        if path.suffix.lower() == ".npy":
            cells = _unnamed(pd.DataFrame(np.atleast_2d(read_npy(path))), path)
        else:
            cells = read_parquet(path) if is_parquet(path) else _read_text(path, nodes, encoding)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}.") from None
    header = [str(name).strip().casefold() for name in cells.columns]
    first, second, weight = (
        next((header.index(name) for name in known if name in header), None)
        for known in (_FIRST, _SECOND, _WEIGHT)
    )
    if first is None or second is None:  # a column without a name is a saved index
        first, second, *_ = [place for place, name in enumerate(header) if name] + [None] * 2
    if second is None or cells.empty:
        raise InputError(f"{path} has no edges: expected two nodes in each row.")
    ends = [tidy(cells.iloc[:, place]) for place in (first, second)]
    places = [_places(end, nodes) for end in ends]
    for end, found in zip(ends, places, strict=True):
        if (found < 0).any():
            row = int((found < 0).argmax())
            among = f"column {column!r}" if column else "the row numbers, from 0,"
            raise InputError(
                f"{path}, row {row}: the node {end.iloc[row]!r} is not in {among} of "
                f"{table.source}. data.node names the column of nodes."
            )
    weights = np.ones(len(cells)) if weight is None else as_numbers(cells.iloc[:, weight])[0]
    if weight is not None and np.isnan(weights).any():
        row = int(np.isnan(weights).argmax())
        raise InputError(f"{path}, row {row}: the weight {cells.iat[row, weight]!r} is no number.")
    add_note(f"Read {len(cells):,} edges from {path.name}.")
    return undirected(places[0], places[1], weights, len(table), str(path))


def _places(ends: pd.Series, nodes: pd.Index) -> Indices:
    """A number such as 2.231e+03 names a node too, if it has kept all its digits."""
    places = nodes.get_indexer(ends)
    for row in np.flatnonzero(places < 0):
        found = re.fullmatch(r"(\d)(?:\.(\d+))?[eE]\+?(\d\d?)", ends.iloc[row])
        if found and (not found[2] or len(found[2]) >= int(found[3])):
            name = format(Decimal(found[0]).normalize(), "f")
            places[row] = nodes.get_loc(name) if name in nodes else -1
    return np.asarray(places)


def _read_text(path: Path, nodes: pd.Index, encoding: str | None) -> pd.DataFrame:
    with discard_notes():
        text = read_utf8(path, encoding)
    if not nodes.str.startswith(("#", "%")).any():
        text = re.sub(rb"(?:^|(?<=[\r\n]))[#%][^\r\n]*", b"", text)
    if len(lines := text.strip().split(b"\n", 2)) == 2:  # which may be far wider than a table
        rows = [re.split(r"[,;\s]+", line.decode().strip()) for line in lines]
        if len(rows[0]) == len(rows[1]) > 3:
            text = "\n".join(map(",".join, zip(*rows, strict=True))).encode()
    with discard_notes():
        cells = without_blank_rows(read_cells(path, text))
    if cells.empty:
        return cells
    if (_places(tidy(cells.iloc[0, :2]), nodes) < 0).all():  # a header names no nodes
        return cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1)
    return _unnamed(cells, path)


def _unnamed(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Name the columns of edges that have no header. They may stand in two rows."""
    cells = cells.T if len(cells) == 2 and cells.shape[1] > 3 else cells
    if cells.shape[1] < 2 or cells.shape[1] > max(len(cells) - 1, _MOST_COLUMNS):
        raise InputError(f"{path} has the shape {cells.shape}: expected two nodes in each row.")
    weighted = cells.shape[1] == 3 and not np.isnan(as_numbers(cells.iloc[:, 2])[0]).any()
    return cells.iloc[:, : 2 + weighted].set_axis(["u", "v", "w"][: 2 + weighted], axis=1)
