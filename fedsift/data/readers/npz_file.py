"""Read a graph from a NumPy archive. Nothing in it is unpickled."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fedsift.config.graph_file import ADJACENCY, EDGES, LABELS
from fedsift.config.schema import DataSettings
from fedsift.core.errors import InputError, some
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, single_labels
from fedsift.core.lazy_rows import MAX_FEATURE_BYTES
from fedsift.core.notes import add_note, discard_notes
from fedsift.data.arrays import FEATURELESS, Arrays
from fedsift.data.dataset import LabelledRows
from fedsift.data.graph import Adjacency, undirected
from fedsift.data.readers.array_labels import array_labels
from fedsift.data.site_data import Features

_WEIGHTS = ("edge_weight", "edge_weights")
_FEATURES = ("attr_matrix", "attr", "features", "node_features", "node_feat", "feat", "x")
_PARTS = (("train", "training"), ("test", "testing"), ("val", "valid", "validation", "dev"))
_SPLIT_FORMS = (
    *("{}_mask", "{}_masks", "idx_{}", "{}_idx", "{}_index"),
    *("{}_indices", "mask_{}"),
)
_SPLITS = [[form.format(word) for word in words for form in _SPLIT_FORMS] for words in _PARTS]
_CSR_PARTS = ("data", "indices", "indptr", "shape")
_DAMAGED = (OSError, EOFError, RuntimeError, TokenError, TypeError, zipfile.BadZipFile, zlib.error)


def read_npz(path: Path, data: DataSettings) -> LabelledRows:
    with open_npz(path) as file:
        return read_graph(file, data)


def read_graph(file: Arrays, data: DataSettings) -> LabelledRows:
    """``data.label`` and ``data.true-label`` name arrays, where the usual names will not do."""
    label = data.label
    given = file.named(label, "data.label") if label else file.require(LABELS, "labels")
    nodes = max(file.read(given).shape, default=0)
    graph = edges_in(file, nodes)
    classes, evidence = _labels(file, given, nodes, data)
    truth = _truth(file, data, nodes, classes) if data.true_label else None
    if described := file.find(_FEATURES):
        features = file.features(described, nodes)
    else:  # a constant feature, so that a network can still be built
        features = np.ones((nodes, 1), np.float32)
        add_note(FEATURELESS)
    split_names = list(map(file.find, _SPLITS))
    splits = file.splits(split_names, nodes, first=0)
    used = [given, described, *map(file.find, (ADJACENCY + EDGES, _WEIGHTS, ["class_names"]))]
    used += split_names if splits else []
    used += [file.find([data.true_label])] if data.true_label else []
    if unused := [name for name in file.names if name not in used]:
        add_note(f"These arrays of {file.path.name} were not used: {some(unused)}.")
    return LabelledRows(features, classes, evidence, truth, splits, graph)


def npz_features(path: Path, width: int) -> Features:
    with open_npz(path) as file:
        return file.of_width(file.require(_FEATURES, "features"), width)


@contextmanager
def open_npz(path: Path) -> Iterator[Arrays]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield _arrays(path, archive)
    except _DAMAGED as error:
        raise InputError(f"{path}: not readable as a NumPy archive ({error}).") from None


def _arrays(path: Path, archive: zipfile.ZipFile) -> Arrays:
    """List the arrays, with the parts of each sparse matrix under one name."""
    stored = {name.removesuffix(".npy"): name for name in archive.namelist()}
    stems = {name[:-7]: name[:-6] for name in stored if name.endswith((".indptr", "_indptr"))}
    parts = {stem + part for stem in stems.values() for part in _CSR_PARTS}

    def plain(name: str) -> Any:
        if name not in stored:
            raise InputError(f"{path} has no {name!r}.")
        if archive.getinfo(stored[name]).file_size > MAX_FEATURE_BYTES:
            raise InputError(f"{path}: {name!r} is over {MAX_FEATURE_BYTES // 2**30} GiB.")
        try:
            with archive.open(stored[name]) as member:
                return np.lib.format.read_array(member, allow_pickle=False)
        except (ValueError, MemoryError) as error:
            reason = "it is pickled, and pickles are never run" if "pickle" in str(error) else error
            raise InputError(f"{path}: cannot read {name!r}: {reason}.") from None

    def read(name: str) -> Any:
        if name not in stems:
            return plain(name)
        *content, shape = (plain(stems[name] + part) for part in _CSR_PARTS)
        try:
            matrix = sparse.csr_array(tuple(content), shape=tuple(shape))
            matrix.check_format()
        except ValueError as error:
            raise InputError(f"{path}: {name!r} is not a sound CSR matrix ({error}).") from None
        return matrix

    return Arrays(path, [*stems, *(name for name in stored if name not in parts)], cache(read))


def edges_in(file: Arrays, nodes: int) -> Adjacency:
    name = file.require(ADJACENCY + EDGES, "edges")
    join = partial(undirected, nodes=nodes, source=str(file.path))
    matrix = file.matrix(name)
    if name == file.find(ADJACENCY):
        if matrix.shape != (nodes, nodes):
            raise file.fault(name, f"has shape {matrix.shape}, but {nodes:,} nodes have labels")
        edges = sparse.coo_array(matrix, dtype=np.float32)
        return join(edges.row, edges.col, edges.data)
    transposed = matrix.shape[1] == 2 and (len(matrix) != 2 or name != "edge_index")
    ends = matrix.T if transposed else matrix
    if sparse.issparse(ends) or len(ends) != 2 or (ends != ends.round()).any():
        raise file.fault(name, "should hold two node numbers for each edge")
    if not 0 <= ends.min() <= ends.max() < nodes:
        raise file.fault(name, f"names nodes outside 0 to {nodes - 1:,}")
    weighted, count = file.find(_WEIGHTS), ends.shape[1]
    weights = file.by_row(weighted, count)[:, 0] if weighted else np.ones(count, np.float32)
    return join(ends[0], ends[1], weights)


def _labels(file: Arrays, name: str, nodes: int, data: DataSettings) -> tuple[list[str], Evidence]:
    """Return the classes and the evidence. Numbered classes take the file's ``class_names``."""
    classes, evidence = array_labels(file, name, nodes, data)
    try:
        titles = _text(file.read(file.require(["class_names"], "names of classes")))
    except InputError:  # absent, or pickled
        return classes, evidence
    by_number = {str(number): title for number, title in enumerate(titles)}
    is_sound = len(set(titles)) == len(titles) and all(titles)
    if is_sound and by_number.keys() >= set(classes):
        return [by_number[number] for number in classes], evidence
    return classes, evidence


def _text(stored: Any) -> list[str]:
    cells = stored.ravel().tolist()
    return [(c.decode(errors="replace") if isinstance(c, bytes) else str(c)).strip() for c in cells]


def _truth(file: Arrays, data: DataSettings, nodes: int, classes: list[str]) -> Labels:
    """Number the true labels by their place in ``classes``, and any other name after them."""
    name = file.named(str(data.true_label), "data.true-label")
    with discard_notes():  # which would be taken for notes on the given labels
        named, evidence = _labels(file, name, nodes, data)
    places = pd.Index(list(dict.fromkeys(classes + named))).get_indexer(named)
    return np.asarray(np.append(places, NO_LABEL)[single_labels(evidence)], np.int64)
