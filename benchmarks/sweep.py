"""Time the quick sweep as a command: on two cores, again in the same folder, and on one core."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from harness import keep_to, print_row, spread

QUICK = Path(__file__).parents[1] / "examples" / "sweeps" / "quick.toml"


def seconds(out: str, cores: int) -> float:
    if not keep_to(cores):
        raise SystemExit("This system cannot confine a process to some of its cores.")
    started = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "fedsift", "sweep", QUICK, "--out", out],
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return time.monotonic() - started


def once() -> list[float]:
    with tempfile.TemporaryDirectory() as two, tempfile.TemporaryDirectory() as one:
        both, again, single = seconds(two, 2), seconds(two, 2), seconds(one, 1)
        runs = [pd.read_csv(Path(out, "results.csv")) for out in (two, one)]
    if not runs[0]["model_sha256"].equals(runs[1]["model_sha256"]):
        raise SystemExit("The models depend on the number of cores.")
    return [both, single, single / both, again, *(each["seconds.total"].sum() for each in runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = [once() for _ in range(parser.parse_args().repeats)]
    names = ["two cores", "one core", "ratio", "again", "in cells, two cores", "in cells, one core"]
    print_row(*names, header=True)
    print_row(*(spread(list(column), 2) for column in zip(*repeats, strict=True)))


if __name__ == "__main__":
    main()
