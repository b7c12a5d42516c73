"""Data frames and arrays among the settings. Each is kept aside, and a name stands for it."""

import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsift.config.schema import IN_MEMORY
from fedsift.core.errors import InputError, some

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
        given, unused = _with_splits(_with_arrays(given))
        plain = dict(given)
        for key, stem in (("data.path", "table"), ("data.test", "test")):
            if key in given:
                plain[key] = self.paths_for(given[key], stem)
        for key, name in _COLUMNS.items():
            if is_rows(values := given.get(key)) or isinstance(values, list | tuple):
                plain[key] = self._add_column(plain.get("data.path", []), key, name, values)
            elif isinstance(values, Integral) and not isinstance(values, bool):  # NumPy's too
                plain[key] = int(values)
        if unused:
            from fedsift.data.frames import NOTES

            note = f"These splits were not used: {some(unused)}."
            self.frames[plain["data.path"][0]].attrs[NOTES] = [note]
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
            marks = key == "data.label" and len(values.shape) == 2 and np.isin(values, (0, 1)).all()
            if values.shape[1:] != (1,) and not marks:
                raise InputError(f"{key}: expected one value for each row, not {values.shape}.")
            values = np.ravel(values) if values.shape[1] == 1 else list(np.asarray(values, int))
        if len(values) != sum(sizes):
            raise InputError(f"{key} has {len(values):,} values, for {sum(sizes):,} rows.")
        while any(name in self.frames[path] for path in paths):
            name += "_"
        column = pd.Series(values).to_numpy()
        for path, part in zip(paths, np.split(column, np.cumsum(sizes)[:-1]), strict=True):
            self.frames[path] = self.frames[path].assign(**{name: part})
        return name


def _with_arrays(given: dict[str, Any]) -> dict[str, Any]:
    """Join an .npy file of rows with its labels, from another such file or from Python."""

    def is_npy(value: Any) -> bool:
        return isinstance(value, str | os.PathLike) and Path(value).suffix.lower() == ".npy"

    label = given.get("data.label")
    if not (is_npy(given.get("data.path")) and (is_npy(label) or is_rows(label))):
        return given
    from fedsift.data.array_table import read_npy

    files = [key for key in ("data.path", *_COLUMNS) if is_npy(given.get(key))]
    return given | {key: read_npy(Path(given[key]).expanduser()) for key in files}


def _with_splits(given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Take a Hugging Face DatasetDict's training and test rows. Also return its other splits."""
    splits = given.get("data.path")
    if not (isinstance(splits, Mapping) and hasattr(splits, "num_rows") and "train" in splits):
        return given, []

    def has_labels(name: str) -> bool:  # a benchmark may withhold them
        label = given.get("data.label")
        named = isinstance(label, str) and label in splits[name].column_names
        return not named or bool(set(splits[name][label][:1000]) - {-1, None})

    tests = [name for name in ("test", "validation") if name in splits and has_labels(name)]
    used = {"data.path": "train"} | ({"data.test": tests[0]} if tests else {})
    if "data.test" in given or is_rows(given.get("data.label")):
        used.pop("data.test", None)
    unused = [str(name) for name in splits if name not in used.values()]
    return given | {key: splits[name] for key, name in used.items()}, unused


def _is_matrix(items: Any) -> bool:
    """Say whether a list holds rows, rather than tables."""
    return bool(items) and (isinstance(items[0], list | tuple) or getattr(items[0], "ndim", 2) == 1)
