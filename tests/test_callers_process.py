"""The calling program's state neither changes a result nor is changed, and nothing hangs in it."""

import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

import fedsift
from fedsift.data.images.transforms import seeded_transforms
from fedsift.estimators import DPCLS, Sift
from fedsift.models.device import seeded

SMALL = {"rounds": 2, "sites.count": 2, "data.limit": 200}


def make_network():
    """Return a lambda that builds a local class, which draws from every global generator."""

    class Jitter(nn.Module):
        def forward(self, rows):
            noise = torch.rand(()) + np.random.rand() + random.random()  # noqa: NPY002
            return rows + noise / 100

    return lambda shape, outputs: nn.Sequential(
        nn.Flatten(), Jitter(), nn.Dropout(0.1), nn.Linear(64, outputs)
    )


def callers_state():
    return {
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": torch.is_autocast_enabled("cpu"),
        "defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "threads": (torch.get_num_threads(), [p["num_threads"] for p in threadpool_info()]),
        "deterministic": torch.get_deterministic_debug_mode(),
        "precision": (torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled),
        "torch's generator": torch.get_rng_state().numpy().tobytes(),
        "NumPy's generator": repr(np.random.get_state()[1:3]),  # noqa: NPY002
        "Python's generator": random.getstate(),
        "errors": np.geterr(),
        "collector": (gc.isenabled(), gc.get_freeze_count()),
        "handlers": [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)],
        "environment": dict(os.environ),
    }


@contextmanager
def unusual_settings():
    with ExitStack() as stack:

        def change(setter, value, usual):
            setter(value)
            stack.callback(setter, usual)

        change(torch.set_num_threads, 3, torch.get_num_threads())
        change(torch.set_default_dtype, torch.float64, torch.float32)
        change(torch.set_float32_matmul_precision, "medium", "highest")
        change(torch.set_deterministic_debug_mode, "error", "default")
        stack.enter_context(threadpool_limits(3, "blas"))
        stack.enter_context(np.errstate(all="raise"))
        stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", torch.bfloat16))
        stack.enter_context(torch.device("meta"))
        torch.default_generator.manual_seed(1)
        np.random.seed(1)  # noqa: NPY002
        random.seed(1)
        yield


@pytest.mark.slow
def test_the_callers_settings_change_no_result_and_are_kept(run, audit, blobs, tmp_path):
    table = blobs(list("abc") * 40)
    rows, labels = table.drop(columns="label").to_numpy(), table["label"].to_numpy()

    def results(name):
        finished = fedsift.load(audit(table, label="label")["out"])
        finished.export(tmp_path / f"{name}.onnx")
        cells = fedsift.sweep({}, SMALL, out=tmp_path / name)
        return {
            "audit": (finished.result["model_sha256"], finished.audits().to_csv()),
            "predict": finished.predict(table, probabilities=True).to_csv(),
            "check": finished.check(table).to_csv(),
            "export": (tmp_path / f"{name}.onnx").read_bytes(),
            "own network": run(SMALL, {"model.name": make_network()})["model_sha256"],
            "sweep": cells["model_sha256"].tolist(),
            "Sift": Sift(rounds=2).fit(rows, labels).predict_proba(rows).tobytes(),
            "DPCLS": DPCLS().fit(rows, labels).predict_proba(rows).tobytes(),
        }

    usual = results("usual")
    with unusual_settings():
        before = callers_state()
        unusual = results("unusual")
        assert callers_state() == before
    assert [name for name in usual if usual[name] != unusual[name]] == []


def test_later_runs_leave_the_collector_alone_so_that_it_frees_earlier_ones(run, monkeypatch):
    run(SMALL)
    calls = []
    for name in ("disable", "freeze"):
        monkeypatch.setattr(gc, name, lambda name=name: calls.append(name))
    run(SMALL)
    assert calls == []


def test_tf32_for_cuda_alone_does_not_spread_to_the_cpu(run):
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        before = torch.backends.mkldnn.matmul.fp32_precision
        run(SMALL)
        assert torch.backends.cuda.matmul.allow_tf32
        assert torch.backends.mkldnn.matmul.fp32_precision == before
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("second", [seeded, seeded_transforms])
def test_reading_rows_beside_another_thread_keeps_the_global_generators(second):
    """If the second block could begin inside the first, it would restore the first one's seed."""
    second_began, first_ended = threading.Event(), threading.Event()

    def overlap():
        with second(np.random.default_rng(1)):
            second_began.set()
            first_ended.wait(10)

    before = callers_state()
    with ThreadPoolExecutor(1) as pool:
        with seeded_transforms(np.random.default_rng(0)):
            other = pool.submit(overlap)
            second_began.wait(0.3)
        first_ended.set()
        other.result()
    assert callers_state() == before


@pytest.mark.slow
def test_runs_in_two_threads_leave_each_other_alone(run):
    settings = SMALL | {"model.name": make_network(), "rounds": 6}
    alone, before = run(settings)["model_sha256"], callers_state()
    with ThreadPoolExecutor(2) as pool:
        together = [result["model_sha256"] for result in pool.map(run, [settings] * 2)]
    assert together == [alone, alone]
    assert callers_state() == before


def _work_in_a_pool(folder, table, results):
    """Audit, and then train on workers from a thread, while another multiplies matrices."""
    results.put(fedsift.audit(table, label="label", rounds=3, out=folder / "audit")["model_sha256"])

    def multiply():
        while not done.wait(0.01):
            np.ones((300, 300)) @ np.ones((300, 300))

    done = threading.Event()
    settings = SMALL | {"model.name": make_network(), "workers": 2}
    with ThreadPoolExecutor(2) as pool:
        pool.submit(multiply)
        try:
            result = pool.submit(fedsift.run, settings, out=folder / "run").result()
        finally:
            done.set()
    results.put(result["model_sha256"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_daemonic_fork_of_a_threaded_program_gets_the_same_models(run, audit, blobs, tmp_path):
    table = blobs(list("abc") * 400)
    audited = audit(table, label="label")["model_sha256"]
    trained = run(SMALL, {"model.name": make_network()})["model_sha256"]
    torch.ones(10**6).sum()  # which starts OpenMP's threads; a fork lacks them

    context = multiprocessing.get_context("fork")
    results = context.Queue()
    # Such are the workers of a `multiprocessing.Pool`.
    child = context.Process(target=_work_in_a_pool, args=(tmp_path, table, results), daemon=True)
    child.start()
    try:
        assert [results.get(timeout=120), results.get(timeout=120)] == [audited, trained]
    finally:
        child.kill()
        child.join()
    assert 'engine = "spawn"' in (tmp_path / "run/config.toml").read_text()


def test_sigterm_acts_as_ctrl_c_unless_the_caller_handles_it(run):
    def terminate(line):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL  # or it would end the tests
        signal.raise_signal(signal.SIGTERM)

    heard = []
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with pytest.raises(KeyboardInterrupt) as interrupt:
            run(SMALL, on_round=terminate)
        assert "--resume" in interrupt.value.__notes__[0]
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

        signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
        run(SMALL, on_round=terminate)
        assert len(heard) == 2
    finally:
        signal.signal(signal.SIGTERM, before)
