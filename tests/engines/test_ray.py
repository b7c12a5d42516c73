"""Real Ray, started and stopped by fedsift."""

import os
import tempfile
import threading
import tomllib
from pathlib import Path

import psutil
import pytest

import fedsift
from fedsift.engines.grid import WorkerGrid
from fedsift.engines.quiet_ray import quiet_ray
from fedsift.server.job import Watcher

# Partial participation moves sites between workers, and corrections give them state to keep.
SETTINGS = {"rounds": 8, "sites.fraction": 0.7, "strategy.correct-start": 0.25}


def descendants():
    found = psutil.Process().children(recursive=True)
    return [process for process in found if process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def during_round(monkeypatch):
    """Call a function at the end of one round of the next runs."""

    def during_round(round, action):
        monkeypatch.setattr(Watcher, "round_ended", lambda _, m: m["round"] == round and action())

    return during_round


def test_ray_repeats_the_local_run_and_leaves_nothing_behind(run, audits, during_round):
    local = run(SETTINGS)
    assert run(SETTINGS, "strategy.corrector=false")["model_sha256"] != local["model_sha256"]
    started, environment = [], dict(os.environ)
    folders = set(Path(tempfile.gettempdir()).glob("fedsift-*"))
    during_round(1, lambda: started.extend(descendants()))

    usage = []
    for workers in (1, 2):
        result = run(SETTINGS, engine="ray", workers=workers)
        assert result["model_sha256"] == local["model_sha256"]
        assert result["bytes"] == local["bytes"]
        assert audits(result).equals(audits(local))
        usage.append((threading.active_count(), psutil.Process().memory_info().rss))

    assert len(started) > 6
    _, alive = psutil.wait_procs(started, timeout=5)
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []
    assert usage[-1][0] <= usage[0][0]
    assert usage[-1][1] < usage[0][1] + 150e6
    assert set(Path(tempfile.gettempdir()).glob("fedsift-*")) == folders
    assert {key: os.environ.get(key) for key in environment} == environment


def test_graphs_tables_and_images_repeat_the_local_run_in_a_callers_ray(run, audits, ways, stripes):
    images = {"data.path": stripes, "audit.all-rows": True, "rounds": 2}
    images["strategy.name"] = "fedcorr"  # whose sites keep losses and labels between workers
    with quiet_ray(2, 2**29):
        # test_apps.py spreads the other ways over several nodes.
        for settings, workers in [(ways["graph"], 1), (ways["ridge"], 1), (images, 2)]:
            result, local = run(settings, engine="ray", workers=workers), run(settings)
            assert result["model_sha256"] == local["model_sha256"]
            assert audits(result).equals(audits(local))


def test_ray_is_quiet_by_itself_and_a_dead_worker_changes_nothing(run, monkeypatch, tmp_path):
    local = run(SETTINGS)
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    seen = {}

    def look():
        ray = descendants()
        sockets = [socket for process in ray for socket in process.net_connections()]
        seen["peers"] = {socket.raddr.ip for socket in sockets if socket.raddr}
        seen["listening"] = {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"}
        raylet = next(process for process in ray if process.name() == "raylet").environ()
        seen["home"] = raylet["HOME"]
        seen["skips probes"] = Path(raylet["HOME"], "ray_bootstrap_config.yaml").exists()
        seen["usage stats"] = raylet["RAY_USAGE_STATS_ENABLED"]
        next(process for process in ray if "ray::Worker" in process.cmdline()[0]).kill()

    def pull_after_a_kill(grid, ids):
        if not seen and list(tmp_path.rglob("state-*")):  # the sites have something to lose
            look()
        return pull(grid, ids)

    pull = WorkerGrid.pull_messages
    monkeypatch.setattr(WorkerGrid, "pull_messages", pull_after_a_kill)
    result = fedsift.run(SETTINGS, engine="auto", workers=2, out=tmp_path)

    assert (result["model_sha256"], result["notes"]) == (local["model_sha256"], local["notes"])
    assert psutil.wait_procs(descendants(), timeout=5)[1] == []
    assert tomllib.loads((tmp_path / "config.toml").read_text())["engine"] == "ray"
    assert {ip.removeprefix("::ffff:") for ip in seen["peers"] | seen["listening"]} == {"127.0.0.1"}
    assert seen["home"] != os.environ["HOME"]
    assert (seen["skips probes"], seen["usage stats"]) == (True, "0")


def test_a_thousand_sites_need_no_more_memory_than_ten(run, during_round):
    peaks = []

    def peak():
        workers = [p for p in descendants() if "ray::Worker" in p.cmdline()[0]]
        peaks.append(max(p.memory_info().rss for p in workers))
        raise InterruptedError  # the audits of a thousand sites would add nothing but time

    during_round(1, peak)
    wide = {"strategy.name": "fedavg", "model.hidden": 2048, "sites.partition": "iid", "rounds": 1}
    with quiet_ray(2, 2**29):
        for count in (10, 1000):  # a thousand of these networks would take 0.6 GB
            with pytest.raises(InterruptedError):
                run(wide, {"sites.count": count}, engine="ray", workers=1)
    assert peaks[1] < peaks[0] + 150e6
