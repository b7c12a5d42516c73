"""How a matrix of features is scaled."""

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import fedsift
from tests.simulations import encoded_rows

pytestmark = pytest.mark.slow


def test_a_matrix_is_scaled_as_a_table_is_unless_its_columns_share_a_scale(tmp_path, run):
    rng, labels = np.random.default_rng(0), np.arange(120) % 3
    alike = (rng.normal(size=(120, 4)) + 3 * np.eye(3, 4)[labels]) * [1, 2, 3, 4]
    wide = alike * [1e-3, 1, 1, 1e3]
    for name, matrix in {"alike": alike, "wide": wide}.items():
        savemat(tmp_path / f"{name}.mat", {"X": matrix, "Y": labels})
        np.savez(tmp_path / f"{name}.npz", X=matrix, y=labels)
    pd.DataFrame(wide).assign(y=labels).to_csv(tmp_path / "wide.csv", index=False)
    as_table = encoded_rows(path=tmp_path / "wide.csv", label="y")
    for kind in ("mat", "npz"):
        np.testing.assert_allclose(
            encoded_rows(path=tmp_path / f"wide.{kind}"), as_table, atol=1e-4
        )
        ratios = encoded_rows(path=tmp_path / f"alike.{kind}").std(0) / alike.std(0)
        np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)
    assert encoded_rows(path=tmp_path / "wide.mat", scale="common").std(0)[3] > 1000
    out = run({"data.path": tmp_path / "wide.mat", "strategy.name": "fedavg"}, "sites.count=2")[
        "out"
    ]
    predicted = fedsift.load(out).predict(tmp_path / "wide.mat")["predicted"]
    assert (predicted == labels.astype(str)).mean() > 0.9
