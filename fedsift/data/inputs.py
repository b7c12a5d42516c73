"""Data frames and arrays among the settings. Each is kept aside, and a name stands for it."""

import os
from collections.abc import Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any

from fedsift.config.schema import IN_MEMORY
from fedsift.core.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = {"data.label": "label", "data.site": "site", "data.true-label": "true label"}
_COLUMNS |= {"data.id": "id", "data.group": "group"}


def is_rows(value: Any) -> bool:
    return bool(getattr(value, "shape", ()))


class Inputs:
    def __init__(self) -> None:
        self.frames: dict[str, pd.DataFrame] = {}

    def taken_from(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the settings with names in place of tables, and of columns given as values."""
        plain = dict(given)
        for key, stem in (("data.path", "table"), ("data.test", "test")):
            if key in given:
                plain[key] = self.paths_for(given[key], stem)
        for key, name in _COLUMNS.items():
            if is_rows(values := given.get(key)) or isinstance(values, list | tuple):
                plain[key] = self._add_column(plain.get("data.path", []), key, name, values)
            elif isinstance(values, Integral) and not isinstance(values, bool):  # NumPy's too
                plain[key] = int(values)
        return plain

    def paths_for(self, tables: Any, stem: str = "table") -> list[str]:
        """Return a path for each table, be it a file or in memory."""
        if isinstance(tables, Mapping):
            named = {str(name): table for name, table in tables.items()}
        elif isinstance(tables, list | tuple) and not _is_matrix(tables):
            named = {f"{stem}-{number}": table for number, table in enumerate(tables)}
        else:
            named = {stem: tables}
        files = [os.fspath(t) for t in named.values() if isinstance(t, str | os.PathLike)]
        if len(files) == len(named) and not isinstance(tables, Mapping):
            return [os.path.expanduser(file) for file in files]  # noqa: PTH111
        if files or not named:
            raise InputError("Give either paths, or data frames and arrays. Only those take names.")
        from fedsift.data.frames import as_frame

        frames = {IN_MEMORY + name: as_frame(table) for name, table in named.items()}
        if frames.keys() & self.frames.keys():
            raise InputError("A test table has the same name as a training table.")
        self.frames |= frames
        return list(frames)

    def _add_column(self, paths: list[str], key: str, name: str, values: Any) -> str:
        """Add values to the tables: one for each row, or a list with those of each table."""
        import numpy as np
        import pandas as pd

        if not paths or not self.frames.keys() >= set(paths):
            raise InputError(f"{key}: with files, give the name of a column.")
        sizes = [len(self.frames[path]) for path in paths]
        if len(paths) > 1 and len(values) == len(paths) and all(map(is_rows, values)):
            values = np.concatenate([np.asarray(part, object) for part in values])
        if is_rows(values) and len(values.shape) > 1:
            if values.shape[1:] != (1,):
                raise InputError(f"{key}: expected one value for each row, not {values.shape}.")
            values = np.ravel(values)
        if len(values) != sum(sizes):
            raise InputError(f"{key} has {len(values):,} values, for {sum(sizes):,} rows.")
        while any(name in self.frames[path] for path in paths):
            name += "_"
        column = pd.Series(values).to_numpy()
        for path, part in zip(paths, np.split(column, np.cumsum(sizes)[:-1]), strict=True):
            self.frames[path] = self.frames[path].assign(**{name: part})
        return name


def _is_matrix(items: Any) -> bool:
    """Say whether a list holds rows, rather than tables."""
    return bool(items) and (isinstance(items[0], list | tuple) or getattr(items[0], "ndim", 2) == 1)
