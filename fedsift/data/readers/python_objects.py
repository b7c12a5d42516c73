"""Take Python objects out of the settings, and put names in their place.

From Python, a setting such as ``data.path`` may hold a data frame, an array or a class. A
configuration holds only plain values, so `Inputs` keeps each object aside under a name. Start at
`Inputs.taken_from`.

NumPy and pandas are imported only inside functions, so that a run from files starts quickly.
"""

import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from fedsift.config import user_code
from fedsift.config.schema import GRAPH_IN_MEMORY, IN_MEMORY
from fedsift.core.errors import InputError, some

Frames = Mapping[str, Any]
"""The data frames, graph arrays and partitions from Python, by the names that stand for them."""

Settings = dict[str, Any]
"""Settings by their dotted keys."""

_DATA_KEYS = ("data.path", "data.test", "data.edges")
# The settings that may hold a value for each row, and the name of the column that is made of them.
_COLUMN_NAMES = {
    "data.label": "label",
    "data.site": "site",
    "data.true-label": "true label",
    "data.id": "id",
    "data.group": "group",
}
# The settings that may hold a graph's arrays, and the name that each array gets.
_GRAPH_ARRAY_NAMES = {"data.path": "features", "data.label": "labels", "data.true-label": "truth"}
# The settings that take lists, and so may be given an array.
_ARRAY_KEYS = {"noise.matrix", "noise.rates", "noise.range", "noise.open-set"}
# What the settings that take a function expect, for messages.
_WANTED_CODE = {
    "model.name": "a function of (input_shape, outputs)",
    "noise.kind": "a function of (rows, rng)",
    "noise.kinds": "a function of (rows, rng)",
}


