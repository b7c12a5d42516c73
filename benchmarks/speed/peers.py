"""The same FedAvg work in fedsift, stock Flower and pfl-research, and as bare PyTorch steps.

Fails unless their final accuracies agree. Needs the `benchmarks` extra.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

from harness import print_row, spread, watched  # noqa: E402
from loads import export, loads  # noqa: E402

RUNNERS = {"fedsift": "on_fedsift", "Flower": "on_flower", "pfl": "on_pfl", "floor": "floor"}
AGREEMENT = 0.02  # of the mean accuracies; each simulator shuffles in its own way


def run(runner: str, folder: Path, cores: int, memory: bool = False) -> dict[str, float]:
    """Looking at the memory takes time, so a run measures either that or its seconds."""
    launcher = [
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--nproc-per-node={cores}",
    ]
    command = [
        sys.executable,
        *launcher * (runner == "pfl"),
        HERE / f"{RUNNERS[runner]}.py",
        folder,
    ]
    started = time.time()
    whole, peak = watched(command, memory)
    report = json.loads((folder / "report.json").read_text())
    first, *later = report["ends"]
    each = (later[-1] - first) / len(later)
    figures = {"start": first - each - started, "round": each, "whole": whole, "peak": peak}
    return figures | {"accuracy": report["accuracy"]}


def compare(name: str, settings: dict, runners: list[str], repeats: int) -> bool:
    """Print a load's rows, and say whether the accuracies agree."""
    runs, cores = {runner: [] for runner in runners}, settings["workers"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        export(settings | {"rounds": 2}, folder)
        peaks = {runner: run(runner, folder, cores, memory=True)["peak"] for runner in runners}
        for seed in range(repeats):
            export(settings | {"seed": seed}, folder)
            turn = seed % len(runners)
            for runner in runners[turn:] + runners[:turn]:
                runs[runner].append(run(runner, folder, cores))
    for runner, done in runs.items():
        column = {key: [each[key] for each in done] for key in done[0]}
        ratios = [a["round"] / b["round"] for a, b in zip(done, runs[runners[0]], strict=True)]
        print_row(
            *(name, runner, spread(column["round"]), spread(ratios, 2)),
            *(spread(column[key], 1) for key in ("start", "whole")),
            *(f"{peaks[runner]:.2f}", spread(column["accuracy"])),
        )
    means = [statistics.fmean(each["accuracy"] for each in done) for done in runs.values()]
    return max(means) - min(means) <= AGREEMENT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds cifar10n")
    parser.add_argument("--loads", nargs="+", choices=loads(Path()), default=list(loads(Path())))
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--precision", choices=("full", "mixed"), default="full", help="for all")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    os.environ |= {"PYTHONPATH": str(HERE), "FLWR_TELEMETRY_ENABLED": "0"}
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if hasattr(os, "sched_setaffinity"):  # children inherit it
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: given.cores])

    heads = ("s a round", f"÷ {given.runners[0]}", "start-up s", "whole s", "peak GB", "accuracy")
    print_row("load", "", *heads, header=True)
    common = {"workers": given.cores, "precision": given.precision, "seed": 0}
    settings = {name: loads(given.data.resolve())[name] | common for name in given.loads}
    apart = [n for n in settings if not compare(n, settings[n], given.runners, given.repeats)]
    if apart:
        raise SystemExit(f"The accuracies differ by more than {AGREEMENT}: {', '.join(apart)}.")


if __name__ == "__main__":
    main()
