"""Digits at nine sites with three kinds of imperfect label, as the files that a user would have."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

KINDS = ("noisy", "candidates", "sparse")


def write_mixed(folder: Path, seed: int) -> None:
    """Write all.csv, test.csv, and noisy.csv, which has only the sites with single labels."""
    rng = np.random.default_rng(seed)
    pixels, truth = load_digits(return_X_y=True)
    count = len(truth)
    sites = rng.integers(9, size=count)
    flipped = np.where(rng.random(count) < 0.3, (truth + rng.integers(1, 10, count)) % 10, truth)
    sets = np.eye(10, dtype=bool)[truth] | (rng.random((count, 10)) < 0.3)
    labels = {
        "noisy": flipped.astype(str),
        "candidates": ["|".join(map(str, np.flatnonzero(held))) for held in sets],
        "sparse": np.where(rng.random(count) < 0.1, truth.astype(str), ""),
    }
    table = pd.DataFrame(pixels).add_prefix("pixel ").assign(true=truth)
    table["site"] = [f"{KINDS[site // 3]}-{site % 3}" for site in sites]
    table["label"] = np.choose(sites // 3, [labels[kind] for kind in KINDS])
    tested = np.random.default_rng(0).permutation(count) < count // 5  # the same for every seed
    table[tested].to_csv(folder / "test.csv", index=False)
    table[~tested].to_csv(folder / "all.csv", index=False)
    table[~tested & (sites < 3)].to_csv(folder / "noisy.csv", index=False)