class Inputs:
    """The Python objects of one call of fedsift, each under the name that replaces it.

    Attributes:
        frames: The data frames, graph arrays and partitions that have been set aside.
    """

    def __init__(self) -> None:
        self.frames: dict[str, Any] = {}
        self._code: dict[str, Any] = {}  # classes and functions

    def taken_from(self, settings: Settings) -> Settings:
        """Set aside every object in the settings, and return the settings with names instead.

        Tables go into `frames`. Values for each row, such as labels, become a column of theirs.
        """
        # Bring the many ways of giving data to one form.
        settings = self.named(settings)
        settings = _import_references(settings)
        settings = _load_npy_files(settings)
        settings, unused_splits = _unpack_dataset_dict(settings)
        rows, labels = _split_labels(settings.get("data.path"))
        if labels is not None:
            settings = settings | {"data.path": rows}
            if settings.get("data.label") is None:
                settings["data.label"] = labels
        if _is_array(settings.get("data.edges")):
            settings = self._store_graph(settings)

        # Replace the tables, and then the columns, by names.
        result = dict(settings)
        test_rows, test_labels = _split_labels(settings.get("data.test"))
        if "data.path" in settings:
            result["data.path"] = self.paths_for(settings["data.path"], "table")
        if "data.test" in settings:
            result["data.test"] = self.paths_for(test_rows, "test")
        for key, name in _COLUMN_NAMES.items():
            value = settings.get(key)
            if _is_array(value) or isinstance(value, list | tuple):
                result[key] = self._add_column(result.get("data.path", []), key, name, value)
            elif isinstance(value, Integral) and not isinstance(value, bool):  # NumPy's too
                result[key] = int(value)
        if "data.label" not in result and _has_datasets(settings.get("data.path")):
            result["data.label"] = "label"
        self._label_test_rows(result, test_labels, _has_datasets(settings.get("data.test")))

        if unused_splits:
            from fedsift.data.readers.frames import NOTES

            first_table = self.frames[result["data.path"][0]]
            first_table.attrs[NOTES] = [f"These splits were not used: {some(unused_splits)}."]
        return result

    def named(self, settings: Settings) -> Settings:
        """Replace only the objects that a sweep may vary, and leave the data as it is.

        Classes, functions and partitions get names. Arrays of noise rates become lists.
        """
        result = dict(settings)
        for key in settings.keys() & set(user_code.CODE_KEYS):
            value = settings[key]
            if key in ("sites.trainers", "noise.kinds") and isinstance(value, Mapping):
                result[key] = {site: self._name(key, code) for site, code in value.items()}
            elif key == "noise.kinds" and isinstance(value, list | tuple):
                result[key] = [self._name(key, kind) for kind in value]
            else:
                result[key] = self._name(key, value)
        for key in settings.keys() & _ARRAY_KEYS:
            value = settings[key]
            if _is_array(value):
                array = value.to_numpy() if hasattr(value, "iloc") else value
                result[key] = array.tolist()
        return result

    def paths_for(self, tables: Any, stem: str = "table") -> list[str]:
        """Return a path for each table. One in memory is added to `frames` under that path.

        Args:
            tables: A path or a table, a list of either, or a mapping from names to tables.
            stem: What to call tables that have no names. Those of a list are also numbered.
        """
        if isinstance(tables, Mapping):
            by_name = {str(name): table for name, table in tables.items()}
        elif isinstance(tables, list | tuple) and not _is_list_of_rows(tables):
            by_name = {f"{stem}-{number}": table for number, table in enumerate(tables)}
        else:
            by_name = {stem: tables}

        files = [os.fspath(table) for table in by_name.values() if _is_path(table)]
        if len(files) == len(by_name) and not isinstance(tables, Mapping):
            return [os.path.expanduser(file) for file in files]  # noqa: PTH111
        if files or not by_name:
            raise InputError("Give either paths, or data frames and arrays. Only those take names.")

        from fedsift.data.readers.frames import as_frame

        frames = {IN_MEMORY + name: as_frame(table) for name, table in by_name.items()}
        if frames.keys() & self.frames.keys():
            raise InputError("A test table has the same name as a training table.")
        self.frames |= frames
        return list(frames)

    def _name(self, key: str, value: Any) -> Any:
        """Return the name of a class, function or partition. A plain value is returned as it is."""
        code = getattr(value, "func", value)  # looks inside a `functools.partial`
        if hasattr(code, "__qualname__"):
            return user_code.register(value, self._code)
        if isinstance(value, str | os.PathLike | int | float | None):
            return value
        if key == "sites.partition":
            return self._store_partition(value)
        wanted = _WANTED_CODE.get(key, "a class")
        raise InputError(f"{key}: expected a name or {wanted}, not a {type(value).__name__}.")

    def _store_partition(self, partition: Any) -> str:
        """Set aside a Flower partitioner, or an assignment of rows, under a name of its own."""
        kind = type(partition).__name__ if hasattr(partition, "load_partition") else "rows"
        name = IN_MEMORY + kind
        while self.frames.setdefault(name, partition) is not partition:
            name = f"{IN_MEMORY}{kind}-{len(self.frames) + 1}"
        return name

    def _store_graph(self, settings: Settings) -> Settings:
        """Set aside an array of edges, and return the settings that refer to it.

        If the nodes are a table, only the edges are stored. Otherwise the features and labels are
        stored with them, and all are later read as an .npz file's arrays are.
        """
        edges = _as_matrix(settings["data.edges"])
        is_edge_list = 2 in edges.shape and len(set(edges.shape)) > 1
        arrays = {"edges" if is_edge_list else "adjacency": edges}

        nodes = settings.get("data.path")
        needs_table = bool(settings.keys() & {"data.site", "data.id", "data.decisions"})
        is_table = hasattr(nodes, "columns") or (nodes is not None and not _is_array(nodes))
        if needs_table or is_table:
            self.frames[f"{IN_MEMORY}edges"] = arrays
            return settings | {"data.edges": f"{IN_MEMORY}edges"}

        if "data.label" not in settings:
            raise InputError("data.label is missing: give each node's label, or -1 for none.")
        result = dict(settings)
        del result["data.edges"]
        for key, name in _GRAPH_ARRAY_NAMES.items():
            if key in settings:
                arrays[name] = _as_matrix(settings[key])
                result[key] = name
        self.frames[GRAPH_IN_MEMORY] = arrays
        result["data.path"] = GRAPH_IN_MEMORY
        return result

    def _label_test_rows(self, settings: Settings, labels: Any, are_datasets: bool) -> None:
        """Put the test rows' labels in the column that they are scored by.

        Args:
            settings: The settings, with names in place of objects.
            labels: Labels that came beside the test rows, or None.
            are_datasets: Whether the rows came as Datasets, whose labels are in ``label``.
        """
        column = settings.get("data.true-label", settings.get("data.label"))
        if labels is not None:
            self._add_column(settings["data.test"], "data.test", str(column), labels)
        if are_datasets:
            for path in settings["data.test"]:
                if column not in self.frames[path]:
                    self.frames[path] = self.frames[path].rename(columns={"label": column})

    def _add_column(self, paths: list[str], key: str, name: str, values: Any) -> str:
        """Add a column to the tables in memory, and return the name that it got.

        Args:
            paths: The tables.
            key: The setting that gave the values.
            name: The column's name. Underscores are appended while a table has such a column,
                except in test tables, whose labels must have the training labels' name.
            values: One value for each row, or a list with an array for each table.
        """
        import numpy as np
        import pandas as pd

        if not paths or not self.frames.keys() >= set(paths):
            raise InputError(f"{key}: with files, give the name of a column.")
        sizes = [len(self.frames[path]) for path in paths]
        has_array_per_table = (
            len(paths) > 1 and len(values) == len(paths) and all(map(_is_array, values))
        )
        if has_array_per_table:
            values = np.concatenate([np.asarray(part, object) for part in values])
        if _is_array(values) and len(values.shape) > 1:
            values = _cells_of_matrix(values, key)
        if len(values) != sum(sizes):
            raise InputError(f"{key} has {len(values):,} values, for {sum(sizes):,} rows.")

        while key != "data.test" and any(name in self.frames[path] for path in paths):
            name += "_"
        if hasattr(values, "is_sparse"):  # any PyTorch tensor
            values = values.tolist()
        parts = np.split(pd.Series(values).to_numpy(), np.cumsum(sizes)[:-1])
        for path, part in zip(paths, parts, strict=True):
            self.frames[path] = self.frames[path].assign(**{name: part})
        return name


