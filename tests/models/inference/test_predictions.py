"""Predicted classes and probabilities, with and without thresholds."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import fedsift
from fedsift import InputError
from fedsift.cli import app
from fedsift.models.inference.predictions import choose_classes


@pytest.mark.slow
@pytest.mark.parametrize("classes", [[3, 26], [0.5, 2.0], [False, True], ["3", "26"]])
def test_predictions_have_the_labels_type_and_on_request_the_index(audit, blobs, classes):
    table = blobs(classes * 50).set_axis(range(500, 400, -1))
    run = fedsift.load(audit(table, label="label", rounds=8)["out"])
    kept, chances = run.predict(table, keep_index=True), run.predict_proba(table)
    assert (kept["predicted"] == table["label"]).mean() > 0.95
    assert chances.idxmax(axis=1).tolist() == kept["predicted"].tolist()
    assert chances.index.equals(table.index)
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    assert run.predict(table).index.tolist() == kept["row"].tolist() == list(range(100))
    assert "keep_index" in run.predict(table).attrs["notes"][0]


def test_a_class_with_a_threshold_wins_from_there_and_not_below():
    chances = np.array([[0.7, 0.1, 0.2], [0.8, 0.1, 0.1], [0.3, 0.6, 0.1], [0, 0.75, 0.25]])
    assert choose_classes(chances, np.array([np.nan, 0.7, 0.2])).tolist() == [2, 0, 0, 2]


@pytest.mark.slow
def test_the_command_adds_probabilities_and_takes_thresholds(audit, blobs, tmp_path):
    blobs(["ill", "well"] * 50).to_csv(path := tmp_path / "rows.csv", index=False)
    words = ["predict", audit(path, label="label")["out"], str(path), "--out", f"{tmp_path}/p.csv"]
    CliRunner().invoke(app, [*words, "--probabilities", "--threshold", "ill=0.9"])
    found = pd.read_csv(tmp_path / "p.csv")
    assert list(found) == ["row", "predicted", "confidence", "p_ill", "p_well"]
    assert (found["predicted"] == "ill").equals(found["p_ill"] >= 0.9)
    for word in ("0.9", "sick=0.9", "ill=9"):
        assert isinstance(
            CliRunner().invoke(app, [*words, "--threshold", word]).exception, InputError
        )
