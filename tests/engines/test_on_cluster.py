"""A real Ray cluster of several machines, all on loopback."""

import logging
import os
import socket
import tomllib
from contextlib import chdir, suppress
from pathlib import Path

import psutil
import pytest
import ray
import torch
from ray.cluster_utils import Cluster

import fedsift
from fedsift.config.parse import parse
from fedsift.core import lazy_rows
from fedsift.engines import node_rows, on_ray
from fedsift.runtime.grid import WorkerGrid
from fedsift.runtime.workers import actor_pool
from fedsift.server import defaults
from fedsift.sim.simulation import simulate
from fedsift.strategies.fedavg import FedAvg

# Corrections give the sites state, and partial participation moves them between workers.
SETTINGS = {"rounds": 8, "sites.fraction": 0.7, "strategy.correct-start": 0.25}


HERE = Path("/proc/self/cwd")  # through which nodes in different folders see different files
on_linux = pytest.mark.skipif(not HERE.exists(), reason="needs /proc")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """It has no node yet. In its home folder, Ray finds the file that stops its probes."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.chdir(tmp_path)
    started = Cluster()
    try:
        yield started
    finally:
        started.shutdown()


def add_node(cluster, cpus, folder=".", **more):
    """The first is the head, and the driver's node."""
    Path(folder).mkdir(exist_ok=True)
    node = {"object_store_memory": 2**27, "node_ip_address": "127.0.0.1"}
    with chdir(folder):
        return cluster.add_node(num_cpus=cpus, include_dashboard=False, **node, **more)


def lose(cluster, node):
    for process in psutil.Process(node.all_processes["raylet"][0].process.pid).children(True):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    cluster.remove_node(node, allow_graceful=False)


@pytest.mark.slow
def test_a_cluster_without_the_run_folder_repeats_the_local_run_though_a_node_is_lost(
    run, cluster, site_files, monkeypatch, caplog, tmp_path
):
    _, second, seen = add_node(cluster, 1), add_node(cluster, 1), []

    def misdirected(simulation, out, grid=on_ray.ray_grid, put=ray.put):
        """The workers are told of a run folder that cannot be made."""
        (tmp_path / "file").touch()
        nowhere = tmp_path / "file" / "run"
        monkeypatch.setattr(
            ray, "put", lambda told: put((*told[:-1], nowhere) if type(told) is tuple else told)
        )
        return grid(simulation, out)

    def pull(grid, ids, pull=WorkerGrid.pull_messages):
        seen.append(len(ids))
        if len(seen) == 7:  # both have messages, and sites have corrected labels to lose
            lose(cluster, second)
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


@pytest.mark.slow
@on_linux
def test_a_node_reads_large_rows_once_and_its_successor_with_other_rows_is_sent_them(
    run, cluster, blobs, site_files, monkeypatch, caplog
):
    table = blobs(list("abc") * 800)
    add_node(cluster, 0)
    first = add_node(cluster, 2, "same")
    Path("other").mkdir()
    for folder, rows in {".": table, "same": table, "other": table[::-1]}.items():
        rows.to_csv(Path(folder, "rows.csv"), index=False)
    settings = {"data.path": HERE / "rows.csv", "data.label": "label", "sites.count": 3}
    settings |= {"noise.kind": "symmetric", "rounds": 3, "strategy.name": "fedavg"}
    supplied, holders = [], []

    def for_node(supply, node, for_node=node_rows.RowSupply.for_node):
        supplied.append(for_node(supply, node))
        return supplied[-1]

    def on_round(line):
        if line["round"] == 1:
            copies = supplied[0].shipped, supplied[0].reading
            found = ray.experimental.get_object_locations(list(copies))
            holders.extend(found[copy]["node_ids"] for copy in copies)
            assert not caplog.records
            lose(cluster, first)
            add_node(cluster, 1, "other")

    local = run(settings)
    monkeypatch.setattr(node_rows, "LARGE_BYTES", 0)
    monkeypatch.setattr(node_rows.RowSupply, "for_node", for_node)
    result = run(settings, {"ray.address": cluster.address}, engine="auto", on_round=on_round)

    assert holders == [[cluster.head_node.node_id], [first.node_id]]
    assert supplied[0].reading == supplied[1].reading != supplied[2].reading
    assert caplog.text.count("from this machine instead. Its files give other rows for site-0") == 1
    for key in ("model_sha256", "notes", "labels"):
        assert result[key] == local[key]
    assert site_files(result) == site_files(local)


