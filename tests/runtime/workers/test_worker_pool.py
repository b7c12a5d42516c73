"""The pool of worker processes. Most tests fork their workers, as those start at once."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest

from fedsift.core.errors import RunError
from fedsift.runtime.workers import stalls
from fedsift.runtime.workers.worker_pool import WorkerLostError, WorkerPool
from fedsift.runtime.workers.worker_process import Spawner, StartError, fork_worker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

LARGE = 2**22  # more bytes than a socket holds


@pytest.fixture(autouse=True)
def short_stalls(monkeypatch):
    monkeypatch.setattr(stalls, "MIN_STALL_SECONDS", 0)


@contextmanager
def forked(handler, count=1, timeout=600, replace_dead=False):
    with closing(WorkerPool(partial(fork_worker, handler), timeout, replace_dead)) as pool:
        pool.start(count)
        yield pool


def test_large_messages_queue_at_a_slot_and_a_failure_names_its_cause():
    with forked(lambda message: message + b"!", 2) as pool:
        messages = [bytes([n]) * LARGE for n in range(5)]
        replies = [pool.call(n % 2, message) for n, message in enumerate(messages)]
        assert [reply() for reply in replies[::-1]] == [m + b"!" for m in messages[::-1]]
        with pytest.raises(RunError, match="TypeError"):
            pool.call(0, 1)()
        assert pool.call(0, b"")() == b"!"


def test_a_workers_temporary_files_go_with_it():
    with forked(lambda _: tempfile.mkdtemp()) as pool:
        folder = Path(pool.call(0, "")())
        assert folder.exists()
    assert not folder.exists()


def test_a_message_that_kills_every_worker_ends_the_run():
    with (
        forked(lambda _: os.kill(os.getpid(), signal.SIGKILL), 2) as pool,
        pytest.raises(RunError, match="Every worker is lost; the last died by signal 9"),
    ):
        pool.call(0, "")()


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, LARGE])
def test_a_stopped_worker_is_replaced(size, caplog):
    with forked(lambda _: os.getpid(), timeout=1) as pool:
        first = pool.call(0, "")()
        os.kill(first, signal.SIGSTOP)
        assert pool.call(0, bytes(size))() != first
        assert not psutil.pid_exists(first)
    assert "made no progress for 1 seconds" in caplog.text


@pytest.mark.slow
def test_work_that_blocks_every_worker_fails_and_the_pool_goes_on():
    with forked(lambda seconds: time.sleep(seconds) or "slept", timeout=1) as pool:
        with pytest.raises(WorkerLostError, match="made no progress"):
            pool.call(0, 1000)()
        assert pool.call(0, 0)() == "slept"


@pytest.mark.slow
def test_a_slow_worker_is_not_replaced():
    def work(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            sum(range(10**6))
            time.sleep(0.1)
        return os.getpid()

    with forked(work, timeout=1) as pool:
        assert pool.call(0, 0)() == pool.call(0, 2.5)()


def test_a_caller_may_ignore_sigchld():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with forked(lambda _: os.getpid(), 2) as pool:
            first, second = (pool.call(slot, "")() for slot in range(2))
            os.kill(first, signal.SIGKILL)
            assert pool.call(0, "")() == second
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_a_worker_that_keeps_dying_as_it_starts_is_given_up():
    with (
        closing(Spawner(partial(os._exit, 3))) as spawner,
        closing(WorkerPool(spawner, 600, replace_dead=True)) as pool,
    ):
        pool.start(1)
        with pytest.raises(StartError, match="died with status 3"):
            pool.call(0, "")()


@pytest.mark.parametrize("start", ["partial(fork_worker, work)", "Spawner(lambda: work)"])
def test_busy_workers_end_with_a_killed_parent(start):
    program = f"""if True:
        import time
        from functools import partial
        from fedsift.runtime.workers.worker_pool import WorkerPool
        from fedsift.runtime.workers.worker_process import Spawner, fork_worker
        work = lambda _: (print(flush=True), time.sleep(600))
        pool = WorkerPool({start}, 600, replace_dead=False)
        pool.start(1)
        pool.call(0, "")()
    """
    with psutil.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (worker,) = parent.children()
        parent.kill()
        assert parent.stdout.read() == b""  # which waits for the worker's end of the pipe
    _, alive = psutil.wait_procs([worker], timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
