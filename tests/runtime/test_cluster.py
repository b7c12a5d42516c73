"""A real Ray cluster of two machines, both on loopback."""

import logging
import socket
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

import fedsift
from fedsift.config.parse import parse
from fedsift.runtime import actor_pool
from fedsift.runtime.grid import WorkerGrid
from fedsift.sim import on_ray

# Corrections give the sites state, and partial participation moves them between workers.
SETTINGS = {"rounds": 8, "sites.fraction": 0.7, "strategy.correct-start": 0.25}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Each node has one core. In its home folder, Ray finds the file that stops its probes."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    node = {"num_cpus": 1, "object_store_memory": 2**27, "node_ip_address": "127.0.0.1"}
    started = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        yield started, started.add_node(**node)
    finally:
        started.shutdown()


def site_files(result):
    paths = Path(result["out"], "sites").glob("*/*")
    return {(path.parent.name, path.name): path.read_bytes() for path in paths}


def test_a_cluster_without_the_run_folder_repeats_the_local_run_though_a_node_is_lost(
    run, cluster, monkeypatch, caplog, tmp_path
):
    (cluster, second), seen = cluster, []

    def misdirected(simulation, out, grid=on_ray.ray_grid, put=ray.put):
        """The workers are told of a run folder that cannot be made."""
        (tmp_path / "file").touch()
        monkeypatch.setattr(ray, "put", lambda told: put((*told[:-1], tmp_path / "file" / "run")))
        return grid(simulation, out)

    def pull(grid, ids, pull=WorkerGrid.pull_messages):
        seen.append(len(ids))
        if len(seen) == 7:  # both have messages, and sites have corrected labels to lose
            raylet = psutil.Process(second.all_processes["raylet"][0].process.pid)
            for process in raylet.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            cluster.remove_node(second, allow_graceful=False)
        return pull(grid, ids)

    local = run(SETTINGS)
    monkeypatch.setattr(on_ray, "ray_grid", misdirected)
    monkeypatch.setattr(WorkerGrid, "pull_messages", pull)
    with caplog.at_level(logging.WARNING, actor_pool.log.name):
        result = run(SETTINGS, {"ray.address": cluster.address}, engine="auto")

    assert (seen[:7], seen[-1]) == ([2] * 7, 1)
    assert "A Ray worker was lost" in caplog.text
    for key in ("model_sha256", "bytes", "notes", "labels"):
        assert result[key] == local[key]
    assert site_files(result) == site_files(local)
    assert ("site-0", "state.safetensors") in site_files(result)
    assert not ray.is_initialized()


def test_an_address_without_a_cluster_is_refused_at_once_and_the_run_can_go_on_here(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"ray.address=127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(fedsift.RunError, match="Cannot join the Ray cluster"):
            fedsift.run(address, rounds=1, out=tmp_path / "run")
        with pytest.raises(fedsift.RunError, match="Cannot join the Ray cluster"):
            fedsift.sweep({}, address, out=tmp_path / "sweep")
    assert fedsift.run(engine="local", out=tmp_path / "run", resume=True)["rounds"] == 1


@pytest.mark.parametrize(
    ("settings", "room"),
    [
        ({"device": "cpu"}, (16, 0)),
        ({"device": "cuda"}, (2, 1)),
        ({"device": "cuda", "workers": 5}, (5, 0.333)),
        ({"device": "cuda", "workers": 99}, (20, 0.1)),
    ],
)
def test_workers_share_the_gpus(settings, room):
    assert on_ray._room(parse(settings), 20, {"CPU": 16, "GPU": 2}) == room
