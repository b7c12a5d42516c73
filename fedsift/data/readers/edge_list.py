"""Read the edges between a table's rows."""

import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.core.arrays import Indices
from fedsift.core.errors import InputError
from fedsift.core.notes import add_note, discard_notes
from fedsift.data.array_types import Values
from fedsift.data.cells import as_numbers, tidy
from fedsift.data.graph import Adjacency, undirected
from fedsift.data.readers.array_table import read_npy
from fedsift.data.readers.delimited import read_cells
from fedsift.data.readers.parquet_file import is_parquet, read_parquet
from fedsift.data.readers.sheet_layout import without_blank_rows
from fedsift.data.readers.text_file import read_utf8
from fedsift.data.tables import Table

_NODE_COLUMNS = ("id", "node", "node_id", "nodeid")
_SOURCE_COLUMNS = ("source", "src", "from", "source_id", "u")
_TARGET_COLUMNS = ("target", "dst", "to", "target_id", "v")
_WEIGHT_COLUMNS = ("weight", "weights", "w")
_MAX_COLUMNS = 5  # of a list without a header, unless it has more rows than columns
_SCIENTIFIC_NUMBER = re.compile(r"\d(?:\.(?P<decimals>\d+))?[eE]\+?(?P<exponent>\d\d?)")
_COMMENT_LINE = re.compile(rb"(?:^|(?<=[\r\n]))[#%][^\r\n]*")


def read_edges(path: Path, table: Table, column: str | None, encoding: str | None) -> Adjacency:
    """Read a file that lists pairs of nodes, with or without a header and weights.

    Args:
        path: A text, Parquet or .npy file.
        table: The nodes, one to a row.
        column: The table's column of node names. If None, nodes go by their row numbers, from 0.
        encoding: The setting ``data.encoding``.

    Returns:
        The symmetric rows × rows matrix of weights.
    """
    nodes = _node_names(table, column)
    cells = _read_edge_cells(path, nodes, encoding)
    header = [str(name).strip().casefold() for name in cells.columns]
    end_columns = _end_columns(header)
    if len(end_columns) < 2 or cells.empty:
        raise InputError(f"{path} has no edges: expected two nodes in each row.")

    ends = []  # the table's row for each edge's source, and then for its target
    for position in end_columns:
        names = tidy(cells.iloc[:, position])
        node_rows = _node_rows(names, nodes)
        is_unknown = node_rows < 0
        if is_unknown.any():
            row = int(is_unknown.argmax())
            among = f"column {column!r}" if column else "the row numbers, from 0,"
            raise InputError(
                f"{path}, row {row}: the node {names.iloc[row]!r} is not in {among} of "
                f"{table.source}. data.node names the column of nodes."
            )
        ends.append(node_rows)

    weights = _weights(cells, header, path)
    add_note(f"Read {len(cells):,} edges from {path.name}.")
    return undirected(ends[0], ends[1], weights, len(table), str(path))


def node_column(table: Table, wanted: str | None) -> str | None:
    """Return the column that names the nodes, or None if they go by their row numbers.

    ``wanted`` is the setting ``data.node``. Without it, a column with a usual name is taken.
    """
    if wanted:
        return table.column(wanted, "data.node")
    return next((name for name in table.columns if name.casefold() in _NODE_COLUMNS), None)


def _node_names(table: Table, column: str | None) -> pd.Index:
    """Return the name of each row's node. A name that repeats is refused."""
    cells = table.cells(column) if column else pd.Series(range(len(table)))
    nodes = pd.Index(tidy(cells))
    if nodes.has_duplicates:
        row = int(nodes.duplicated().argmax())
        raise InputError(f"{table.place(row)}: the node {nodes[row]!r} is listed twice.")
    return nodes


