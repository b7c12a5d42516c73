"""Child processes, started as programs or forked. Each parent is a new, light interpreter."""

import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")

PREAMBLE = "import os, sys, time\nfrom fedsift.deploy.services import processes\n"


def parent(script, *arguments):
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(script), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_fork_exits_and_logs_as_a_program_does_and_runs_no_clean_up_of_its_parent(tmp_path):
    script = """
        mains = [lambda: print("é"), lambda: sys.exit(2), lambda: sys.exit("no"), lambda: 1 / 0]
        print("pending", end=" ")
        try:
            with open(sys.argv[1], "ab") as log:
                print([processes.fork(main, log).wait() for main in mains])
        finally:
            print("cleaned")
    """
    said, _ = parent(script, tmp_path / "log").communicate(timeout=60)
    assert said == "pending [0, 2, 1, 1]\ncleaned\n"
    lines = (tmp_path / "log").read_text().splitlines()
    assert lines[:2] == ["é", "no"]
    assert lines[-1] == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGUSR1])
def test_no_descendant_outlives_a_parent_that_is_killed_or_stops_them(ending):
    script = """
        import signal
        def stubborn_with_child():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            print(processes.fork(lambda: time.sleep(60)).pid)
            time.sleep(60)
        children = [processes.fork(stubborn_with_child), processes.start(["sleep", "60"])]
        signal.signal(signal.SIGUSR1, lambda *_: processes.stop(children, 0.05))
        print("started", flush=True)
        time.sleep(60)
    """
    with parent(script) as process:
        process.stdout.readline()
        process.stdout.readline()
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(ending)
        for _ in range(1000):
            if all(map(has_ended, family)):
                break
            time.sleep(0.01)
        ended = list(map(has_ended, family))
        process.kill()
    assert ended == [True, True, True]


@pytest.mark.slow
def test_forks_of_a_warm_process_draw_their_own_numbers_and_find_cuda_untouched():
    script = """
        import itertools, random, secrets, threading
        import numpy, torch
        from fedsift.deploy.services import launcher

        def refuse(*arguments):
            raise AssertionError("CUDA was asked before the fork.")
        torch.cuda.is_available = torch.cuda._lazy_init = refuse
        launcher.preload(itertools.chain(*launcher.SHARED_MODULES.values()))
        assert threading.active_count() == 1

        def draw():
            torch.set_num_threads(2)
            torch.ones(10**6).sum()  # It would hang if the parent had used OpenMP.
            draws = random.random(), numpy.random.rand(), torch.rand(1, dtype=float).item()
            print(*draws, secrets.token_hex())
        for _ in range(2):
            assert processes.fork(draw).wait(60) == 0
        os._exit(0)
    """
    said, _ = parent(script).communicate(timeout=180)
    assert len(set(said.split())) == 8
