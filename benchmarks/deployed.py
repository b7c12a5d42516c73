"""A real `fedsift deploy up`, whose services can be killed as it runs. Tests use it too.

Beside it are the steps that the benchmarks of deployments share.
"""

import contextlib
import json
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from benchmarks.harness import FEDSIFT, time_command


def free_port() -> int:
    """Return a port that is free on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def read_result(run_folder: Path) -> dict:
    """Return a run's result.json."""
    return json.loads((run_folder / "result.json").read_text())


def split_file(path: Path, site_count: int, folder: Path) -> list[Path]:
    """Share a CSV file's rows at random among so many files."""
    rows = pd.read_csv(path, dtype=str)
    sites = np.random.default_rng(0).permutation(len(rows)) % site_count
    files = [folder / f"site-{number:02}.csv" for number in range(site_count)]
    for number, file in enumerate(files):
        rows[sites == number].to_csv(file, index=False)
    return files


def init(folder: Path, *words: str | Path) -> None:
    """Write a deployment on a free port of loopback. The words are its files and settings."""
    command = [*FEDSIFT, "deploy", "init", *words, f"--out={folder}"]
    time_command([*command, f"--address=127.0.0.1:{free_port()}"], watch_memory=False)


def compare_with_simulation(deployment: Path, simulation: Path) -> str:
    """Return "yes" if no site was left out, and all verdicts and the model are the simulation's.

    Otherwise, say which of these is the first to fail.

    Args:
        deployment: The deployment's folder, with all its sites and the finished run ``main``.
        simulation: The simulation's run folder.
    """
    result = read_result(deployment / "server/runs/main")
    if any("left out" in note for note in result["notes"]):
        return "no: a site was left out"
    simulated = read_result(simulation)
    columns = ["row", "suggested", "suspicion", "action", "ask"]
    for site in simulated["sites"]:
        audit = pd.read_csv(deployment / site["folder"] / "runs/main/audit.csv", usecols=columns)
        expected = pd.read_csv(simulation / site["folder"] / "audit.csv", usecols=columns)
        if not audit.equals(expected):
            return "no: other verdicts"
    return "yes" if result["model_sha256"] == simulated["model_sha256"] else "the verdicts only"


class Up:
    """A running `fedsift deploy up`.

    Attributes:
        process: The command's process.
        out: The server's run folder.
    """

    def __init__(self, process: psutil.Popen, folder: Path, output: Path, run: str) -> None:
        self.process = process
        self._output = output
        self.out = folder / "server/runs" / run

    @property
    def said(self) -> str:
        """All that the command has printed so far."""
        return self._output.read_text()

    def rounds(self) -> list[dict]:
        """Return the metrics of the rounds that have ended."""
        path = self.out / "metrics.jsonl"
        if not path.exists():
            return []
        return [json.loads(line) for line in path.read_text().splitlines()]

    def until(self, condition: Callable[[], object], seconds: float = 180) -> None:
        """Wait for the condition. Raise `TimeoutError` if time runs out, or the command ends."""
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise TimeoutError(self.said)
            time.sleep(0.05)

    def service(self, name: str) -> psutil.Process:
        """Return the latest process of the service whose name starts so."""
        process_ids = re.findall(rf"Started {name}\S* as process (\d+)", self.said)
        return psutil.Process(int(process_ids[-1]))

    def result(self, seconds: float = 180) -> dict:
        """Wait for the command to end, and return result.json."""
        if self.process.wait(seconds):
            raise RuntimeError(self.said)
        return read_result(self.out)


@contextlib.contextmanager
def up(folder: Path, *words: str, run: str = "main", enter: Sequence[str] = ()) -> Iterator[Up]:
    """Start a deployment, and end it when the block is left.

    Args:
        folder: That of a deployment, or of one of its remote sites.
        words: Further arguments of the command.
        run: The run's name.
        enter: Words to put before the command, such as those that enter a network namespace.
    """
    output = folder.with_name(f"{folder.name}-{run}.txt")
    with output.open("w") as file:
        command = [*enter, *FEDSIFT, "deploy", "up", str(folder), *words, f"--run={run}"]
        process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)
    try:
        yield Up(process, folder, output, run)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
            process.wait(30)
