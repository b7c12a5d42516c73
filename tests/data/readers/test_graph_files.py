"""Graphs in .npz archives, and lists of edges beside a table."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from fedsift import InputError
from fedsift.config.schema import DataSettings
from fedsift.core.notes import collect_notes
from fedsift.data.readers.any_table import read_table
from fedsift.data.readers.edge_list import node_column, read_edges
from fedsift.data.readers.npz_file import read_npz
from tests.simulations import simulated

EDGES = np.array([[0, 1], [1, 0], [1, 2], [3, 3], [3, 1]])
DIRECTED = sparse.csr_array((np.ones(5), EDGES.T), shape=(5, 5))
UNDIRECTED = np.zeros((5, 5))
UNDIRECTED[1, [0, 2, 3]] = UNDIRECTED[[0, 2, 3], 1] = 1
FEATURES = np.arange(10.0).reshape(5, 2)
LABELS = np.array([0, 1, 1, 0, 2])
PLAIN = {"edges": EDGES, "x": FEATURES, "y": LABELS}


class Trap:
    """Fails the test if it is ever unpickled."""

    def __reduce__(self):
        return pytest.fail, ("a pickle was run",)


def csr_arrays(stem, matrix):
    matrix = sparse.csr_array(matrix)
    return {stem + part: getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}


@pytest.fixture
def read(tmp_path):
    def read(arrays):
        np.savez(tmp_path / "g.npz", **arrays)
        return read_npz(tmp_path / "g.npz", DataSettings())

    return read


@pytest.mark.parametrize(
    "arrays",
    [
        PLAIN,
        csr_arrays("adj_matrix.", DIRECTED)
        | csr_arrays("attr_matrix.", FEATURES)
        | {"labels": LABELS},
        csr_arrays("adj_", DIRECTED)
        | csr_arrays("attr_", FEATURES)
        | csr_arrays("labels_", np.eye(3)[LABELS]),
        {"edge_index": EDGES.T, "node_features": FEATURES, "node_labels": LABELS[:, None]},
        {"adj": DIRECTED.toarray(), "features": FEATURES, "labels": LABELS.astype("S")},
        PLAIN | {"class_names": np.array([Trap()]), "metadata": np.array([Trap()])},
    ],
)
def test_every_spelling_reads_alike(read, arrays):
    file = read(arrays)
    np.testing.assert_array_equal(file.graph.toarray(), UNDIRECTED)
    np.testing.assert_array_equal(file.features, FEATURES)
    np.testing.assert_array_equal(file.evidence, np.eye(3)[LABELS])
    assert file.classes == ["0", "1", "2"]


def test_names_missing_labels_and_splits_are_read(read):
    masks = {"train_mask": LABELS == 1, "idx_val": [3], "test_mask": LABELS == 2}
    file = read(PLAIN | masks | {"y": [-1, 0, 0, 2, 2], "class_names": ["a\n", "b", "c"]})
    (split,) = file.splits
    assert file.classes == ["a", "c"]
    assert file.evidence[0].all()
    assert [rows.tolist() for rows in vars(split).values()] == [[1, 2], [4], [3]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (PLAIN | {"y": np.array([Trap()])}, "'y': it is pickled"),
        ({"x": FEATURES, "y": LABELS}, "has no edges"),
        (PLAIN | {"edges": EDGES + 2}, "nodes outside 0 to 4"),
        (PLAIN | {"edge_weight": -np.ones(5)}, "edge 0 has weight -1"),
        (PLAIN | {"x": FEATURES[:4]}, "'x' has shape"),
        (PLAIN | {"y": LABELS / 2}, "whole number"),
        (PLAIN | csr_arrays("adj_", DIRECTED) | {"adj_indices": np.full(5, 9)}, "not a sound CSR"),
    ],
)
def test_a_bad_archive_is_refused(read, arrays, message):
    with pytest.raises(InputError, match=message):
        read(arrays)


@pytest.fixture
def edges(tmp_path):
    def edges(content, nodes="abcde"):
        table = pd.DataFrame({"x": range(5), "y": 1})
        if nodes:
            table["ID"] = list(nodes)
        table.to_csv(tmp_path / "nodes.csv", index=False)
        if isinstance(content, str):
            (tmp_path / "edges").write_text(content)
        else:
            content.to_parquet(tmp_path / "edges")
        table = read_table([str(tmp_path / "nodes.csv")], "data.path", ["y"])
        return read_edges(tmp_path / "edges", table, node_column(table, None), None).toarray()

    return edges


@pytest.mark.parametrize(
    ("content", "nodes"),
    [
        ("citing,cited\na,b\nb,a\nb,c\nd,d\nd,b\n", "abcde"),
        ("a;b\r\n b ;c\r\n\r\nd;b", "abcde"),
        (",year,source,target\n0,1999,a,b\n1,1999,b,c\n2,2001,d,b\n", "abcde"),
        (",p,q\n0,0,1\n1,1,2\n2,3,1\n", ""),
        ("# Nodes: 5, edges: 3\n0 1\n1  2 \n3 1\n", ""),
        ("a,b\u00a0b\nb  b,c\nd,b b\n", ["a", "b b", *"cde"]),
        ("0,1,3,1\n1,2,1,0\n", ""),
        ("1.0e+01 2.000e+01\n2e+01 3.0e+01\n4.0e+01 2.0e+01\n", [10, 20, 30, 40, 50]),
        ("5.0\t6\n6\t7\n8\t6\n", "56789"),
        (pd.DataFrame(EDGES, columns=["p", "q"]), ""),
    ],
)
def test_every_edge_list_reads_alike(edges, content, nodes):
    np.testing.assert_array_equal(edges(content, nodes), UNDIRECTED)


@pytest.mark.parametrize("header", ["", "from;to;Weight\n"])
def test_edges_may_have_weights(edges, header):
    assert edges(f"{header}a;b;0,5\nb;a;2\nb;c;1,5\n")[1].tolist() == [2, 0, 1.5, 0, 0]


@pytest.mark.parametrize(
    ("content", "nodes", "message"),
    [
        ("a,b\nb,z\n", "abcde", "row 1: the node 'z' is not in column 'ID'"),
        ("a,z\nb,a\n", "abcde", "row 0: the node 'z'"),
        ("u,v,weight\na,b,1\nb,c,NA\n", "abcde", "row 1: the weight 'NA'"),
        ("1,2\n2,1.2e+02\n", [1, 2, 3, 4, 120], "the node '1.2e"),
        ("1,5\n", "", "not in the row numbers"),
        ("a,b\n", "abcda", "row 4: the node 'a' is listed twice"),
        ("source,target\n", "abcde", "has no edges"),
    ],
)
def test_a_bad_edge_list_is_refused(edges, content, nodes, message):
    with pytest.raises(InputError, match=message):
        edges(content, nodes)


@pytest.mark.parametrize("name", ["valid_idx", "validation_index", "dev_indices", "idx_valid"])
def test_other_names_for_the_validation_split_are_honoured(read, name):
    (split,) = read(PLAIN | {"train_idx": [0, 1], name: [2], "test_idx": [3, 4]}).splits
    assert split.stopping.tolist() == [2]


@pytest.mark.parametrize(
    ("arrays", "unused"),
    [
        ({"train_idx": [0, 1], "holdout": [2], "edge_attr": np.ones(5)}, "holdout, edge_attr"),
        ({"val_idx": [2]}, "val_idx"),  # which is no split by itself
    ],
)
def test_arrays_that_are_not_used_are_named(tmp_path, arrays, unused):
    np.savez(tmp_path / "g.npz", **PLAIN, **arrays)
    with collect_notes() as notes:
        read_npz(tmp_path / "g.npz", DataSettings())
    assert notes == [f"These arrays of g.npz were not used: {unused}."]


def test_a_graph_of_loops_is_noted(tmp_path):
    labels = np.arange(60) % 2
    np.savez(tmp_path / "g.npz", adj=np.eye(60), x=np.eye(2)[labels], y=labels)
    settings = {"data.path": str(tmp_path / "g.npz"), "data.test-fraction": 0.2, "sites.count": 1}
    notes = simulated(settings | {"trainer.name": "pta"}).notes
    assert any("no edge joins two nodes" in note for note in notes)


def test_test_nodes_are_not_said_to_lack_a_label(tmp_path):
    labels = np.arange(60) % 2
    ring = np.roll(np.eye(60), 2, axis=1)
    np.savez(tmp_path / "g.npz", adj=ring, x=np.eye(2)[labels], y=[-1] * 4 + [*labels[4:]])
    settings = {"data.path": str(tmp_path / "g.npz"), "data.test-fraction": 0.2, "sites.count": 1}
    notes = simulated(settings | {"trainer.name": "pta"}).notes
    assert any(note.startswith("4 training rows have no label") for note in notes)
