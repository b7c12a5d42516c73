"""A real `flwr run .`, with the SuperLink that Flower starts for it."""

import json

import pytest

from benchmarks.flower import private_flower


@pytest.fixture(scope="module")
def flwr(tmp_path_factory):
    with private_flower(tmp_path_factory.mktemp("home")) as run:
        yield run


def test_flwr_run_completes_and_gives_the_local_result(flwr, run, tmp_path):
    status, log = flwr(f'strategy.name="fedcova" rounds=8 out="{tmp_path}"')

    assert status == "finished:completed", log
    result, local = json.loads((tmp_path / "result.json").read_text()), run(rounds=8)
    assert result["accuracy"] == pytest.approx(local["accuracy"], abs=0.01)
    assert result["model_sha256"] == local["model_sha256"]
    assert len(list(tmp_path.glob("sites/*/audit.csv"))) == 10


def test_flwr_run_fails_on_a_bad_setting_in_a_config_file(flwr, tmp_path):
    (tmp_path / "bad.toml").write_text("noise.rate = 2")
    status, log = flwr(f'config="{tmp_path}/bad.toml" out="{tmp_path}/out"')
    assert status == "finished:failed"
    assert "noise.rate" in log
    assert not (tmp_path / "out").exists()
