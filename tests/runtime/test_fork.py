"""Workers that are copies of the process."""

import os
import signal
import subprocess
import sys
import tempfile
import tomllib
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import fedsift
from fedsift.core.errors import RunError
from fedsift.runtime.fork_pool import ForkPool
from fedsift.runtime.grid import WorkerGrid
from fedsift.sim import launch

pytestmark = pytest.mark.skipif(not launch._can_fork(), reason="needs Linux without a GPU")

# Partial participation moves sites between workers, and corrections give them state to keep.
SETTINGS = {"rounds": 8, "sites.fraction": 0.7, "strategy.correct-start": 0.25}


def engine_of(result):
    return tomllib.loads(Path(result["out"], "config.toml").read_text())["engine"]


def test_copies_repeat_the_local_run_though_one_dies_and_leave_nothing(
    run, site_files, monkeypatch, caplog
):
    local, before, pulls = run(SETTINGS), psutil.Process().children(), []

    def killing(grid, ids, pull=WorkerGrid.pull_messages):
        pulls.append(ids)
        if len(pulls) == 6:  # the workers have their messages, and sites have labels to lose
            next(p for p in psutil.Process().children() if p not in before).kill()
        return pull(grid, ids)

    monkeypatch.setattr(WorkerGrid, "pull_messages", killing)
    result = run(SETTINGS, engine="auto", workers=3)
    assert engine_of(result) == "fork"
    assert "A worker died by signal 9" in caplog.text
    for key in ("model_sha256", "bytes", "notes"):
        assert result[key] == local[key]
    assert site_files(result) == site_files(local)
    assert psutil.Process().children() == before


def test_every_way_repeats_the_local_run(run, audits, ways, stripes):
    images = {"data.path": stripes, "audit.all-rows": True, "rounds": 2}
    cohorts = {"sites.count": 70, "sites.partition": "iid", "rounds": 3}
    for settings in [*ways.values(), images, cohorts, cohorts | {"strategy.name": "sift"}]:
        result, local = run(settings, engine="fork", workers=2), run(settings)
        assert result["model_sha256"] == local["model_sha256"]
        assert audits(result).equals(audits(local))


def test_large_messages_queue_at_a_place_and_a_failure_names_its_cause():
    with closing(ForkPool()) as pool:
        pool.start(lambda message: message + b"!", 2)
        messages = [bytes([n]) * 2**22 for n in range(5)]  # each is more than a pipe holds
        replies = [pool.call(n % 2, message) for n, message in enumerate(messages)]
        assert [reply() for reply in replies[::-1]] == [m + b"!" for m in messages[::-1]]
        with pytest.raises(RunError, match="TypeError"):
            pool.call(0, 1)()
        assert pool.call(0, b"")() == b"!"


def test_a_copys_temporary_files_go_with_it():
    with closing(ForkPool()) as pool:
        pool.start(lambda _: tempfile.mkdtemp(), 1)
        assert (folder := Path(pool.call(0, "")())).exists()
    assert not folder.exists()


def test_a_message_that_kills_every_worker_ends_the_run():
    with closing(ForkPool()) as pool:
        pool.start(lambda _: os.kill(os.getpid(), signal.SIGKILL), 2)
        with pytest.raises(RunError, match="Every worker has died, the last by signal 9"):
            pool.call(0, "")()


def test_busy_copies_end_with_a_killed_parent():
    program = """if True:
        import time
        from fedsift.runtime.fork_pool import ForkPool
        (pool := ForkPool()).start(lambda _: (print(flush=True), time.sleep(60)), 1)
        pool.call(0, "")()
    """
    with psutil.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (copy,) = parent.children()
        parent.kill()
        assert parent.stdout.read() == b""  # which waits for the copy's end of the pipe
    _, alive = psutil.wait_procs([copy], timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_its_config_serves_a_sweep_and_a_machine_without_copies(run, monkeypatch, caplog, tmp_path):
    first = run(engine="fork", workers=1, rounds=1)
    stored = Path(first["out"], "config.toml")
    assert fedsift.sweep({}, stored, out=tmp_path / "sweep")["accuracy"][0] == first["accuracy"]
    monkeypatch.setattr(launch, "_can_fork", lambda: False)
    again = run(stored)
    assert (engine_of(again), again["model_sha256"]) == ("local", first["model_sha256"])
    assert "engine=fork needs Linux" in caplog.text
    assert engine_of(run(engine="auto", rounds=1)) == "local"
