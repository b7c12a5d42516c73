"""The same FedAvg work in fedsift, stock Flower and pfl-research, and as bare PyTorch steps.

Where fedsift chooses mixed precision, each runs both with it and without. Fails unless the final
accuracies agree.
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

from harness import keep_to, print_row, spread, watched  # noqa: E402
from loads import export, loads, rewrite  # noqa: E402

RUNNERS = {"fedsift": "on_fedsift", "Flower": "on_flower", "pfl": "on_pfl", "floor": "floor"}
AGREEMENT = 0.02  # of the mean accuracies; each simulator shuffles in its own way
# pfl needs an older dp-accounting than fedsift does, so it has a folder of its own.
PFL = Path(os.environ.get("PFL_FOLDER", HERE.parents[1] / "build/pfl"))
INSTALL = f"pip install --target {PFL} pfl==0.6.0 'mpmath<1.4'"


def run(runner: str, folder: Path, cores: int, memory: bool = False) -> dict[str, float]:
    """Looking at the memory takes time, so a run measures either that or its seconds."""
    torchrun = f"-m torch.distributed.run --master-addr=127.0.0.1 --nproc-per-node={cores}"
    launcher, paths = (torchrun.split(), [HERE, PFL]) if runner == "pfl" else ([], [HERE])
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    started = time.time()
    whole, peak = watched(
        [sys.executable, *launcher, HERE / f"{RUNNERS[runner]}.py", folder], memory
    )
    report = json.loads((folder / "report.json").read_text())
    # fedsift scores a round beside the next one, so the last round is unlike the others.
    first, *later, _ = report["ends"]
    each = (later[-1] - first) / len(later)
    figures = {"start": first - each - started, "round": each, "whole": whole, "peak": peak}
    return figures | {"accuracy": report["accuracy"]}


def compare(name: str, settings: dict, runners: list[str], repeats: int) -> bool:
    """Print a load's rows, and say whether the accuracies agree."""
    runs, peaks, cores = {}, {}, settings["workers"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        chosen = export(settings | {"rounds": 3}, folder)
        for runner in runners:
            peaks[runner, chosen] = run(runner, folder, cores, memory=True)["peak"]
        ways = [(runner, kind) for kind in dict.fromkeys([chosen, "full"]) for runner in runners]
        for seed in range(repeats):
            export(settings | {"seed": seed}, folder)
            turn = seed * len(ways) // repeats
            for runner, precision in ways[turn:] + ways[:turn]:
                rewrite(folder, {"precision": precision})
                runs.setdefault((runner, precision), []).append(run(runner, folder, cores))
    for way, done in runs.items():
        column = {key: [each[key] for each in done] for key in done[0]}
        ratios = [a["round"] / b["round"] for a, b in zip(done, runs[ways[0]], strict=True)]
        print_row(
            *(name, *way, spread(column["round"]), spread(ratios, 2)),
            *(spread(column[key], 0) for key in ("start", "whole")),
            *(spread([peaks.get(way)], 2), spread(column["accuracy"])),
        )
    means = [statistics.fmean(each["accuracy"] for each in done) for done in runs.values()]
    return max(means) - min(means) <= AGREEMENT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds cifar10n")
    parser.add_argument("--loads", nargs="+", choices=loads(Path()), default=list(loads(Path())))
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if "pfl" in given.runners and not (PFL / "pfl").is_dir():
        raise SystemExit(f"First: {INSTALL}")
    os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    keep_to(given.cores)

    heads = ("s a round", "÷ first row", "start-up s", "whole s", "peak GB", "accuracy")
    print_row("load", "", "precision", *heads, header=True)
    common = {"workers": given.cores, "seed": 0}
    settings = {name: loads(given.data.resolve())[name] | common for name in given.loads}
    apart = [n for n in settings if not compare(n, settings[n], given.runners, given.repeats)]
    if apart:
        raise SystemExit(f"The accuracies differ by more than {AGREEMENT}: {', '.join(apart)}.")


if __name__ == "__main__":
    main()
