"""Seconds from command to result: the demo, an audit beside pooled boosting, and large runs."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import pandas as pd
from loads import made_up_table
from peers import HERE, keep_to, print_row, spread, watched

FEDSIFT = [sys.executable, "-m", "fedsift"]
METHODS = {
    "rows": "strategy.name=sift sites.count=20 rounds=40",
    "sites": "strategy.name=fedavg audit.judge=model",
}


def short(data: Path, folder: Path, repeats: int) -> None:
    """Time each command in turn, so many times after one to warm up."""
    pd.read_csv(data / "tables/adult.csv", nrows=5000).to_csv(rows := folder / "a.csv", index=False)
    pooled = [sys.executable, HERE / "on_boosting.py", rows, "income"]
    audit, times = [*FEDSIFT, "audit", rows, "--label", "income"], {}
    for seed in range(-1, repeats):
        own = [f"seed={abs(seed)}", "--out"]
        commands = {
            "the demo": [*FEDSIFT, "run", *own, folder / f"demo{seed}"],
            "`fedsift audit`": [*audit, *own, folder / f"audit{seed}"],
            "pooled boosting": pooled,
            "and cleanlab": [*pooled, "cleanlab"],
        }
        for name, command in commands.items():
            times.setdefault(name, []).append(watched(command, memory=False)[0])
    print_row("", "seconds", header=True)
    for name, (_, *timed) in times.items():
        print_row(name, spread(timed, 1))


def large(name: str, folder: Path) -> None:
    """Run once, and watch the memory."""
    kind, _, count = name.partition("=")
    settings = f"data.name=fashion-mnist sites.count={count} sites.partition=iid rounds=3".split()
    if kind in ("rows", "sites"):  # a fifth of the rows are for testing
        rows = int(count) if kind == "rows" else int(count) * 50 * 5 // 4
        settings[0] = f"data.path={made_up_table(rows, folder)}"
        settings += ["data.label=label", "noise.kind=symmetric", *METHODS[kind].split()]
    seconds, peak = watched([*FEDSIFT, "run", *settings, "--out", out := folder / name])
    lines = [*map(json.loads, (out / "metrics.jsonl").read_text().splitlines())]
    each = statistics.fmean(line["seconds"] for line in lines[1:])
    print_row(name, str(len(lines)), f"{each:.2f}", f"{seconds:.0f}", f"{peak:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds tables/adult.csv")
    parser.add_argument("large", nargs="*", help="rows=N, sites=N or fedcova=N")
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    keep_to(2)
    with tempfile.TemporaryDirectory() as scratch:
        if not given.large:
            short(given.data, Path(scratch), given.repeats)
            return
        print_row("", "rounds", "s a round", "whole s", "peak GB", header=True)
        for name in given.large:
            large(name, Path(scratch))


if __name__ == "__main__":
    main()
