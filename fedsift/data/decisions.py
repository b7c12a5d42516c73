"""Read the decisions that a person wrote into audit files."""

import glob
from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.core.errors import InputError, nearest
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.data.arrays import ArrayData
from fedsift.data.cells import categories, folded, names
from fedsift.data.dataset import TableSource
from fedsift.data.labels import given_names
from fedsift.data.paths import expand
from fedsift.data.reading import read_table
from fedsift.data.tables import Table

_KEY = "data.decisions"
_MEANINGS = {"keep": "given", "accept": "suggested", "relabel": "suggested", "fill": "suggested"}


def read_decisions(source: str, cells: TableSource, file: ArrayData, required: bool) -> Labels:
    """Return the class that was decided for each row of the table, or ``NO_LABEL``."""
    if (folder := Path(source)).is_dir():
        inner = "sites/*/audit.csv" if (folder / "sites").is_dir() else "audit.csv"
        source = f"{glob.escape(source)}/{inner}"
    numbers = {folded(name): number for number, name in enumerate(file.classes)}
    decided, count = np.full(len(cells.table), NO_LABEL), 0
    for path in expand([source], _KEY):
        rows = _decided_rows(path)
        places = _places(rows, path, cells.table, cells.image)
        current = categories(pd.Series(given_names(file.evidence[places], file.classes)))
        for row, place, label in zip(rows.to_dict("records"), places, current, strict=True):
            where, word = f"{path}, for row {row['row']}", folded(row["decision"])
            if word not in numbers and word in _MEANINGS:
                if (word := folded(row[_MEANINGS[word]])) not in numbers:
                    raise InputError(f"{where}: there is no single label to {row['decision']}.")
            elif word not in numbers:
                raise InputError(
                    f"{where}: the decision {row['decision']!r} is no class, nor keep or accept. "
                    + nearest(row["decision"], [*file.classes, "keep", "accept"])
                )
            if folded(row["given"]) not in (label, folded(row["decision"])) and word != label:
                raise InputError(
                    f"{where}: the label was {row['given']!r}, but the data now has {label!r}. "
                    "Decisions need the rows in the order in which they were audited."
                )
            if decided[place] not in (NO_LABEL, numbers[word]):
                raise InputError(f"{where}: another decision on that row differs.")
            decided[place] = numbers[word]
        count += len(rows)
    if required and not count:
        raise InputError(
            f"{_KEY}: {source} holds no decision. Write keep, accept or a class into the "
            "column called decision."
        )
    return decided


def _decided_rows(path: Path) -> pd.DataFrame:
    audit = read_table([str(path)], _KEY, ["decision"], [])
    needed = {name: audit.named(name, _KEY) for name in ("row", "given", "suggested", "decision")}
    audit = audit.take((names(audit.cells(needed["decision"])) != "").to_numpy())
    optional = {name: name for name in ("file", "image") if name in audit.columns}
    return pd.DataFrame({name: names(audit.cells(c)) for name, c in (needed | optional).items()})


def _places(rows: pd.DataFrame, path: Path, table: Table, image: str | None) -> Labels:
    """An image goes by its name, as adding or removing one renumbers a folder's rows."""
    if rows.empty:
        return np.zeros(0, np.int64)
    keys = {"row": table.rows.astype(str)}
    if image and "image" in rows and names(table.cells(image)).is_unique:
        keys = {"image": names(table.cells(image)).to_numpy()}
    if len(table.parts) > 1 or "file" in rows:
        if "file" not in rows:
            raise InputError(f"{path} has no column 'file', but the data has several files.")
        keys["file"] = names(pd.Series(table.files)).to_numpy()
    index = pd.MultiIndex.from_arrays(list(keys.values()))
    places = index.get_indexer(pd.MultiIndex.from_frame(rows[list(keys)]))
    if (places < 0).any():
        lost = ", ".join(f"{key} {rows[key].iloc[places.argmin()]}" for key in keys)
        raise InputError(f"{path}: the data has no {lost}.")
    return np.asarray(places)
