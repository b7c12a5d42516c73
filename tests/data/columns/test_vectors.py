"""Columns whose cells are vectors."""

import numpy as np
import pandas as pd
import pytest

import fedsift
from fedsift import InputError

NAMES = ["cat", "dog", "eel"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv", "npz", "sites.npz", "npy"])
def test_vectors_are_features_however_they_are_stored(audit, blobs, tmp_path, kind):
    table, path, label = blobs(NAMES * 40), tmp_path / f"rows.{kind}", "label"
    matrix, labels = table.iloc[:, :6].to_numpy(), table["label"].to_numpy(str)
    rows = pd.DataFrame({"embedding": matrix.tolist(), "label": labels})
    if kind == "jsonl":
        rows.to_json(path, orient="records", lines=True)
    elif kind in ("parquet", "csv"):
        getattr(rows, f"to_{kind}")(path, index=False)
    elif kind == "npy":
        np.save(path, matrix)
        np.save(label := tmp_path / "labels.npy", labels)
    else:
        np.savez(path, X=matrix, y=labels)
        if kind == "sites.npz":
            np.savez(tmp_path / "more.npz", X=matrix + 0.1, y=labels)
        label = None
    result = audit(tmp_path / "*.npz" if kind == "sites.npz" else path, label=label, rounds=10)
    assert result["accuracy"] > 0.9
    for new in (path, matrix):
        assert (fedsift.load(result["out"]).predict(new)["predicted"] == labels).mean() > 0.9


def test_a_vector_of_another_length_is_refused_with_its_row(audit):
    vectors = [[0.5, n] for n in range(30)] + [[0.5]]
    with pytest.raises(InputError, match="row 30: 'v' has 1 numbers, not 2"):
        audit(pd.DataFrame({"v": vectors, "label": list("ab" * 15 + "a")}), label="label")