def from_python(frames: Frames | None, key: str, name: str) -> Any:
    """Return the object that ``name`` stands for in the setting ``key``.

    Raises:
        InputError: The object is not at hand, as when the settings come from an earlier run.
    """
    if not frames or name not in frames:
        raise InputError(f"{key} came from Python, not from a file. Give it again.")
    return frames[name]


def _import_references(settings: Settings) -> Settings:
    """Import the data that is named as ``package.module:name``, unless there is such a file."""
    result = dict(settings)
    for key in _DATA_KEYS:
        if user_code.is_reference(settings.get(key)) and not Path(settings[key]).exists():
            result[key] = user_code.value_of(key, settings[key])
    return result


def _load_npy_files(settings: Settings) -> Settings:
    """Load an .npy file of rows whose labels come separately, in another such file or an array."""
    label = settings.get("data.label")
    has_separate_labels = _is_npy(label) or _is_array(label)
    if not (_is_npy(settings.get("data.path")) and has_separate_labels):
        return settings

    from fedsift.data.readers.array_table import read_npy

    keys = [key for key in ("data.path", *_COLUMN_NAMES) if _is_npy(settings.get(key))]
    return settings | {key: read_npy(Path(settings[key]).expanduser()) for key in keys}


def _unpack_dataset_dict(settings: Settings) -> tuple[Settings, list[str]]:
    """Take the training and test rows out of a Hugging Face DatasetDict in ``data.path``.

    Returns:
        The settings, and the names of the splits that are not used.
    """
    splits = settings.get("data.path")
    if not (isinstance(splits, Mapping) and hasattr(splits, "num_rows") and "train" in splits):
        return settings, []

    label = settings.get("data.label")
    test_names = [
        name
        for name in ("test", "validation")
        if name in splits and _has_labels(splits[name], label)
    ]
    used = {"data.path": "train"}
    # Labels that are given as an array cover only the training rows.
    if test_names and "data.test" not in settings and not _is_array(label):
        used["data.test"] = test_names[0]
    unused = [str(name) for name in splits if name not in used.values()]
    return settings | {key: splits[name] for key, name in used.items()}, unused


