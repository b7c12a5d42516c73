"""Time a round of FedAvg on loopback under TLS, in fedsift's deployment and in stock Flower's.

A round is one exchange: the weights go to four sites, each takes one step, and they are averaged.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.deployed import init, up
from benchmarks.harness import Table, add_only, argument_parser, limit_cores, spread
from benchmarks.speed.stock_flower.deployment import time_stock_flower

SITES = 4
ROWS = 64  # at each site, which is one batch
FEATURES = 1000
CLASSES = 2
HIDDEN_WIDTHS = {"0.1MB": 25, "10MB": 2500}  # by the size of the weights
WARM_UP_ROUNDS = 2
SETTINGS = [
    "--label=label",
    "strategy.name=fedavg",
    "model.name=mlp",
    "data.test-fraction=0",
    "audit.judge=model",
]
BASELINE = "stock Flower"


def write_sites(folder: Path) -> list[Path]:
    """Write random rows for each site as CSV files, and again as .npz. Return the former."""
    rng = np.random.default_rng(0)
    files = [folder / f"site-{number}.csv" for number in range(SITES)]
    for file in files:
        rows = rng.standard_normal((ROWS, FEATURES), np.float32)
        labels = np.arange(ROWS) % CLASSES
        pd.DataFrame(rows).add_prefix("x").assign(label=labels).to_csv(file, index=False)
        np.savez(file.with_suffix(".npz"), rows=rows, labels=labels)
    return files


def time_fedsift(files: list[Path], model: str, level: str, rounds: int) -> list[dict]:
    """Return the seconds from one round's line in metrics.jsonl to the next, as a row in a list."""
    last_timed = WARM_UP_ROUNDS + rounds
    settings = [f"model.hidden={HIDDEN_WIDTHS[model]}", f"privacy.level={level}"]
    # A round's line is written during the next, so the last would be unlike the others.
    settings.append(f"rounds={last_timed + 2}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "deployment")
        init(folder, *files, *SETTINGS, *settings)
        with up(folder) as server:
            server.until(lambda: len(server.rounds()) >= WARM_UP_ROUNDS)
            started = time.monotonic()
            first = len(server.rounds())
            server.until(lambda: len(server.rounds()) >= last_timed)
            seconds = time.monotonic() - started
            timed = server.rounds()[first:]
    if any(line["sites"] != SITES for line in timed):
        raise SystemExit(f"Not every site has trained: {timed}")
    return [{"model": model, "runner": f"fedsift, {level}", "seconds": seconds / len(timed)}]


def time_flower(files: list[Path], models: list[str], rounds: int) -> list[dict]:
    """Return the seconds of a round in one of Flower's deployments, for each model and runner."""
    shapes = {
        model: [(FEATURES, HIDDEN_WIDTHS[model]), (HIDDEN_WIDTHS[model], CLASSES)]
        for model in models
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "deployment")
        init(folder, *files, *SETTINGS)
        arrays = [file.with_suffix(".npz") for file in files]
        return time_stock_flower(folder, arrays, shapes, rounds)


def main() -> None:
    """Measure the table `exchanges`."""
    parser = argument_parser(__doc__)
    add_only(parser, HIDDEN_WIDTHS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=10, help="that fedsift is timed for (10)")
    parser.add_argument("--flower-rounds", type=int, default=2, help="the same for Flower (2)")
    arguments = parser.parse_args()
    limit_cores(2)

    timings = []
    with tempfile.TemporaryDirectory() as scratch:
        files = write_sites(Path(scratch))
        runs = [
            partial(time_fedsift, files, model, level, arguments.rounds)
            for model in arguments.only
            for level in ("masked", "open")
        ]
        runs.append(partial(time_flower, files, arguments.only, arguments.flower_rounds))
        for _ in range(arguments.repeats):
            for run in runs:
                timings += run()

    columns = ["weights", "", "s an exchange", "times as fast as stock Flower"]
    table = Table("exchanges", columns, title_columns=2)
    for model, of_model in pd.DataFrame(timings).groupby("model", sort=False):
        by_runner = of_model.groupby("runner", sort=False)["seconds"]
        baseline = by_runner.mean()[BASELINE]
        for runner, seconds in by_runner:
            speed_up = baseline / seconds.mean()
            table.add(model.replace("MB", " MB"), runner, spread(seconds), f"{speed_up:.1f}")
