"""A real `flwr run .`, with the SuperLink that Flower starts for it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def flwr(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": str(home / "flwr"),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(port),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_TELEMETRY_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }

    def call(*words):
        done = subprocess.run(
            ["flwr", *words], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run(config):
        log = call("run", ".", "--stream", "--run-config", config)
        runs = json.loads(call("ls", "--format", "json"))["runs"]
        return max(runs, key=lambda run: run["pending-at"])["status"], log

    yield run
    # The SuperLink detaches itself. Only processes started here have this FLWR_HOME.
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("FLWR_HOME") == environment["FLWR_HOME"]:
                process.kill()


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