def _read_edge_cells(path: Path, nodes: pd.Index, encoding: str | None) -> pd.DataFrame:
    """Return a row for each edge, under named columns."""
    try:
        if path.suffix.lower() == ".npy":
            return _with_default_header(pd.DataFrame(np.atleast_2d(read_npy(path))), path)
        if is_parquet(path):
            return read_parquet(path)
        return _read_text(path, nodes, encoding)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}.") from None


def _find_column(header: list[str], usual_names: tuple[str, ...]) -> int | None:
    return next((header.index(name) for name in usual_names if name in header), None)


def _end_columns(header: list[str]) -> list[int]:
    """Return the positions of the source and target columns: by name, or else the first two."""
    source = _find_column(header, _SOURCE_COLUMNS)
    target = _find_column(header, _TARGET_COLUMNS)
    if source is not None and target is not None:
        return [source, target]
    # A column without a name is a saved index.
    return [position for position, name in enumerate(header) if name][:2]


def _weights(cells: pd.DataFrame, header: list[str], path: Path) -> Values:
    """Return each edge's weight, which is 1 if the file has no column of weights."""
    position = _find_column(header, _WEIGHT_COLUMNS)
    if position is None:
        return np.ones(len(cells))
    weights, _ = as_numbers(cells.iloc[:, position])
    if np.isnan(weights).any():
        row = int(np.isnan(weights).argmax())
        raise InputError(
            f"{path}, row {row}: the weight {cells.iat[row, position]!r} is no number."
        )
    return weights


def _node_rows(names: pd.Series, nodes: pd.Index) -> Indices:
    """Return the position of each name among the nodes, or -1.

    A number such as 2.231e+03 names a node too, if it has kept all its digits.
    """
    positions = nodes.get_indexer(names)
    for row in np.flatnonzero(positions < 0):
        match = _SCIENTIFIC_NUMBER.fullmatch(names.iloc[row])
        if not match:
            continue
        decimals = match["decimals"]
        if not decimals or len(decimals) >= int(match["exponent"]):
            name = format(Decimal(match[0]).normalize(), "f")
            positions[row] = nodes.get_loc(name) if name in nodes else -1
    return np.asarray(positions)


def _read_text(path: Path, nodes: pd.Index, encoding: str | None) -> pd.DataFrame:
    """Read edges from text. A line that starts with # or % is a comment, unless a node does too."""
    with discard_notes():
        text = read_utf8(path, encoding)
    if not nodes.str.startswith(("#", "%")).any():
        text = _COMMENT_LINE.sub(b"", text)
    text = _transpose_two_lines(text)
    with discard_notes():
        cells = without_blank_rows(read_cells(path, text))
    if cells.empty:
        return cells
    first_pair = tidy(cells.iloc[0, :2])
    has_header = (_node_rows(first_pair, nodes) < 0).all()  # a header names no nodes
    if has_header:
        return cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1)
    return _with_default_header(cells, path)


def _transpose_two_lines(text: bytes) -> bytes:
    """Rewrite a line of sources and a line of targets as one line for each edge.

    This comes before parsing, as such lines may be far wider than a table is allowed to be. Any
    other text is returned as it is.
    """
    lines = text.strip().split(b"\n", 2)
    if len(lines) != 2:
        return text
    sources, targets = (re.split(r"[,;\s]+", line.decode().strip()) for line in lines)
    if len(sources) != len(targets) or len(sources) <= 3:
        return text
    return "\n".join(map(",".join, zip(sources, targets, strict=True))).encode()


def _with_default_header(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Name the columns of edges that have no header. The edges may also stand in two rows."""
    if len(cells) == 2 and cells.shape[1] > 3:
        cells = cells.T
    width = cells.shape[1]
    if width < 2 or width > max(len(cells) - 1, _MAX_COLUMNS):
        raise InputError(f"{path} has the shape {cells.shape}: expected two nodes in each row.")
    header = ["source", "target"]
    if width == 3:
        weights, _ = as_numbers(cells.iloc[:, 2])
        if not np.isnan(weights).any():
            header.append("weight")
    return cells.iloc[:, : len(header)].set_axis(header, axis=1)