def _has_labels(split: Any, label: Any) -> bool:
    """Return False if a split's labels are withheld, as a benchmark's test labels may be."""
    if not (isinstance(label, str) and label in split.column_names):
        return True
    return bool(set(split[label][:1000]) - {-1, None})


def _split_labels(value: Any) -> tuple[Any, Any]:
    """Unpack ``(rows, labels)``. Anything else, even two tables, gives ``(value, None)``."""
    if not (isinstance(value, tuple) and len(value) == 2 and _is_array(value[0])):
        return value, None

    import numpy as np

    rows, labels = value
    shape = labels.shape if _is_array(labels) else np.shape(labels)
    is_label_matrix = (
        len(shape) == 2
        and shape[0] == rows.shape[0]
        and shape[1:] != rows.shape[1:]
        and not hasattr(labels, "columns")
    )
    if len(shape) == 1 or is_label_matrix:
        return rows, labels
    return value, None


def _cells_of_matrix(values: Any, key: str) -> Any:
    """Return a cell for each row of one column, or of labels that mark classes with 0 and 1."""
    import numpy as np

    matrix = _as_matrix(values)
    if hasattr(matrix, "toarray"):
        matrix = matrix.toarray()
    if matrix.shape[1:] == (1,):
        return np.ravel(matrix)
    holds_labels = key in ("data.label", "data.test")
    if holds_labels and matrix.ndim == 2 and np.isin(matrix, (0, 1)).all():
        return list(np.asarray(matrix, int))
    raise InputError(
        f"{key}: expected one value for each row, not {matrix.shape}. A matrix of "
        "labels must mark classes with 0 and 1, and not hold probabilities or answers."
    )


def _as_matrix(values: Any) -> Any:
    """Convert to a NumPy array or, for SciPy's and PyTorch's sparse matrices, to a CSR array."""
    import numpy as np
    from scipy import sparse

    is_sparse_tensor = "sparse" in str(getattr(values, "layout", ""))
    if is_sparse_tensor:
        tensor = values.to_sparse_coo().coalesce()
        values = sparse.coo_array((tensor.values(), tuple(tensor.indices())), tuple(tensor.shape))
    if sparse.issparse(values):
        return sparse.csr_array(values)
    array = np.asarray(values)
    return array.astype(str) if array.dtype == object else array


def _has_datasets(tables: Any) -> bool:
    """Say whether a setting holds a Dataset, alone or in a list or mapping."""
    if tables is None or _is_path(tables):
        return False

    from fedsift.data.readers.datasets import is_dataset

    if isinstance(tables, Mapping):
        return any(map(is_dataset, tables.values()))
    if isinstance(tables, list | tuple):
        return any(map(is_dataset, tables))
    return is_dataset(tables)


def _is_array(value: Any) -> bool:
    """Say whether a value has one or more dimensions, as arrays, tensors and data frames do."""
    return bool(getattr(value, "shape", ()))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_npy(value: Any) -> bool:
    return _is_path(value) and Path(value).suffix.lower() == ".npy"


def _is_list_of_rows(items: Any) -> bool:
    """Say whether a list holds the rows of one table, rather than several tables."""
    if not items:
        return False
    return isinstance(items[0], list | tuple) or getattr(items[0], "ndim", 2) == 1
