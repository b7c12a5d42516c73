"""Run fedsift as a user does, and measure it from outside."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import fedsift

FASHION = ["data.name=fashion-mnist", "data.limit=20000", "sites.count=20", "model.name=mlp"]
SYMMETRIC = ["noise.kind=symmetric", "noise.sites=0.8", "noise.rate=0.7"]
ASYMMETRIC = ["noise.kind=asymmetric", "noise.sites=0.6", "noise.rate=0.7"]

_CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def cifar10n(data: Path) -> list[str]:
    return [
        f"data.path={data}/cifar10n/train-*.parquet",
        f"data.test={data}/cifar10n/test.parquet",
        *("data.label=worse_label", "data.true-label=clean_label", "data.limit=10000"),
        *("sites.count=10", "model.name=cnn", "audit.judge=model"),
    ]


def run_here(*settings: str | dict) -> dict:
    """Return result.json of a run in this process, on one core."""
    with tempfile.TemporaryDirectory() as out:
        return fedsift.run(*settings, engine="local", out=out)


def measure(*settings: str) -> dict:
    """Return result.json, with the command's wall time and its largest Ray worker's memory."""
    with tempfile.TemporaryDirectory() as out:
        started, peak = time.monotonic(), 0
        command = [sys.executable, "-m", "fedsift", "run", *settings, "--out", out]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while True:
            with contextlib.suppress(psutil.TimeoutExpired):
                if process.wait(0.5):
                    raise SystemExit(f"Failed: {' '.join(command)}")
                break
            with contextlib.suppress(psutil.Error):
                peak = max([peak, *map(_worker_bytes, process.children(recursive=True))])
        return json.loads(Path(out, "result.json").read_text()) | {
            "wall": time.monotonic() - started,
            "worker_gb": peak / 1e9 or None,
            "audit_files": len(list(Path(out).glob("sites/*/audit.csv"))),
        }


def timed(*words: str) -> tuple[float, float]:
    """Run a command of fedsift's. Return what `watched` does."""
    return watched([sys.executable, "-m", "fedsift", *words])


def watched(command: list, memory: bool = True) -> tuple[float, float]:
    """Run a command. Return its seconds, and the peak GB of all its processes together.

    Memory is proportional set size where Linux gives it, so shared pages count once.
    """
    with tempfile.TemporaryFile("w+") as said:
        started, peak = time.monotonic(), 0
        process = subprocess.Popen(command, stdout=said, stderr=said)
        while memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
                sizes = [member.memory_full_info() for member in family]
                peak = max(peak, sum(getattr(size, "pss", size.rss) for size in sizes))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
        if process.wait():
            said.seek(0)
            raise SystemExit(f"{said.read()}Failed: {' '.join(map(str, command))}")
        return time.monotonic() - started, peak / 1e9


def keep_to(cores: int) -> bool:
    """Confine this process and its children to so many cores. Say if the system allows it."""
    if _CORES:
        os.sched_setaffinity(0, _CORES[:cores])
    return bool(_CORES)


def _worker_bytes(process: psutil.Process) -> int:
    """Return a Ray worker's peak resident memory, which Linux records; 0 for other processes."""
    if not "".join(process.cmdline()).startswith("ray::Worker"):
        return 0
    with contextlib.suppress(OSError, IndexError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])
    return process.memory_info().rss


def spread(values: list[float | None], digits: int = 3) -> str:
    """Format as mean ± sample standard deviation."""
    known = [value for value in values if value is not None]
    if not known:
        return "–"
    deviation = f" ± {statistics.stdev(known):.{digits}f}" if len(known) > 1 else ""
    return f"{statistics.fmean(known):.{digits}f}{deviation}"


def print_row(*cells: str, header: bool = False) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(cells) + " |", flush=True)
    if header:
        print("|" + "---|" * len(cells))
