"""Train networks from scratch on noisy images, and compare fedcova-plus with its rivals.

    from_scratch.py run DIR --cases hardest --methods fedcova-plus fedavg --seeds 0 1 2
    from_scratch.py tables
    from_scratch.py plot docs/from-scratch.png

Each run has one core and a folder of its own, so the same command goes on after a stop. DIR has the
Parquet files of cifar10n and faces.
"""

import argparse
import json
from itertools import product
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from harness import print_row, spread

import fedsift
from fedsift.config.strategies import PUBLISHED_FEDCOVA

PAPERS_ACCURACY = 64.99  # of FedCova on the hardest cell, with ResNet-18 for 500 rounds

SITES = {"sites.count": 20, "sites.partition": "bernoulli-dirichlet", "rounds": 30}
SYMMETRIC = {"noise.kind": "symmetric", "noise.sites": 0.8, "noise.rate": 0.7}
ASYMMETRIC = {"noise.kind": "asymmetric", "noise.sites": 0.6, "noise.rate": 0.7}
# The paper's optimiser and augmentation. A fifth of its rows in a fifth of its batches take as many
# steps, and are few enough for resnet6 to memorise.
PAPERS_OPTIMISER = {
    **{key: value for key, value in PUBLISHED_FEDCOVA.items() if key.startswith("trainer.")},
    **{"data.limit": 10_000, "trainer.batch-size": 125, "rounds": 500},
}


def images(data: Path, name: str, label: str, truth: str) -> dict:
    files = {
        "data.path": f"{data}/{name}/train-*.parquet",
        "data.test": f"{data}/{name}/test.parquet",
    }
    return SITES | files | {"data.label": label, "data.true-label": truth}


def cases(data: Path) -> dict[str, dict]:
    cifar = images(data, "cifar10n", "clean_label", "clean_label")
    del cifar["data.true-label"]
    return {
        "hardest": cifar | SYMMETRIC,
        "asymmetric": cifar | ASYMMETRIC,
        "clean": cifar,
        "worst-answers": images(data, "cifar10n", "worse_label", "clean_label"),
        "faces": images(data, "faces", "fer_label", "ferplus_label"),
        "fashion": SITES | SYMMETRIC | {"data.name": "fashion-mnist", "data.limit": 20_000},
        "smaller": cifar | SYMMETRIC | {"data.limit": 20_000, "sites.count": 10, "rounds": 15},
        "longer": cifar | SYMMETRIC | {"rounds": 120, "trainer.crop-padding": 4},
        "papers-optimiser": cifar | SYMMETRIC | PAPERS_OPTIMISER,
    }


PLUS = {"strategy.name": "fedcova-plus"}
PARTS = "corrector", "common-target", "tilt", "covariances", "external", "memory", "weighting"
STRATEGIES = "fedcova", "sift", "fedavg", "fedavgm", "fedcorr", "fednoro", "rofl", "fedned", "fedgr"
METHODS = {
    "fedcova-plus": PLUS,
    **{name: {"strategy.name": name} for name in STRATEGIES},
    **{name: {"trainer.name": name} for name in ("gce", "sce", "mixup", "coteaching")},
    **{f"no-{part}": PLUS | {f"strategy.{part}": False} for part in PARTS},
    "no-server-momentum": PLUS | {"strategy.server-momentum": 0},
}


def run(settings: dict, out: Path) -> None:
    fedsift.run(settings, engine="local", out=out, resume=True)


def finished(runs: Path) -> pd.DataFrame:
    """Return a row for each finished run, with its curve of accuracy against minutes."""
    rows = []
    for path in sorted(runs.glob("*/*/*/result.json")):
        result = json.loads(path.read_text())
        lines = pd.read_json(path.with_name("metrics.jsonl"), lines=True)
        minutes = lines["seconds"].cumsum().to_numpy() / 60
        accuracy = 100 * lines["accuracy"].to_numpy()
        reached = minutes[accuracy >= PAPERS_ACCURACY]
        labels = result.get("labels", {})
        rows.append(
            {
                "case": path.parts[-4],
                "method": path.parts[-3],
                "accuracy": 100 * result["accuracy"],
                "wrong before": 100 * labels.get("wrong_before", np.nan),
                "wrong in training": 100 * labels.get("wrong_in_training", np.nan),
                "AUROC": result.get("audit", {}).get("auroc"),
                "minutes": result["seconds"]["total"] / 60,
                "to the paper's": reached[0] if len(reached) else None,
                "curve": np.stack([minutes, accuracy]),
            }
        )
    return pd.DataFrame(rows)


def tables(runs: Path) -> None:
    digits = {"accuracy": 1, "wrong before": 1, "wrong in training": 1, "AUROC": 3, "minutes": 1}
    digits["to the paper's"] = 1
    for case, of_case in finished(runs).groupby("case"):
        print_row(case, "seeds", *digits, header=True)
        for method, seeds in of_case.groupby("method"):
            figures = (spread(seeds[name].dropna().tolist(), n) for name, n in digits.items())
            print_row(f"`{method}`", str(len(seeds)), *figures)
        print()


def plot(runs: Path, out: Path) -> None:
    """Draw each method's mean over its seeds, on the hardest cell."""
    from matplotlib import pyplot as plt

    hardest = finished(runs).query("case == 'hardest' and not method.str.startswith('no-')")
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    axes.set_prop_cycle(
        color=plt.get_cmap("tab20").colors[::2] + plt.get_cmap("tab20").colors[1::2]
    )
    ranked = hardest.groupby("method")["accuracy"].mean().sort_values(ascending=False)
    for method, accuracy in ranked.items():
        curve = np.mean(hardest.query("method == @method")["curve"].tolist(), axis=0)
        width = 3 if method == "fedcova-plus" else 1.2
        axes.plot(*curve, linewidth=width, label=f"{method}, {accuracy:.1f}")
    axes.axhline(PAPERS_ACCURACY, color="black", linestyle=":", label="FedCova's paper, 64.99")
    axes.set(xlabel="minutes on one core", ylabel="test accuracy, %", xlim=0, ylim=(20, 85))
    axes.set_title("CIFAR-10 from scratch, at 20 non-IID sites with over 40% wrong labels")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(out, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=("run", "tables", "plot"))
    parser.add_argument("path", type=Path, nargs="?", help="the data's folder, or the plot's file")
    parser.add_argument("--cases", nargs="+", choices=cases(Path()), default=["hardest"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["fedcova-plus", "fedavg"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=-1, help="runs at once; one for each core")
    parser.add_argument("--runs", type=Path, default=Path("runs/from-scratch"))
    given = parser.parse_args()
    if given.command == "tables":
        tables(given.runs)
    elif not given.path:
        parser.error(f"{given.command} needs a path")
    elif given.command == "plot":
        plot(given.runs, given.path)
    else:
        settings = cases(given.path.resolve())
        joblib.Parallel(given.jobs)(
            joblib.delayed(run)(
                settings[case] | METHODS[method] | {"seed": seed},
                given.runs / case / method / str(seed),
            )
            for seed, case, method in product(given.seeds, given.cases, given.methods)
        )


if __name__ == "__main__":
    main()
