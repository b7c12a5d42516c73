"""What the settings hold as Python objects. Each is kept aside, and a name stands for it."""

import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from fedsift.config import user_code
from fedsift.config.schema import GRAPH_IN_MEMORY, IN_MEMORY
from fedsift.core.errors import InputError, some

Frames = Mapping[str, Any]
"""By the names that stand for them: data frames, a graph's arrays, and partitions."""

_SOURCES = ("data.path", "data.test", "data.edges")
_COLUMNS = {"data.label": "label", "data.site": "site", "data.true-label": "true label"}
_COLUMNS |= {"data.id": "id", "data.group": "group"}


def is_rows(value: Any) -> bool:
    return bool(getattr(value, "shape", ()))


def from_python(frames: Frames | None, key: str, name: str) -> Any:
    if not frames or name not in frames:
        raise InputError(f"{key} came from Python, not from a file. Give it again.")
    return frames[name]


class Inputs:
    def __init__(self) -> None:
        self.frames: dict[str, Any] = {}
        self._code: dict[str, Any] = {}

    def taken_from(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the settings with names in place of tables, and of columns given as values."""
        given, unused = _with_splits(_with_arrays(_imported(self.named(given))))
        if (rows := _labelled(given.get("data.path"))) is not None:
            given = {"data.label": rows[1]} | given | {"data.path": rows[0]}
        if is_rows(given.get("data.edges")):
            given = self._with_graph(given)
        plain, test = dict(given), _labelled(given.get("data.test"))
        for key, stem in (("data.path", "table"), ("data.test", "test")):
            if key in given:
                tables = test[0] if test is not None and key == "data.test" else given[key]
                plain[key] = self.paths_for(tables, stem)
        for key, name in _COLUMNS.items():
            if is_rows(values := given.get(key)) or isinstance(values, list | tuple):
                plain[key] = self._add_column(plain.get("data.path", []), key, name, values)
            elif isinstance(values, Integral) and not isinstance(values, bool):  # NumPy's too
                plain[key] = int(values)
        if "data.label" not in plain and _has_datasets(given.get("data.path")):
            plain["data.label"] = "label"
        self._label_test(plain, test and test[1], _has_datasets(given.get("data.test")))
        if unused:
            from fedsift.data.readers.frames import NOTES

            note = f"These splits were not used: {some(unused)}."
            self.frames[plain["data.path"][0]].attrs[NOTES] = [note]
        return plain

    def named(self, given: dict[str, Any]) -> dict[str, Any]:
        """Do so for classes, functions, partitions and a noise matrix, which a sweep may vary."""
        plain = dict(given)
        for key in given.keys() & set(user_code.CODE_KEYS):
            if key == "sites.trainers" and isinstance(given[key], Mapping):
                plain[key] = {site: self._name(key, own) for site, own in given[key].items()}
            else:
                plain[key] = self._name(key, given[key])
        for key in given.keys() & {"noise.matrix", "noise.rates"}:
            if is_rows(values := given[key]):
                plain[key] = (values.to_numpy() if hasattr(values, "iloc") else values).tolist()
        return plain

    def _name(self, key: str, value: Any) -> Any:
        if hasattr(getattr(value, "func", value), "__qualname__"):
            return user_code.register(value, self._code)
        if isinstance(value, str | os.PathLike | int | float | None):
            return value
        if key != "sites.partition":
            wanted = "a function of (input_shape, outputs)" if key == "model.name" else "a class"
            raise InputError(f"{key}: expected a name or {wanted}, not a {type(value).__name__}.")
        name = plain = IN_MEMORY + (
            type(value).__name__ if hasattr(value, "load_partition") else "rows"
        )
        while self.frames.setdefault(name, value) is not value:
            name = f"{plain}-{len(self.frames) + 1}"
        return name

    def _with_graph(self, given: dict[str, Any]) -> dict[str, Any]:
        """With a matrix of features, the arrays are read as an .npz file's are."""
        edges, rows = _matrix(given["data.edges"]), given.get("data.path")
        arrays = {"edges" if 2 in edges.shape and len(set(edges.shape)) > 1 else "adjacency": edges}
        tabular = given.keys() & {"data.site", "data.id", "data.decisions"} or hasattr(
            rows, "columns"
        )
        if tabular or (rows is not None and not is_rows(rows)):
            self.frames[f"{IN_MEMORY}edges"] = arrays
            return given | {"data.edges": f"{IN_MEMORY}edges"}
        if "data.label" not in given:
            raise InputError("data.label is missing: give each node's label, or -1 for none.")
        names = {"data.path": "features", "data.label": "labels", "data.true-label": "truth"}
        arrays |= {name: _matrix(given[key]) for key, name in names.items() if key in given}
        self.frames[GRAPH_IN_MEMORY] = arrays
        rest = {key: value for key, value in given.items() if key != "data.edges"}
        return rest | {k: names[k] for k in given if k in names} | {"data.path": GRAPH_IN_MEMORY}

    def _label_test(self, plain: dict[str, Any], labels: Any, datasets: bool) -> None:
        """Put the test rows' labels under the name that they are scored by."""
        column = plain.get("data.true-label", plain.get("data.label"))
        if labels is not None:
            self._add_column(plain["data.test"], "data.test", str(column), labels)
        for path in plain["data.test"] if datasets else ():
            if column not in self.frames[path]:
                self.frames[path] = self.frames[path].rename(columns={"label": column})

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
        from fedsift.data.readers.frames import as_frame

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
            values = _matrix(values)
            values = values.toarray() if hasattr(values, "toarray") else values
            marks = (
                key in ("data.label", "data.test")
                and len(values.shape) == 2
                and np.isin(values, (0, 1)).all()
            )
            if values.shape[1:] != (1,) and not marks:
                raise InputError(
                    f"{key}: expected one value for each row, not {values.shape}. A matrix of "
                    "labels must mark classes with 0 and 1, and not hold probabilities or answers."
                )
            values = np.ravel(values) if values.shape[1] == 1 else list(np.asarray(values, int))
        if len(values) != sum(sizes):
            raise InputError(f"{key} has {len(values):,} values, for {sum(sizes):,} rows.")
        while key != "data.test" and any(name in self.frames[path] for path in paths):
            name += "_"
        column = pd.Series(values.tolist() if hasattr(values, "is_sparse") else values).to_numpy()
        for path, part in zip(paths, np.split(column, np.cumsum(sizes)[:-1]), strict=True):
            self.frames[path] = self.frames[path].assign(**{name: part})
        return name


def _imported(given: dict[str, Any]) -> dict[str, Any]:
    """Take the data that is named as ``package.module:name``, unless there is such a file."""
    keys = [key for key in _SOURCES if user_code.is_reference(given.get(key))]
    return given | {k: user_code.value_of(k, given[k]) for k in keys if not Path(given[k]).exists()}


def _labelled(value: Any) -> tuple[Any, Any] | None:
    """Tell a tuple of rows and their labels from one of two tables."""
    if not (isinstance(value, tuple) and len(value) == 2 and is_rows(value[0])):
        return None
    import numpy as np

    rows, labels = value
    shape = labels.shape if is_rows(labels) else np.shape(labels)
    marks = len(shape) == 2 and shape[1:] != rows.shape[1:] and not hasattr(labels, "columns")
    return (rows, labels) if len(shape) == 1 or (marks and shape[0] == rows.shape[0]) else None


def _has_datasets(tables: Any) -> bool:
    if tables is None or isinstance(tables, str | os.PathLike):
        return False
    from fedsift.data.images.items import is_dataset

    several = tables.values() if isinstance(tables, Mapping) else tables
    return any(map(is_dataset, several if isinstance(tables, Mapping | list | tuple) else [tables]))


def _matrix(values: Any) -> Any:
    """Return an array of NumPy's, or a sparse one of SciPy's, also for PyTorch's."""
    import numpy as np
    from scipy import sparse

    if "sparse" in str(getattr(values, "layout", "")):
        found = values.to_sparse_coo().coalesce()
        values = sparse.coo_array((found.values(), tuple(found.indices())), tuple(found.shape))
    if sparse.issparse(values):
        return sparse.csr_array(values)
    array = np.asarray(values)
    return array.astype(str) if array.dtype == object else array


def _with_arrays(given: dict[str, Any]) -> dict[str, Any]:
    """Join an .npy file of rows with its labels, from another such file or from Python."""

    def is_npy(value: Any) -> bool:
        return isinstance(value, str | os.PathLike) and Path(value).suffix.lower() == ".npy"

    label = given.get("data.label")
    if not (is_npy(given.get("data.path")) and (is_npy(label) or is_rows(label))):
        return given
    from fedsift.data.readers.array_table import read_npy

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
