"""An exported model gives the same probabilities in onnxruntime, in a process without fedsift."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from scipy.io import savemat

import fedsift
from fedsift import InputError
from fedsift.data.images.decoding import resized_pixels

pytestmark = pytest.mark.slow

WITHOUT_FEDSIFT = """
import json, sys
sys.modules["fedsift"] = sys.modules["torch"] = None
import numpy, onnxruntime
session, columns = onnxruntime.InferenceSession(sys.argv[1]), json.load(sys.stdin)
kinds = {"tensor(string)": object, "tensor(double)": float}
feed = {i.name: numpy.array(columns[i.name], kinds[i.type]) for i in session.get_inputs()}
print(json.dumps([output.tolist() for output in session.run(None, feed)]))
"""


def exported(result, tmp_path, **inputs):
    fedsift.load(result["out"]).export(tmp_path / "model.onnx")
    return onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["probabilities"], inputs)[0]


def test_a_table_of_every_kind_of_column(audit, blobs, tmp_path):
    rng, table = np.random.default_rng(0), blobs(["a", "b", "c"] * 200)
    days = 19_000 + rng.integers(900, size=600) + rng.integers(24, size=600) / 24
    table = table.assign(
        x0=table["x0"].mask(table.index % 9 == 0),
        income=rng.lognormal(9, 2, 600),
        predicted=rng.choice(["HS-grad", "Große Straße", "a.b (c)", "7", "Łódź"], 600),
        town=rng.choice(["İzmir", "ﬁne", "e\u0301te\u0301", "été", "ＡＢ"], 600),
        smokes=rng.choice(["yes", "no", "1", "0"], 600),
        seen=pd.to_datetime(days, unit="D").round("s").astype(str),
        vector=rng.normal(size=(600, 9)).tolist(),
    )
    run = fedsift.load(audit(table, label="label")["out"])
    notes = run.export(tmp_path / "model.onnx")
    assert any("'seen'" in note and "days since 1970" in note for note in notes)
    assert b"fedsift/models" not in (tmp_path / "model.onnx").read_bytes()

    new = table[:40].drop(columns="label")
    new.loc[:6, "predicted"] = ["hs-GRAD", " große  straße", "aXb (c)", "7.0", "ŁÓDŹ", "", "new"]
    new.loc[:2, "x1"], new.loc[3, "seen"], days[3] = [1e9, np.nan, -np.inf], "", np.nan
    columns = json.dumps(new.assign(seen=days[:40]).to_dict("list"))
    command = [sys.executable, "-c", WITHOUT_FEDSIFT, tmp_path / "model.onnx"]
    done = subprocess.run(command, input=columns, capture_output=True, text=True, check=True)
    probabilities, predicted = json.loads(done.stdout)
    np.testing.assert_allclose(probabilities, run.predict_proba(new), atol=1e-5)
    assert predicted == run.predict(new)["predicted"].tolist()


@pytest.mark.parametrize("strategy", ["fedcova", "fedcova-plus"])
def test_images(audit, stripes, tmp_path, strategy):
    result = audit(stripes, f"strategy.name={strategy}")
    images = np.stack([resized_pixels(path, (3, 20, 20)) for path in sorted(stripes.glob("*/*"))])
    expected = fedsift.load(result["out"]).predict_proba(stripes)
    np.testing.assert_allclose(exported(result, tmp_path, image=images), expected, atol=1e-4)


def test_a_scaled_matrix_and_a_single_row(run, blobs, tmp_path):
    rows = blobs([0, 1, 2] * 40).to_numpy()
    savemat(tmp_path / "a.mat", {"X": (matrix := rows[:, :6] * [1e4, *[1] * 5]), "Y": rows[:, 6]})
    result = run({"data.path": tmp_path / "a.mat"}, "strategy.name=fedavg", rounds=2)
    expected = fedsift.load(result["out"]).predict_proba(matrix[:1])
    np.testing.assert_allclose(exported(result, tmp_path, rows=matrix[:1]), expected, atol=1e-5)
    with pytest.raises(InputError, match=r"is no \.onnx file"):
        fedsift.load(result["out"]).export(tmp_path / "a.mat")


def test_only_an_earlier_export_is_replaced(audit, blobs, tmp_path):
    run, path = fedsift.load(audit(blobs([0, 1] * 30), label="label")["out"]), tmp_path / "a.onnx"
    run.export(path)
    run.export(path)
    theirs = onnx.load(path)
    theirs.producer_name = "pytorch"
    for content in (theirs.SerializeToString(), b"not even a model"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="fedsift did not export it"):
            run.export(path)
        assert path.read_bytes() == content


def test_hashed_words_are_refused_by_name(audit, tmp_path):
    texts = [f"a {name} was seen on day {n % 50}" for n in range(60) for name in ("cat", "dog")]
    result = audit(pd.DataFrame({"story": texts, "label": ["x", "y"] * 60}), label="label")
    with pytest.raises(InputError, match="cannot cover the free text in 'story'"):
        exported(result, tmp_path)
    assert not (tmp_path / "model.onnx").exists()
