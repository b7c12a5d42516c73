"""Time the demo, and an audit of 5,000 rows beside pooled boosting, from command to result."""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pandas as pd

from benchmarks.harness import FEDSIFT, Table, argument_parser, limit_cores, spread, time_command


def time_each(rows: Path, seed: int) -> dict[str, float]:
    """Run each command once, and return its seconds by its title."""
    boosting = [sys.executable, "-m", "benchmarks.speed.on_boosting", rows, "income"]
    with tempfile.TemporaryDirectory() as out:
        audit = [*FEDSIFT, "audit", rows, "--label", "income"]
        commands = {
            "the demo": [*FEDSIFT, "run", f"seed={seed}", "--out", f"{out}/demo"],
            "`fedsift audit`": [*audit, f"seed={seed}", "--out", f"{out}/audit"],
            "five-fold gradient boosting on the rows pooled": boosting,
            "and cleanlab on that": [*boosting, "cleanlab"],
        }
        return {
            title: time_command(command, watch_memory=False).seconds
            for title, command in commands.items()
        }


def main() -> None:
    """Measure the table `short-runs`."""
    arguments = argument_parser(__doc__, data="tables/adult.csv", seeds=5).parse_args()
    limit_cores(2)
    seconds_by_title = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch, "adult.csv")
        pd.read_csv(arguments.data / "tables/adult.csv", nrows=5000).to_csv(rows, index=False)
        time_each(rows, seed=0)  # warms the system's caches
        for seed in range(arguments.seeds):
            for title, seconds in time_each(rows, seed).items():
                seconds_by_title[title].append(seconds)

    table = Table("short-runs", ["", "seconds"])
    for title, seconds in seconds_by_title.items():
        table.add(title, spread(seconds, 1))
