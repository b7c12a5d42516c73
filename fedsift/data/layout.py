"""Match the columns of several files, or sites, by their names."""

from collections.abc import Collection, Mapping

from pydantic import BaseModel, Field

from fedsift.core.errors import InputError, some
from fedsift.core.notes import add_note
from fedsift.data.cells import folded

UNNAMED = "(unnamed "
REPEATED = " (repeated "  # follows a name that an earlier column has


class Header(BaseModel):
    """Its columns' names. A first row that is taken for a header is sent as one."""

    columns: list[str] = Field(min_length=1)
    named: bool  # if not, the columns only have numbers


def matrix_columns(count: int) -> list[str]:
    return [f"x{number + 1}" for number in range(count)]


def common_layout(headers: Mapping[str, Header], known: Collection[str]) -> list[str]:
    """Return the columns of all. None may lack one of the ``known`` that another has."""
    first = next((name for name, header in headers.items() if header.named), next(iter(headers)))
    model = headers[first].columns
    layout, renamed = list(model), {}
    for name, header in headers.items():
        if not header.named and (count := len(header.columns)) != len(model):
            raise InputError(
                f"{name} has no header and {count} columns, but {first} has {len(model)}."
            )
        renamed[name] = columns = spelled_like(header, layout)
        if 2 * len(set(columns) & set(model)) <= min(len(columns), len(model)):
            different = sorted(set(columns) ^ set(model))
            raise InputError(f"{name} and {first} differ in their columns: {some(different)}.")
        present = set(layout)
        layout += [column for column in columns if column not in present]
    wanted = set(map(folded, known))
    for name, columns in renamed.items():
        present = set(columns)
        lacking = [c for c in layout if c not in present and not c.startswith(UNNAMED)]
        if needed := [column for column in lacking if folded(column) in wanted]:
            raise InputError(f"{name} has no column {needed[0]!r}, which other files have.")
        if lacking:
            add_note(f"{name} lacks these columns, which count as missing: {some(lacking)}.")
    return layout


def spelled_like(header: Header, layout: list[str]) -> list[str]:
    """Return the columns under the names that they have in the layout."""
    if not header.named:
        return layout[: len(header.columns)] + header.columns[len(layout) :]
    own, laid = set(header.columns), set(layout)
    absent = {_loosely(column): column for column in layout if column not in own}
    return [c if c in laid else absent.pop(_loosely(c), c) for c in header.columns]


def _loosely(column: str) -> str:
    return "".join(folded(column).replace("_", " ").split())
