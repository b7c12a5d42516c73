import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedsift

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture
def run(tmp_path_factory):
    """`fedsift.run` into a fresh folder, in this process unless a setting says otherwise."""

    def run(*sources, **settings):
        out = tmp_path_factory.mktemp("run")
        return fedsift.run("engine=local", *sources, out=out, **settings)

    return run


@pytest.fixture
def audits():
    """Read all of a run's audit files as one table of text, with a `site` column."""

    def audits(result):
        paths = {s["name"]: Path(result["out"], s["folder"], "audit.csv") for s in result["sites"]}
        tables = [
            pd.read_csv(path, dtype=str, keep_default_na=False).assign(site=name)
            for name, path in paths.items()
        ]
        return pd.concat(tables).astype({"row": int, "confidence": float, "suspicion": float})

    return audits


@pytest.fixture
def metrics():
    def metrics(result):
        text = Path(result["out"], "metrics.jsonl").read_text()
        return [json.loads(line) for line in text.splitlines()]

    return metrics


@pytest.fixture
def blobs():
    """Make a table of well-separated classes: columns x0 to x5, and `label`."""

    def blobs(labels, seed=0):
        rng = np.random.default_rng(seed)
        numbers = pd.factorize(pd.Series(labels))[0]
        points = 5 * np.eye(6)[numbers] + rng.normal(size=(len(labels), 6))
        return pd.DataFrame(points.round(3), columns=[f"x{n}" for n in range(6)]).assign(
            label=labels
        )

    return blobs


@pytest.fixture
def saved(tmp_path):
    """Save a table as CSV, and return the settings that train on it."""

    def saved(table, name="rows.csv"):
        table.to_csv(tmp_path / name, index=False)
        return {"data.path": tmp_path / name, "data.label": "label"}

    return saved


@pytest.fixture
def png():
    def png(pixels):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "PNG")
        return buffer.getvalue()

    return png


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return SHARED_DATA
