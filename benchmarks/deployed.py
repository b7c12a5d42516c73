"""A real `fedsift deploy up`, whose services can be killed as it runs. Tests use it too."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

FEDSIFT = [sys.executable, "-m", "fedsift"]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Up:
    def __init__(self, process: psutil.Popen, folder: Path, output: Path, run: str) -> None:
        self.process, self.folder, self._output = process, folder, output
        self.out = folder / "server/runs" / run

    @property
    def said(self) -> str:
        return self._output.read_text()

    def rounds(self) -> list[dict]:
        path = self.out / "metrics.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def until(self, condition: Callable[[], object], seconds: float = 180) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise TimeoutError(self.said)
            time.sleep(0.05)

    def service(self, name: str) -> psutil.Process:
        return psutil.Process(
            int(re.findall(rf"Started {name}\S* as process (\d+)", self.said)[-1])
        )

    def result(self, seconds: float = 180) -> dict:
        if self.process.wait(seconds):
            raise RuntimeError(self.said)
        return json.loads((self.out / "result.json").read_text())


@contextlib.contextmanager
def up(folder: Path, *words: str, run: str = "main", enter: Sequence[str] = ()) -> Iterator[Up]:
    """``enter`` is a command that runs it, such as in a network namespace."""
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
