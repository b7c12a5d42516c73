"""CPU time and memory of `fedsift audit` on 4,000 made-up rows, as the classes grow in number."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import print_row

ROWS = 4000
COLUMNS = 32


def write_table(path: Path, classes: int) -> None:
    """Write equally many rows of each class, scattered around the class's own centre."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(ROWS) % classes)
    centres = rng.normal(size=(classes, COLUMNS))
    points = centres[labels] + 0.5 * rng.normal(size=(ROWS, COLUMNS))
    pd.DataFrame(points).add_prefix("x").assign(label=labels).to_csv(path, index=False)


def measure(classes: int, settings: list[str]) -> tuple[float, float]:
    """Audit such a table in one process. Return its CPU seconds and its peak memory in GB."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        write_table(path, classes)
        command = [sys.executable, "-m", "fedsift", "audit", str(path), "engine=local", *settings]
        command += ["--label", "label", "--out", f"{folder}/run"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(command)}")
    peak_bytes = usage.ru_maxrss * 1024  # Linux counts in KiB
    return usage.ru_utime + usage.ru_stime, peak_bytes / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="KEY=VALUE")
    parser.add_argument("--classes", type=int, nargs="+", default=[100, 1000])
    arguments = parser.parse_args()

    print_row("classes", "CPU seconds", "times the first", "peak GB", header=True)
    first = None
    for classes in arguments.classes:
        seconds, peak = measure(classes, arguments.settings)
        first = first or seconds
        print_row(f"{classes:,}", f"{seconds:.1f}", f"{seconds / first:.1f}", f"{peak:.2f}")


if __name__ == "__main__":
    main()
