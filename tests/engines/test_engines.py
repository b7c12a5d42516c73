"""Which engine a run takes, and that each gives the same model. test_on_ray.py has Ray."""

import json
import os
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import psutil
import pytest
from torch import nn

import fedsift
from fedsift.engines import choice as engines
from fedsift.engines import spawned
from fedsift.runtime.grid import WorkerGrid
from fedsift.runtime.workers.worker_pool import WorkerPool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

# Partial participation moves sites between workers, and corrections give them state to keep.
SETTINGS = {"rounds": 8, "sites.fraction": 0.7, "strategy.correct-start": 0.25}
SMALL = {"rounds": 2, "sites.count": 2, "data.limit": 200}

THREADED_NETWORK = """
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from sklearn.cluster import KMeans
from torch import nn

POOL = ThreadPoolExecutor(1)  # a forked child would wait for this thread for ever


class Threaded(nn.Linear):
    def forward(self, rows):
        POOL.submit(np.dot, np.eye(200), np.eye(200)).result()
        KMeans(2, n_init=1, random_state=0).fit(np.arange(2000.0).reshape(-1, 2))
        return super().forward(rows.flatten(1))


def network(shape, outputs):
    return Threaded(int(np.prod(shape)), outputs)
"""


def engine_of(out):
    return tomllib.loads(Path(out, "config.toml").read_text())["engine"]


@pytest.fixture
def forking(monkeypatch):
    """Fork this process, as the command would its own."""
    monkeypatch.setattr(engines, "can_fork", lambda config: True)


@pytest.mark.slow
def test_forks_repeat_the_local_run_though_one_dies_and_leave_nothing(
    run, forking, site_files, monkeypatch, caplog
):
    local, before, pulls = run(SETTINGS), psutil.Process().children(), []

    def killing(grid, ids, pull=WorkerGrid.pull_messages):
        pulls.append(ids)
        if len(pulls) == 6:  # the workers have their messages, and sites have labels to lose
            next(p for p in psutil.Process().children() if p not in before).kill()
        return pull(grid, ids)

    monkeypatch.setattr(WorkerGrid, "pull_messages", killing)
    result = run(SETTINGS, engine="auto", workers=3)
    assert engine_of(result["out"]) == "fork"
    assert "A worker died by signal 9" in caplog.text
    for key in ("model_sha256", "bytes", "notes"):
        assert result[key] == local[key]
    assert site_files(result) == site_files(local)
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_every_way_repeats_the_local_run(run, forking, audits, ways, stripes):
    images = {"data.path": stripes, "audit.all-rows": True, "rounds": 2}
    cohorts = {"sites.count": 70, "sites.partition": "iid", "rounds": 3}
    for settings in [*ways.values(), images, cohorts, cohorts | {"strategy.name": "sift"}]:
        result, local = run(settings, engine="fork", workers=2), run(settings)
        assert result["model_sha256"] == local["model_sha256"]
        assert audits(result).equals(audits(local))


@pytest.mark.slow
def test_a_run_from_python_moves_to_workers_once_it_has_lasted(run, site_files, monkeypatch):
    pools, submitted = [], []
    start, submit = WorkerPool.start, WorkerPool.submit
    monkeypatch.setattr(WorkerPool, "start", lambda p, n: pools.append(p) or start(p, n))
    monkeypatch.setattr(WorkerPool, "submit", lambda *a: submitted.append(a) or submit(*a))
    monkeypatch.setattr(engines.joblib, "cpu_count", lambda: 2)
    before = psutil.Process().children()

    monkeypatch.setattr(spawned, "START_SECONDS", 1000)
    short = run(SETTINGS, engine="auto")
    assert not pools

    def wait_for_workers(line):
        while line["round"] == 4 and not pools[0].is_ready():
            pools[0].poll()

    monkeypatch.setattr(spawned, "START_SECONDS", 0)
    long = run(SETTINGS, engine="auto", on_round=wait_for_workers)
    assert submitted
    assert long["model_sha256"] == short["model_sha256"]
    assert site_files(long) == site_files(short)
    assert psutil.Process().children() == before


def test_a_network_that_cannot_be_pickled_trains_in_this_process(run, caplog):
    lock = threading.Lock()

    def network(shape, outputs):
        with lock:
            return nn.Sequential(nn.Flatten(), nn.Linear(64, outputs))

    settings = SMALL | {"model.name": network}
    assert run(settings, engine="auto", workers=2)["model_sha256"] == run(settings)["model_sha256"]
    assert "The sites take turns on one core" in caplog.text


@pytest.mark.slow
def test_python_never_forks_though_the_commands_config_says_so(run, monkeypatch, tmp_path):
    command = [sys.executable, "-m", "fedsift", "run", "workers=2", "--out", tmp_path / "run"]
    words = [f"{key}={value}" for key, value in SMALL.items()]
    hidden_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*command, *words], check=True, capture_output=True, env=hidden_gpus)
    assert engine_of(tmp_path / "run") == "fork"

    monkeypatch.delattr(os, "fork")
    stored, first = tmp_path / "run/config.toml", fedsift.load(tmp_path / "run").result
    again = run(stored, workers=1)
    assert (engine_of(again["out"]), again["model_sha256"]) == ("local", first["model_sha256"])
    assert fedsift.sweep({}, stored, out=tmp_path / "sweep")["accuracy"][0] == first["accuracy"]


@pytest.mark.slow
def test_the_command_does_not_fork_a_users_network(tmp_path):
    (tmp_path / "threaded.py").write_text(THREADED_NETWORK)
    words = [f"{key}={value}" for key, value in SMALL.items()]
    words += ["model.name=threaded:network", "engine=fork", "workers=2", "device=cpu", "--out=run"]
    ended = subprocess.run(
        [sys.executable, "-m", "fedsift", "run", *words],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    assert engine_of(tmp_path / "run") == "spawn"
    assert json.loads((tmp_path / "run/result.json").read_text())["rounds"] == 2
