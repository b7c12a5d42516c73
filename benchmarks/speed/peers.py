"""Time the same FedAvg work in fedsift, stock Flower and pfl-research, and as bare PyTorch steps.

It fails unless their final accuracies agree. pfl needs an older dp-accounting than fedsift does,
so it is installed into a folder of its own, which PFL_FOLDER can name:

    pip install --target build/pfl pfl==0.6.0 'mpmath<1.4'
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.harness import (
    ROOT,
    Cost,
    Table,
    add_only,
    argument_parser,
    limit_cores,
    percent,
    spread,
    time_command,
)
from benchmarks.speed.loads import TITLES, export, loads

RUNNERS = {"fedsift": "on_fedsift", "Flower": "on_flower", "pfl": "on_pfl", "floor": "floor"}
MAX_ACCURACY_GAP = 0.02  # between the runners' means; each shuffles in its own way
PFL = Path(os.environ.get("PFL_FOLDER", ROOT / "build/pfl")).resolve()


def run(runner: str, folder: Path, cores: int, watch_memory: bool) -> Cost:
    """Let a runner do the work in the folder, in a new process."""
    launcher = []
    import_paths = [ROOT]
    if runner == "pfl":
        launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
        launcher.append(f"--nproc-per-node={cores}")
        import_paths.append(PFL)
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, import_paths)),
        "FLWR_TELEMETRY_ENABLED": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    command = [sys.executable, *launcher, "-m", f"benchmarks.speed.{RUNNERS[runner]}", folder]
    return time_command(command, watch_memory, environment)


def timed_run(runner: str, folder: Path, cores: int) -> dict:
    """Return a run's seconds for a round and in all, and its accuracy."""
    cost = run(runner, folder, cores, watch_memory=False)
    report = json.loads((folder / "report.json").read_text())
    # fedsift scores a round beside the next one, so the last round is unlike the others.
    first_end, *later_ends, _ = report["ends"]
    return {
        "runner": runner,
        "round": (later_ends[-1] - first_end) / len(later_ends),
        "whole": cost.seconds,
        "accuracy": report["accuracy"],
    }


def compare(title: str, settings: dict, runners: list[str], repeats: int, table: Table) -> bool:
    """Add a load's rows to the table, and return whether the accuracies agree."""
    cores = settings["workers"]
    runs = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # Watching the memory takes time, so it has short runs of its own.
        export(settings | {"seed": 0, "rounds": 3}, folder)
        peaks = {name: run(name, folder, cores, watch_memory=True).peak_gb for name in runners}
        for seed in range(repeats):
            export(settings | {"seed": seed}, folder)
            first = seed * len(runners) // repeats  # the runners take turns at going first
            for runner in runners[first:] + runners[:first]:
                runs.append(timed_run(runner, folder, cores))

    by_runner = pd.DataFrame(runs).groupby("runner", sort=False)
    for runner, figures in by_runner:
        round_digits = 1 if figures["round"].mean() > 10 else 3
        table.add(
            title,
            runner,
            spread(figures["round"], round_digits),
            spread(figures["whole"], 0),
            f"{peaks[runner]:.2f}",
            percent(figures["accuracy"]),
        )
    accuracies = by_runner["accuracy"].mean()
    return accuracies.max() - accuracies.min() <= MAX_ACCURACY_GAP


def main() -> None:
    """Measure the table `peers`."""
    parser = argument_parser(__doc__, data="cifar10n/")
    add_only(parser, TITLES)
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--precision", choices=["full", "mixed"], default="full")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if "pfl" in arguments.runners and not (PFL / "pfl").is_dir():
        raise SystemExit(f"First: pip install --target {PFL} pfl==0.6.0 'mpmath<1.4'")
    limit_cores(arguments.cores)

    columns = ["load", "", "s a round", "whole s", "peak GB", "accuracy, %"]
    table = Table("peers", columns, title_columns=2)
    common = {"workers": arguments.cores, "precision": arguments.precision}
    disagreeing = []
    for name in arguments.only:
        runners = arguments.runners
        if name == "cnn":  # after its four rounds, the floor's accuracy can miss the others'
            runners = [runner for runner in runners if runner != "floor"]
        settings = loads(arguments.data)[name] | common
        if not compare(TITLES[name], settings, runners, arguments.repeats, table):
            disagreeing.append(name)
    if disagreeing:
        names = ", ".join(disagreeing)
        raise SystemExit(f"The accuracies differ by more than {MAX_ACCURACY_GAP}: {names}.")
