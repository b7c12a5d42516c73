"""Read a graph from a NumPy archive. Nothing in it is unpickled."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fedsift.config.graph_file import ADJACENCY, EDGES, LABELS
from fedsift.config.schema import DataSettings
from fedsift.core.arrays import MAX_FEATURE_BYTES
from fedsift.core.errors import InputError, some
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, single_labels
from fedsift.core.notes import add_note, discard_notes
from fedsift.data.array_types import Features
from fedsift.data.dataset import LabelledRows
from fedsift.data.graph import FEATURELESS, Adjacency, undirected
from fedsift.data.named_arrays import NamedArrays
from fedsift.data.readers.array_labels import read_array_labels

# The usual names of each array, in the order in which they are tried.
_WEIGHTS = ("edge_weight", "edge_weights")
_FEATURES = ("attr_matrix", "attr", "features", "node_features", "node_feat", "feat", "x")
_CLASS_NAMES = ("class_names",)
_SPLIT_WORDS = (("train", "training"), ("test", "testing"), ("val", "valid", "validation", "dev"))
_SPLIT_FORMS = ("{}_mask", "{}_masks", "idx_{}", "{}_idx", "{}_index", "{}_indices", "mask_{}")

_CSR_PARTS = ("data", "indices", "indptr", "shape")
_DAMAGED = (OSError, EOFError, RuntimeError, TokenError, TypeError, zipfile.BadZipFile, zlib.error)


def read_npz(path: Path, data: DataSettings) -> LabelledRows:
    """Open an archive and read the graph in it, as `read_graph` describes."""
    with open_npz(path) as file:
        return read_graph(file, data)


def read_graph(file: NamedArrays, data: DataSettings) -> LabelledRows:
    """Read a graph's edges and labels, and any features, true labels and splits that it has.

    Arrays are found by their usual names, unless ``data.label`` is set. True labels are read only
    if ``data.true-label`` names them. A note lists the arrays that were not used.
    """
    if data.label:
        labels_name = file.named(data.label, "data.label")
    else:
        labels_name = file.require(LABELS, "labels")
    nodes = max(file.read(labels_name).shape, default=0)
    graph = read_adjacency(file, nodes)
    classes, evidence = _read_labels(file, labels_name, nodes, data)
    truth = _read_truth(file, data, nodes, classes) if data.true_label else None

    features_name = file.find(_FEATURES)
    if features_name:
        features = file.features(features_name, nodes)
    else:  # a constant feature, so that a network can still be built
        features = np.ones((nodes, 1), np.float32)
        add_note(FEATURELESS)

    split_names = [_find_split(file, words) for words in _SPLIT_WORDS]
    splits = file.splits(split_names, nodes, first=0)

    used = [labels_name, features_name]
    used += [file.find(names) for names in (ADJACENCY + EDGES, _WEIGHTS, _CLASS_NAMES)]
    if splits:
        used += split_names
    if data.true_label:
        used.append(file.find([data.true_label]))
    unused = [name for name in file.names if name not in used]
    if unused:
        add_note(f"These arrays of {file.path.name} were not used: {some(unused)}.")
    return LabelledRows(features, classes, evidence, truth, splits, graph)


def read_adjacency(file: NamedArrays, nodes: int) -> Adjacency:
    """Return the symmetric nodes × nodes weights, from an adjacency matrix or a list of edges."""
    name = file.require(ADJACENCY + EDGES, "edges")
    matrix = file.matrix(name)
    if name == file.find(ADJACENCY):
        if matrix.shape != (nodes, nodes):
            raise file.fault(name, f"has shape {matrix.shape}, but {nodes:,} nodes have labels")
        edges = sparse.coo_array(matrix, dtype=np.float32)
        return undirected(edges.row, edges.col, edges.data, nodes, str(file.path))

    # A 2 × 2 list has an edge in each row, except under PyTorch Geometric's name.
    has_edge_per_row = matrix.shape[1] == 2 and (len(matrix) != 2 or name != "edge_index")
    ends = matrix.T if has_edge_per_row else matrix  # 2 × edges
    if sparse.issparse(ends) or len(ends) != 2 or (ends != ends.round()).any():
        raise file.fault(name, "should hold two node numbers for each edge")
    if not 0 <= ends.min() <= ends.max() < nodes:
        raise file.fault(name, f"names nodes outside 0 to {nodes - 1:,}")

    edge_count = ends.shape[1]
    weights_name = file.find(_WEIGHTS)
    if weights_name:
        weights = file.by_row(weights_name, edge_count)[:, 0]
    else:
        weights = np.ones(edge_count, np.float32)
    return undirected(ends[0], ends[1], weights, nodes, str(file.path))


def npz_features(path: Path, width: int) -> Features:
    """Read only the rows × ``width`` features, for a model to predict from."""
    with open_npz(path) as file:
        return file.of_width(file.require(_FEATURES, "features"), width)


@contextmanager
def open_npz(path: Path) -> Iterator[NamedArrays]:
    """Open an archive. Each array is read when it is first asked for, inside the ``with`` block."""
    try:
        with zipfile.ZipFile(path) as zip_file:
            archive = _Archive(path, zip_file)
            yield NamedArrays(path, archive.names(), cache(archive.read))
    except _DAMAGED as error:
        raise InputError(f"{path}: not readable as a NumPy archive ({error}).") from None


class _Archive:
    """The arrays of an open .npz file, with the parts of each sparse matrix under one name.

    The CSR matrix ``adj`` is stored as ``adj_data``, ``adj_indices``, ``adj_indptr`` and
    ``adj_shape``, or likewise with dots.
    """

    def __init__(self, path: Path, zip_file: zipfile.ZipFile) -> None:
        self._path = path
        self._zip_file = zip_file
        self._members = {name.removesuffix(".npy"): name for name in zip_file.namelist()}
        self._sparse_prefixes = {}  # such as "adj_" for "adj"
        for name in self._members:
            if name.endswith((".indptr", "_indptr")):
                prefix = name.removesuffix("indptr")
                self._sparse_prefixes[prefix[:-1]] = prefix

    def names(self) -> list[str]:
        """List the sparse matrices, and then the dense arrays."""
        parts = {prefix + part for prefix in self._sparse_prefixes.values() for part in _CSR_PARTS}
        dense_names = [name for name in self._members if name not in parts]
        return [*self._sparse_prefixes, *dense_names]

    def read(self, name: str) -> Any:
        """Return a dense array or a CSR matrix."""
        if name not in self._sparse_prefixes:
            return self._read_dense(name)
        prefix = self._sparse_prefixes[name]
        values, indices, indptr, shape = (self._read_dense(prefix + part) for part in _CSR_PARTS)
        try:
            matrix = sparse.csr_array((values, indices, indptr), shape=tuple(shape))
            matrix.check_format()
        except ValueError as error:
            raise InputError(
                f"{self._path}: {name!r} is not a sound CSR matrix ({error})."
            ) from None
        return matrix

    def _read_dense(self, name: str) -> Any:
        if name not in self._members:
            raise InputError(f"{self._path} has no {name!r}.")
        member = self._members[name]
        if self._zip_file.getinfo(member).file_size > MAX_FEATURE_BYTES:
            raise InputError(f"{self._path}: {name!r} is over {MAX_FEATURE_BYTES // 2**30} GiB.")
        try:
            with self._zip_file.open(member) as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, MemoryError) as error:
            reason = "it is pickled, and pickles are never run" if "pickle" in str(error) else error
            raise InputError(f"{self._path}: cannot read {name!r}: {reason}.") from None


def _find_split(file: NamedArrays, words: tuple[str, ...]) -> str | None:
    """Return the name of the array that marks one part of the split, such as ``train_mask``."""
    return file.find([form.format(word) for word in words for form in _SPLIT_FORMS])


def _read_labels(
    file: NamedArrays, name: str, nodes: int, data: DataSettings
) -> tuple[list[str], Evidence]:
    """Return the classes and the evidence. Numbered classes take the file's ``class_names``."""
    classes, evidence = read_array_labels(file, name, nodes, data)
    try:
        class_names = _as_strings(file.read(file.require(_CLASS_NAMES, "names of classes")))
    except InputError:  # absent, or pickled
        return classes, evidence
    names_by_number = {str(number): text for number, text in enumerate(class_names)}
    are_usable = len(set(class_names)) == len(class_names) and all(class_names)
    if are_usable and names_by_number.keys() >= set(classes):
        return [names_by_number[number] for number in classes], evidence
    return classes, evidence


def _as_strings(array: Any) -> list[str]:
    strings = []
    for cell in array.ravel().tolist():
        text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
        strings.append(text.strip())
    return strings


def _read_truth(file: NamedArrays, data: DataSettings, nodes: int, classes: list[str]) -> Labels:
    """Number the true labels by their position in ``classes``, and any other class after those."""
    name = file.named(str(data.true_label), "data.true-label")
    with discard_notes():  # they would be taken for notes on the given labels
        true_classes, evidence = _read_labels(file, name, nodes, data)
    all_classes = pd.Index(list(dict.fromkeys(classes + true_classes)))
    positions = all_classes.get_indexer(true_classes)
    positions = np.append(positions, NO_LABEL)  # NO_LABEL is -1, so as an index it maps to itself
    return np.asarray(positions[single_labels(evidence)], np.int64)
