"""fedsift, from the original files to its audits and report, as `fedsift run` does it."""

import json
import sys
import tempfile
import time
from pathlib import Path

from work import open_work

from fedsift.config.parse import parse
from fedsift.server.job import Watcher
from fedsift.sim.launch import launch
from fedsift.sim.simulation import simulate


class Clock(Watcher):
    def __init__(self) -> None:
        self.ends = []

    def round_ended(self, metrics: dict) -> None:
        self.ends.append(time.time())


def main(folder: str) -> None:
    work, clock = open_work(folder), Clock()
    with tempfile.TemporaryDirectory() as out:
        launch(simulate(parse(work.settings)), Path(out), clock, time.monotonic())
        work.report(clock.ends, json.loads(Path(out, "result.json").read_text())["accuracy"])


if __name__ == "__main__":
    main(sys.argv[1])
