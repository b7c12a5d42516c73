"""The apps as Flower runs them: on several nodes, with every message serialised."""

import json
import re
from pathlib import Path

import pytest

from benchmarks.flower import private_flower
from fedsift import InputError, RunError

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def flwr(tmp_path_factory):
    with private_flower(tmp_path_factory.mktemp("home")) as run:
        yield run


@pytest.mark.slow
def test_flwr_run_fails_on_a_bad_setting(flwr, tmp_path):
    status, log = flwr(f'noise.rate=2 out="{tmp_path}/out"')
    assert (status, "noise.rate" in log) == ("finished:failed", True)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["mixed", "plus", "ridge", "graph"])
def test_flwr_run_completes_and_gives_the_local_result(flwr, run, ways, tmp_path, way):
    settings = ways[way] | {"out": str(tmp_path / "out")}
    status, log = flwr(" ".join(f"{key}={json.dumps(value)}" for key, value in settings.items()))
    assert status == "finished:completed", log
    result, local = json.loads((tmp_path / "out/result.json").read_text()), run(ways[way])
    assert result["accuracy"] == pytest.approx(local["accuracy"], abs=0.01)
    assert result["model_sha256"] == local["model_sha256"]
    assert len(list(tmp_path.glob("out/sites/*/audit.csv"))) == len(local["sites"])


@pytest.mark.slow
def test_flwr_run_takes_a_project_with_a_network_of_its_own(flwr, run, tmp_path, monkeypatch):
    status, log = flwr(f'rounds=2 out="{tmp_path}/out"', EXAMPLES / "project")
    assert status == "finished:completed", log
    monkeypatch.syspath_prepend(EXAMPLES / "project")
    local = run("model.name=networks:two_layers", rounds=2)
    assert json.loads((tmp_path / "out/result.json").read_text())["accuracy"] == local["accuracy"]


@pytest.mark.slow
def test_a_plain_flower_app_runs_fedcova(flwr):
    status, log = flwr("rounds=6", EXAMPLES / "flower-app")
    assert status == "finished:completed", log
    assert float(re.search(r"Test accuracy (\S+)", log)[1]) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("way", ["plus", "ridge", "graph"])
def test_serialised_messages_give_the_local_result_after_a_crash(run, ways, flower_apps, way):
    simulated = flower_apps()

    def crash(call, node):
        simulated.restart_nodes()  # as under Flower, where a node is built anew for each message
        return call.round == 2 and "it crashed"

    simulated.meddle = crash
    with pytest.raises(RunError, match="A node failed: it crashed"):
        simulated.run(ways[way])
    simulated.meddle = lambda call, node: None
    assert simulated.run("resume=true")["model_sha256"] == run(ways[way])["model_sha256"]


def test_a_bad_setting_in_a_config_file_stops_the_server(flower_apps, tmp_path):
    (tmp_path / "bad.toml").write_text("noise.rate = 2")
    with pytest.raises(InputError, match=r"noise\.rate"):
        (simulated := flower_apps()).run({"config": tmp_path / "bad.toml"})
    assert not simulated.out.exists()
