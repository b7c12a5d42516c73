"""Match the columns of several files, or sites, by their names.

A layout is the list of columns that they all agree on.
"""

from collections.abc import Collection, Mapping

from pydantic import BaseModel, Field

from fedsift.core.errors import InputError, some
from fedsift.core.notes import add_note
from fedsift.data.cells import folded

UNNAMED = "(unnamed "
"""Starts the name that reading gives to a column whose header cell is empty."""

REPEATED = " (repeated "
"""Follows a name that an earlier column has."""


class Header(BaseModel):
    """Its columns' names. A first row that is taken for a header is sent as one."""

    columns: list[str] = Field(min_length=1)
    named: bool  # if not, the columns only have numbers


def matrix_columns(count: int) -> list[str]:
    """Return the names of a matrix's columns: x1, x2 and so on."""
    return [f"x{number + 1}" for number in range(count)]


def written_name(column: str) -> str:
    """Return a column's name without what reading has added to make it distinct."""
    if column.startswith(UNNAMED):
        return ""
    return column.partition(REPEATED)[0]


def common_layout(headers: Mapping[str, Header], required: Collection[str]) -> list[str]:
    """Return the columns of all headers, in the order and spelling in which they first appear.

    The first header with names is the reference. A note lists the columns that a header lacks.

    Args:
        headers: By the name of their file or site.
        required: The columns that no header may lack if another has them, such as the label's.

    Raises:
        InputError: If a header lacks a required column, or is too unlike the reference.
    """
    with_names = [source for source, header in headers.items() if header.named]
    reference = with_names[0] if with_names else next(iter(headers))
    reference_columns = headers[reference].columns

    layout = list(reference_columns)
    columns_by_source = {}
    for source, header in headers.items():
        if not header.named and len(header.columns) != len(reference_columns):
            raise InputError(
                f"{source} has no header and {len(header.columns)} columns, but {reference} has "
                f"{len(reference_columns)}."
            )
        columns = spelled_like(header, layout)
        if not _mostly_overlap(columns, reference_columns):
            different = sorted(set(columns) ^ set(reference_columns))
            raise InputError(
                f"{source} and {reference} differ in their columns: {some(different)}."
            )
        columns_by_source[source] = columns
        in_layout = set(layout)
        layout += [column for column in columns if column not in in_layout]

    for source, columns in columns_by_source.items():
        _report_lacking(source, columns, layout, required)
    return layout


def spelled_like(header: Header, layout: list[str]) -> list[str]:
    """Return a header's columns under the names that they have in the layout.

    Names match despite case, spaces and underscores. Columns without names match by their order.
    """
    if not header.named:
        return layout[: len(header.columns)] + header.columns[len(layout) :]
    in_header = set(header.columns)
    in_layout = set(layout)
    unmatched = {_loose_key(column): column for column in layout if column not in in_header}
    return [
        column if column in in_layout else unmatched.pop(_loose_key(column), column)
        for column in header.columns
    ]


def _mostly_overlap(first: list[str], second: list[str]) -> bool:
    """Say whether more than half of the shorter list's columns are also in the other."""
    return 2 * len(set(first) & set(second)) > min(len(first), len(second))


def _report_lacking(
    source: str, columns: list[str], layout: list[str], required: Collection[str]
) -> None:
    present = set(columns)
    lacking = [name for name in layout if name not in present and not name.startswith(UNNAMED)]
    required_names = set(map(folded, required))
    for column in lacking:
        if folded(column) in required_names:
            raise InputError(f"{source} has no column {column!r}, which other files have.")
    if lacking:
        add_note(f"{source} lacks these columns, which count as missing: {some(lacking)}.")


def _loose_key(column: str) -> str:
    return "".join(folded(column).replace("_", " ").split())
