"""A real `flwr run .`, with a SuperLink of its own that is ended afterwards. The tests use it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks.harness import ROOT


@contextlib.contextmanager
def private_flower(home: Path) -> Iterator[Callable[..., tuple[str, str]]]:
    """Yield a function that takes a run config, and returns the run's final status and log.

    Its second argument is the folder of another app.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    app = home / "app"  # in the checkout, every run would spend seconds on listing .venv
    shutil.copytree(ROOT / "fedsift", app / "fedsift")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, app)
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
        "RAY_ADDRESS": "local",  # else it would join the last cluster started on this machine
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }

    def call(*words: str) -> str:
        done = subprocess.run(
            ["flwr", *words], cwd=app, env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run(config: str, folder: Path = app) -> tuple[str, str]:
        log = call("run", str(folder), "--stream", "--run-config", config)
        runs = json.loads(call("ls", "--format", "json"))["runs"]
        return max(runs, key=lambda run: run["pending-at"])["status"], log

    try:
        yield run
    finally:
        # The SuperLink detaches itself. Only processes started here have this FLWR_HOME.
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("FLWR_HOME") == environment["FLWR_HOME"]:
                    process.kill()
