"""The model of `fedsift audit` at five sites, beside gradient boosting on all rows pooled.

Both train on the same 70% of a table, and are scored on the true labels of the rest.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from cases import FIVE, flipped
from harness import print_row, spread
from real_tables import TABLES
from sklearn.ensemble import HistGradientBoostingClassifier

import fedsift


def calibration_error(probabilities: pd.DataFrame, truth: pd.Series) -> float:
    """Return the mean gap between confidence and accuracy, over ten equally full bins."""
    right, sure = probabilities.idxmax(axis=1) == truth, probabilities.max(axis=1)
    bins = pd.qcut(sure.rank(method="first"), 10)
    return float((right - sure).groupby(bins, observed=True).mean().abs().mean())


def compare(table: pd.DataFrame, share: float, seed: int, settings: list[str]) -> list[float]:
    """Return both accuracies, both calibration errors, and the rarest class's risk and share."""
    rows = flipped(table, "label", seed, share).sample(frac=1, random_state=seed)
    features = rows.columns[:-2]
    rows = rows.astype(dict.fromkeys(rows[features].select_dtypes(exclude="number"), "category"))
    train, test = rows[: (cut := int(0.7 * len(rows)))], rows[cut:]
    boosting = HistGradientBoostingClassifier(random_state=seed)
    pooled = boosting.fit(train[features], train["label"]).predict_proba(test[features])
    with tempfile.TemporaryDirectory() as out:
        keys = FIVE | {"data.test-fraction": 0, "engine": "local", "seed": seed}
        keys |= dict(setting.split("=") for setting in settings)
        fedsift.audit(train.drop(columns="truth"), label="label", out=out, **keys)
        ours = fedsift.load(out).predict_proba(test[features])
    both = ours, pd.DataFrame(pooled, test.index, boosting.classes_)
    truth, rarest = test["truth"], rows["truth"].value_counts().idxmin()
    figures = [(each.idxmax(axis=1) == truth).mean() for each in both]
    figures += [calibration_error(each, truth) for each in both]
    return [100 * value for value in (*figures, ours[rarest].mean(), (truth == rarest).mean())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--data", type=Path, required=True, help="has tables/")
    parser.add_argument("--flipped", type=float, default=0, help="the share of wrong labels")
    parser.add_argument("--groups", nargs="*", choices=[*TABLES], default=[*TABLES])
    parser.add_argument("--seeds", type=int, default=5, help="how many")
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    columns = ["sift", "boosting", "lead", "calibration: sift", "boosting", "rare risk", "share"]
    print_row("", *columns, header=True)

    def show(name: str, figures: np.ndarray) -> None:
        figures = np.insert(figures, 2, figures[:, 0] - figures[:, 1], axis=1)
        print_row(name, *(spread(column, 1) for column in figures.T.tolist()))

    for group in arguments.groups:
        everything = []
        for name, read in TABLES[group].items():
            table = read(arguments.data)
            everything.append(
                [compare(table, arguments.flipped, s, arguments.settings) for s in seeds]
            )
            show(f"{name}, {len(table):,}", np.array(everything[-1]))
        show(f"mean, {group}", np.mean(everything, axis=0))


if __name__ == "__main__":
    main()
