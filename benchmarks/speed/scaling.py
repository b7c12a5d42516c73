"""How fedsift's time grows: pairs of interleaved runs that differ in one thing."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from loads import loads, made_up_table
from peers import keep_to, print_row, run, spread
from scipy.io import savemat

ROWS, TESTED, WIDTH, HIDDEN, DIM = 16_000, 4_000, 784, 256, 100  # of the made-up classes
FEDCOVA = {"strategy.name": "fedcova", "strategy.corrector": False}


def with_classes(count: int, folder: Path) -> dict:
    rng = np.random.default_rng(0)
    truth = np.eye(count, dtype=np.float32)[np.arange(ROWS + TESTED) % count]
    rows = truth @ rng.normal(0, 0.2, (count, WIDTH)) + rng.normal(size=(len(truth), WIDTH))
    arrays = {"data": rows.astype(np.float32), "partial_target": truth, "target": truth}
    savemat(path := folder / f"{count}.mat", arrays)
    settings = {"data.path": str(path), "sites.count": 10, "model.dim": DIM}
    return FEDCOVA | settings | {"model.hidden": HIDDEN, "audit.judge": "model", "rounds": 8}


def arithmetic(classes: int) -> float:
    """Return the multiplications in such a round."""
    forward = WIDTH * HIDDEN + HIDDEN * DIM
    training = ROWS * (3 * forward - WIDTH * HIDDEN + 6 * DIM**2)  # the last term is the loss's
    describing = ROWS * (forward + DIM**2)
    scoring = TESTED * (forward + classes * DIM**2)
    return training + describing + scoring + 8 * classes * DIM**3  # to factor the covariances


def pairs(data: Path, folder: Path) -> dict[str, tuple[str, dict, dict]]:
    mlp, small, cnn = loads(data).values()
    mlp, cnn = mlp | {"rounds": 8}, cnn | {"rounds": 3}
    small |= {"sites.fraction": 1.0, "rounds": 6}
    growth = arithmetic(100) / arithmetic(10)
    table = {"data.path": str(made_up_table(75_000, folder)), "data.label": "label"}
    table |= {"sites.count": 1000, "sites.partition": "iid", "noise.kind": "symmetric"}
    table |= {"audit.judge": "model"}
    return {
        "fedcova-small": (
            "FedCova with its corrector ÷ FedAvg, 1,000 sites of 60 table rows",
            *(table | {"strategy.name": name} for name in ("fedcova", "fedavg")),
        ),
        "fedcova-mlp": ("FedCova ÷ FedAvg, first load", mlp | FEDCOVA, mlp),
        "fedcova-cnn": ("FedCova ÷ FedAvg, third load", cnn | FEDCOVA, cnn),
        "classes": (
            f"100 ÷ 10 classes, with {growth:.2f} times the arithmetic",
            *(with_classes(count, folder) for count in (100, 10)),
        ),
        "sites": (
            "1,000 ÷ 100 sites of 50 rows, all in each round",
            *(small | {"sites.count": count, "data.limit": 50 * count} for count in (1000, 100)),
        ),
        "rows": ("60,000 ÷ 6,000 rows, first load", mlp, mlp | {"data.limit": 6000}),
        "workers": ("one ÷ two workers, third load", cnn | {"workers": 1}, cnn),
        "cores": ("the same, with one core for one worker", cnn | {"workers": 1, "cores": 1}, cnn),
    }


def measure(settings: dict, folder: Path) -> dict[str, float]:
    settings = {"workers": 2} | settings
    keep_to(cores := settings.pop("cores", 2))
    work = {"settings": settings, "starts": [], "participants": []}
    (folder / "work.json").write_text(json.dumps(work))
    return run("fedsift", folder, cores)


def answer_times() -> None:
    keep_to(2)
    for words, status in (("--help", 0), ("run rounds=0", 2), ("run strategy.tolerance=-1", 2)):
        times = []
        for _ in range(11):  # the first may compile
            started = time.perf_counter()
            command = [sys.executable, "-m", "fedsift", *words.split()]
            if subprocess.run(command, capture_output=True).returncode != status:
                raise SystemExit(f"fedsift {words} did not end with status {status}.")
            times.append(time.perf_counter() - started)
        print(f"fedsift {words}: {spread(times[1:], 2)} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds cifar10n")
    parser.add_argument("cases", nargs="*", help="some pairs, or answers; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        known = pairs(given.data.resolve(), folder := Path(scratch))
        cases = given.cases or [*known, "answers"]
        if unknown := set(cases) - {*known, "answers"}:
            parser.error(f"{min(unknown)} is none of {', '.join(known)}, answers")
        print_row("", "s a round", "ratio", "ratio of whole runs", header=True)
        for title, *sides in (known[case] for case in cases if case in known):
            runs = [
                [measure(side | {"seed": seed}, folder) for side in sides]
                for seed in range(given.repeats)
            ]
            means = (statistics.fmean(r["round"] for r in side) for side in zip(*runs, strict=True))
            ratios = (spread([a[key] / b[key] for a, b in runs], 2) for key in ("round", "whole"))
            print_row(title, " ÷ ".join(f"{mean:.2f}" for mean in means), *ratios)
    if "answers" in cases:
        answer_times()


if __name__ == "__main__":
    main()
