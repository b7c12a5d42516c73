"""Seconds from command to result: the demo, an audit beside pooled boosting, and large runs."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from loads import made_up_table
from peers import HERE, keep_to, print_row, spread, watched
from scipy.io import savemat

FEDSIFT = [sys.executable, "-m", "fedsift"]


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
    kind, _, size = name.partition("=")
    count, plain = int(size), "strategy.name=fedavg audit.judge=model noise.kind=symmetric"
    rows = count * 50 * 5 // 4  # a fifth are for testing
    settings = [f"sites.count={count}", "sites.partition=iid", "rounds=3"]
    if kind == "rows":
        settings = [f"data.path={made_up_table(count, folder)}", "data.label=label"]
        settings += ["strategy.name=sift", "sites.count=20", "noise.kind=symmetric"]
    elif kind == "table":
        settings += [f"data.path={made_up_table(rows, folder)}", "data.label=label", *plain.split()]
    elif kind == "matrix":
        table = pd.read_csv(made_up_table(rows, folder), dtype="float32")
        truth = np.eye(4, dtype=np.uint8)[table.pop("label").astype(int)]
        arrays = {"data": table.to_numpy(), "partial_target": truth, "target": truth}
        savemat(path := folder / "rows.mat", arrays)
        settings += [f"data.path={path}", *plain.split()]
    elif kind == "fedcova":
        settings += ["data.name=fashion-mnist", "model.name=mlp"]
    else:
        raise SystemExit(f"Unknown case {name!r}.")
    seconds, peak = watched([*FEDSIFT, "run", *settings, "--out", out := folder / name])
    rounds = pd.read_json(out / "metrics.jsonl", lines=True)["seconds"]
    figures = f"{rounds.median():.2f}", f"{rounds.max():.1f}", f"{seconds:.0f}", f"{peak:.2f}"
    print_row(name, str(len(rounds)), *figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds tables/adult.csv")
    parser.add_argument("large", nargs="*", help="rows=N, or sites: table=N, matrix=N, fedcova=N")
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    keep_to(2)
    with tempfile.TemporaryDirectory() as scratch:
        if not given.large:
            short(given.data, Path(scratch), given.repeats)
            return
        print_row("", "rounds", "median s", "longest s", "whole s", "peak GB", header=True)
        for name in given.large:
            large(name, Path(scratch))


if __name__ == "__main__":
    main()
