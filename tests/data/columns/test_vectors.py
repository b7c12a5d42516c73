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


@pytest.mark.slow
def test_a_model_of_vectors_takes_their_numbers_as_columns_without_names(audit, blobs, tmp_path):
    table = blobs(NAMES * 40)
    matrix, labels = table.iloc[:, :6].to_numpy(), table["label"].to_numpy(str)
    np.savez(tmp_path / "rows.npz", X=matrix, y=labels)
    np.savetxt(tmp_path / "new.csv", matrix, delimiter=",", fmt="%.3f")
    run = fedsift.load(audit(tmp_path / "rows.npz")["out"])

    expected = run.predict(tmp_path / "rows.npz")
    for new in (pd.DataFrame(matrix), tmp_path / "new.csv"):
        pd.testing.assert_frame_equal(run.predict(new), expected)

    verdict = ["row", "given", "suggested", "suspicion"]
    expected = run.check(tmp_path / "rows.npz")[verdict]
    pd.testing.assert_frame_equal(run.check(matrix, labels)[verdict], expected)


@pytest.mark.slow
def test_vectors_in_a_file_without_a_header_are_checked(audit, blobs, tmp_path):
    table = blobs(NAMES * 40)
    rows = pd.DataFrame({"v": table.iloc[:, :6].to_numpy().tolist(), "label": table["label"]})
    rows.to_csv(tmp_path / "rows.csv", index=False, header=False)
    run = fedsift.load(audit(rows, label="label")["out"])
    assert set(run.check(tmp_path / "rows.csv")["given"]) == set(NAMES)


def test_a_vector_of_another_length_is_refused_with_its_row(audit):
    vectors = [[0.5, n] for n in range(30)] + [[0.5]]
    with pytest.raises(InputError, match="row 30: 'v' has 1 numbers, not 2"):
        audit(pd.DataFrame({"v": vectors, "label": list("ab" * 15 + "a")}), label="label")
