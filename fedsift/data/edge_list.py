"""Read the edges between a table's rows."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.core.errors import InputError
from fedsift.data.cells import numbers, tidy
from fedsift.data.delimited import read_cells
from fedsift.data.graph import Adjacency, undirected
from fedsift.data.parquet_file import is_parquet, read_parquet
from fedsift.data.sheet_layout import without_blank_rows
from fedsift.data.tables import Table
from fedsift.data.text_file import read_utf8

_NODE_COLUMNS = ("id", "node", "node_id", "nodeid")
_FIRST = ("source", "src", "from", "source_id", "u")
_SECOND = ("target", "dst", "to", "target_id", "v")
_WEIGHT = ("weight", "weights", "w")


def node_column(table: Table, wanted: str | None) -> str | None:
    """Return the column that names the nodes; None if they go by their row numbers."""
    if wanted:
        return table.column(wanted, "data.node")
    return next((name for name in table.columns if name.casefold() in _NODE_COLUMNS), None)


def read_edges(path: Path, table: Table, column: str | None) -> Adjacency:
    """Read pairs of nodes, with or without a header and weights."""
    nodes = pd.Index(tidy(table.cells(column) if column else pd.Series(range(len(table)))))
    if nodes.has_duplicates:
        row = int(nodes.duplicated().argmax())
        raise InputError(f"{table.place(row)}: the node {nodes[row]!r} is listed twice.")
    try:
        cells = read_parquet(path) if is_parquet(path) else _read_text(path, nodes)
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
    places = [nodes.get_indexer(end) for end in ends]
    for end, found in zip(ends, places, strict=True):
        if (found < 0).any():
            row = int((found < 0).argmax())
            among = f"column {column!r}" if column else "the row numbers, from 0,"
            raise InputError(
                f"{path}, row {row}: the node {end.iloc[row]!r} is not in {among} of "
                f"{table.source}. data.node names the column of nodes."
            )
    weights = np.ones(len(cells)) if weight is None else numbers(cells.iloc[:, weight])[0]
    if weight is not None and np.isnan(weights).any():
        row = int(np.isnan(weights).argmax())
        raise InputError(f"{path}, row {row}: the weight {cells.iat[row, weight]!r} is no number.")
    return undirected(places[0], places[1], weights, len(table), str(path))


def _read_text(path: Path, nodes: pd.Index) -> pd.DataFrame:
    text = read_utf8(path, [])
    if not nodes.str.startswith(("#", "%")).any():
        text = re.sub(rb"(?:^|(?<=[\r\n]))[#%][^\r\n]*", b"", text)
    cells = without_blank_rows(read_cells(path, text, []))
    if cells.empty:
        return cells
    if (nodes.get_indexer(tidy(cells.iloc[0, :2])) < 0).all():  # a header names no nodes
        return cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1)
    weighted = cells.shape[1] == 3 and not np.isnan(numbers(cells.iloc[:, 2])[0]).any()
    return cells.iloc[:, : 2 + weighted].set_axis(["u", "v", "w"][: 2 + weighted], axis=1)
