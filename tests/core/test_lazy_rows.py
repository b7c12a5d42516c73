"""Images that are too many to hold are read when they are needed."""

import json

import pytest

import fedsift
from fedsift.core import lazy_rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "settings",
    ["strategy.name=fedcova", "strategy.name=sift audit.all-rows=true noise.kind=instance"],
)
def test_images_that_are_read_when_needed_give_the_same_run(run, stripes, monkeypatch, settings):
    def outcome():
        result = run(f"data.path={stripes}", "rounds=3", *settings.split())
        start = json.loads(open(f"{result['out']}/start.json").read())  # noqa: PTH123, SIM115
        suspicions = fedsift.load(result["out"]).audits()["suspicion"].tolist()
        return result["notes"], (result["model_sha256"], start["digests"], suspicions)

    _, held = outcome()
    monkeypatch.setattr(lazy_rows, "HELD_BYTES", 0)
    notes, lazy = outcome()
    assert any("read when it is needed" in note for note in notes)
    assert lazy == held
