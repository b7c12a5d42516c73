"""Time single runs with many rows or many sites, and watch their memory.

rows=N     sift on a CSV file of N rows, at 20 sites.
matrix=N   Three rounds of FedAvg at N sites of 50 rows, from a .mat file.
table=N    The same from a CSV file.
fedcova=N  Three rounds of FedCova at N sites of Fashion-MNIST.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow.csv import write_csv
from scipy.io import savemat

from benchmarks.harness import FEDSIFT, Table, add_only, argument_parser, limit_cores, time_command

CASES = [
    *("rows=100000", "rows=1000000"),
    *("matrix=10000", "matrix=100000", "table=10000", "fedcova=10000"),
]
TITLES = {
    "rows": "sift, {:,} rows",
    "matrix": "FedAvg, {:,} sites, .mat file",
    "table": "FedAvg, {:,} sites, CSV file",
    "fedcova": "FedCova, {:,} sites, Fashion-MNIST",
}
CLASSES = 4


def write_table(rows: int, folder: Path) -> Path:
    """Write a CSV file of 20 numbers and a ``label``. Each class is two clusters."""
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 0.6, (2 * CLASSES, 20))
    clusters = rng.integers(len(centres), size=rows)
    numbers = (centres[clusters] + rng.normal(size=(rows, 20))).round(4)
    columns = {f"x{index}": column for index, column in enumerate(numbers.T)}
    path = folder / "rows.csv"
    write_csv(pa.table(columns | {"label": clusters % CLASSES}), path)
    return path


def write_matrix(rows: int, folder: Path) -> Path:
    """Write the same rows as a .mat file."""
    table = pd.read_csv(write_table(rows, folder), dtype="float32")
    truth = np.eye(CLASSES, dtype=np.uint8)[table.pop("label").astype(int)]
    path = folder / "rows.mat"
    savemat(path, {"data": table.to_numpy(), "partial_target": truth, "target": truth})
    return path


def prepare(kind: str, size: int, folder: Path) -> list[str]:
    """Write a case's data into the folder, and return its settings."""
    if kind == "rows":
        sift = ["strategy.name=sift", "sites.count=20", "noise.kind=symmetric"]
        return [f"data.path={write_table(size, folder)}", "data.label=label", *sift]
    sites = [f"sites.count={size}", "sites.partition=iid", "rounds=3"]
    if kind == "fedcova":
        return [*sites, "data.name=fashion-mnist", "model.name=mlp"]
    fedavg = [*sites, "strategy.name=fedavg", "audit.judge=model", "noise.kind=symmetric"]
    rows = size * 50 * 5 // 4  # a fifth are for testing
    if kind == "matrix":
        return [*fedavg, f"data.path={write_matrix(rows, folder)}"]
    return [*fedavg, f"data.path={write_table(rows, folder)}", "data.label=label"]


def measure(case: str, table: Table) -> None:
    """Run a case, such as "rows=100000", and add its row to the table."""
    kind, size = case.split("=")
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        settings = prepare(kind, int(size), Path(scratch))
        cost = time_command([*FEDSIFT, "run", *settings, "--out", out])
        round_seconds = pd.read_json(out / "metrics.jsonl", lines=True)["seconds"]
    table.add(
        TITLES[kind].format(int(size)),
        str(len(round_seconds)),
        f"{round_seconds.median():.2f}",
        f"{cost.seconds:.0f}",
        f"{cost.peak_gb:.2f}",
    )


def main() -> None:
    """Measure the table `large-runs`."""
    parser = argument_parser(__doc__)
    add_only(parser, CASES)
    cases = parser.parse_args().only
    limit_cores(2)
    table = Table("large-runs", ["", "rounds", "median round, s", "whole s", "peak GB"])
    for case in cases:
        measure(case, table)
