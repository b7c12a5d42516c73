"""Time and memory of `fedsift audit` on a made-up CSV file of 50 columns, at two sizes."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import print_row, timed

import fedsift

_BLOCK = 50_000


def write_table(path: Path, rows: int) -> None:
    """44 columns of numbers at full precision, 4 of categories, 10 sites, and 20% wrong labels."""
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 0.35, (5, 44))
    for start in range(0, rows, _BLOCK):
        truth = rng.integers(5, size=_BLOCK)
        table = pd.DataFrame(centres[truth] + rng.normal(size=(_BLOCK, 44))).add_prefix("x")
        table.loc[rng.random(_BLOCK) < 0.05, "x0"] = np.nan
        for number in range(4):
            table[f"kind{number}"] = rng.choice(["north", "south", "east", "west"], _BLOCK)
        shifts = rng.integers(1, 5, _BLOCK) * (rng.random(_BLOCK) < 0.2)
        table = table.assign(site=rng.integers(10, size=_BLOCK), label=(truth + shifts) % 5)
        table.to_csv(path, mode="a", header=not start, index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="KEY=VALUE")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()

    print_row("rows", "file, MB", "rounds", "seconds", "peak GB", "estimated noise", header=True)
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_table(path := Path(folder, "rows.csv"), rows)
            options = "--label", "label", "--site", "site", "--out", f"{folder}/run"
            seconds, peak = timed("audit", str(path), *arguments.settings, *options)
            run = fedsift.load(f"{folder}/run")
            if len(audited := run.audits()) != rows:
                raise SystemExit("Some rows were not audited.")
            figures = rows, path.stat().st_size // 10**6, run.result["rounds"], round(seconds)
            noise = audited["suspicion"].mean()
            print_row(*(f"{n:,}" for n in figures), f"{peak:.2f}", f"{noise:.3f}")


if __name__ == "__main__":
    main()