@pytest.mark.slow
@on_linux
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a driver without CUDA")
def test_a_driver_without_a_gpu_serves_a_gpu_node_that_lacks_the_images(
    run, cluster, stripes, monkeypatch, caplog, tmp_path
):
    class OnLogicalGpu(on_ray.WorkerActor):
        """It is told to use CUDA, and has a GPU of Ray's, but must compute on the CPU."""

        def __init__(self, arguments, code):
            settings, *others = ray.get(arguments[0])
            self.requested_device = settings["device"]
            super().__init__([ray.put((settings | {"device": "cpu"}, *others))], code)

        def start(self, rows):
            assert (self.requested_device, os.environ["CUDA_VISIBLE_DEVICES"]) == ("cuda", "0")
            return super().start(rows)

    def init(strategy, weights, init=FedAvg.init):
        at_driver.append(strategy.config.device)
        return init(strategy, weights)

    add_node(cluster, 0)
    monkeypatch.setattr(lazy_rows, "HELD_BYTES", 0)
    settings = {"data.path": HERE / stripes.name, "sites.count": 2, "model.name": "mlp"}
    settings |= {"rounds": 2, "strategy.name": "fedavg", "data.image-size": 8}
    local, at_driver, out = run(settings), [], tmp_path / "run"
    on_gpus = {"ray.address": cluster.address, "device": "cuda"}
    with pytest.raises(fedsift.InputError, match="the Ray cluster has no GPU"):
        fedsift.sweep({}, on_gpus, out=tmp_path / "sweep")
    with pytest.raises(fedsift.RunError, match="the Ray cluster has no GPU"):
        fedsift.run(settings, on_gpus, out=out)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # Ray takes no GPU that scripts/test hides
    add_node(cluster, 2, "empty", num_gpus=1)
    monkeypatch.setattr(on_ray, "WorkerActor", OnLogicalGpu)
    monkeypatch.setattr(FedAvg, "init", init)
    result = fedsift.run(out=out, resume=True)

    assert at_driver == ["cpu"]
    assert tomllib.loads((out / "config.toml").read_text())["device"] == "cuda"
    assert caplog.text.count("gets every batch of images from this machine") == 1
    for key in ("model_sha256", "notes", "accuracy"):
        assert result[key] == local[key]


@pytest.mark.parametrize(
    ("wanted", "gpu_here", "workers", "driver"),
    [
        ("cuda", False, "cuda", "cpu"),
        ("cuda", True, "cuda", "cuda"),
        ("auto", False, "cpu", "cpu"),
        ("auto", True, "cuda", "cuda"),
        ("cpu", True, "cpu", "cpu"),
    ],
)
def test_the_driver_has_its_own_device_and_does_not_ask_its_gpu_for_the_precision(
    pretend, monkeypatch, wanted, gpu_here, workers, driver
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_here)
    monkeypatch.setattr(defaults, "has_bfloat16", lambda device: {"cpu": True}[device])
    monkeypatch.setattr(defaults, "MIN_VALUES_FOR_MIXED_PRECISION", 1)
    simulation = simulate(parse({"ray.address": "auto", "device": wanted, "sites.count": 2}))
    assert (simulation.config.device, simulation.driver_config().device) == (workers, driver)
    assert simulation.config.precision == ("full" if workers == "cuda" else "mixed")


@pytest.mark.parametrize(("engine", "may_join"), [("local", True), ("auto", False)])
def test_an_address_that_is_not_used_brings_no_gpu(monkeypatch, engine, may_join):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    config = parse({"ray.address": "auto", "device": "cuda", "engine": engine})
    with pytest.raises(fedsift.InputError, match="no CUDA device here"):
        simulate(config, may_join=may_join)


@pytest.mark.parametrize(
    ("here", "gpus", "chosen", "warning"),
    [("cuda", 0, "cpu", "has no GPU"), ("cpu", 2, "cpu", "device=cuda"), ("cuda", 2, "cuda", "")],
)
def test_auto_says_where_the_cluster_differs_from_this_machine(caplog, here, gpus, chosen, warning):
    assert on_ray.with_cluster_device(parse({"device": here}), True, gpus).device == chosen
    assert warning in caplog.text if warning else not caplog.records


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
    assert on_ray.workers_and_gpu_share(parse(settings), 20, {"CPU": 16, "GPU": 2}) == room
