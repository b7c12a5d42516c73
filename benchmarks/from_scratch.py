"""Train networks from scratch on noisy images, and compare fedcova-plus with its rivals.

    from_scratch.py run DIR --cases hardest --methods fedcova-plus fedavg --seeds 0 1 2
    from_scratch.py tables
    from_scratch.py plot docs/from-scratch.png

Each run has one core and a folder of its own, so the same command goes on after a stop. DIR has
the Parquet files of cifar10n and faces. Finished runs are recorded in results/from-scratch.jsonl,
from which the tables and the plot are made.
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

RESULTS = Path(__file__).with_name("results") / "from-scratch.jsonl"
PAPERS_ACCURACY = 64.99  # of FedCova on the hardest cell, with ResNet-18 for 500 rounds

SITES = {"sites.count": 20, "sites.partition": "bernoulli-dirichlet", "rounds": 30}
SYMMETRIC = {"noise.kind": "symmetric", "noise.sites": 0.8, "noise.rate": 0.7}
ASYMMETRIC = {"noise.kind": "asymmetric", "noise.sites": 0.6, "noise.rate": 0.7}
# The paper's optimiser, augmentation and rounds, on few enough rows for resnet6 to memorise. As in
# the paper, a site takes four steps a round. Scoring takes 2,000 other training images. The images
# have half their side, so that 500 rounds take minutes.
PAPERS_OPTIMISER = {
    **{key: value for key, value in PUBLISHED_FEDCOVA.items() if key.startswith("trainer.")},
    **{"data.limit": 5000, "sites.count": 10, "trainer.batch-size": 125, "rounds": 500},
    **{"data.image-size": 16, "model.name": "resnet6", "trainer.crop-padding": 2},
    "data.test-fraction": 0.04,
}
LONGER = {"rounds": 120, "trainer.crop-padding": 4, "trainer.weight-decay": 0.01}
SMALLER = {"data.limit": 20_000, "sites.count": 10, "rounds": 15}


def images(data: Path, name: str, label: str, truth: str) -> dict:
    files = {
        "data.path": f"{data}/{name}/train-*.parquet",
        "data.test": f"{data}/{name}/test.parquet",
    }
    return SITES | files | {"data.label": label, "data.true-label": truth}


def cases(data: Path) -> dict[str, dict]:
    cifar = images(data, "cifar10n", "clean_label", "clean_label")
    del cifar["data.true-label"]
    without_test_file = {key: value for key, value in cifar.items() if key != "data.test"}
    return {
        "hardest": cifar | SYMMETRIC,
        "asymmetric": cifar | ASYMMETRIC,
        "clean": cifar,
        "worst-answers": images(data, "cifar10n", "worse_label", "clean_label"),
        "smaller": cifar | SYMMETRIC | SMALLER,
        "faces": images(data, "faces", "fer_label", "ferplus_label") | SMALLER,
        "fashion": SITES | SYMMETRIC | SMALLER | {"data.name": "fashion-mnist"},
        "longer": cifar | SYMMETRIC | LONGER,
        "papers-optimiser": without_test_file | SYMMETRIC | PAPERS_OPTIMISER,
    }


PLUS = {"strategy.name": "fedcova-plus"}
PARTS = "corrector", "common-target", "tilt", "covariances", "external", "memory", "weighting"
STRATEGIES = "fedcova", "sift", "fedavg", "fedavgm", "fedcorr", "fednoro", "rofl", "fedned", "fedgr"
TRAINERS = "gce", "sce", "mixup", "coteaching"
CORRECTOR_KEYS = "guard", "external", "sample"
METHODS = {
    "fedcova-plus": PLUS,
    **{name: {"strategy.name": name} for name in STRATEGIES},
    **{name: {"strategy.name": "fedavg", "trainer.name": name} for name in TRAINERS},
    # The published temperature suits 128 features, which a batch of 125 rows cannot fill.
    "fedcova-as-published": {"strategy.name": "fedcova", "model.hidden": 512}
    | {f"strategy.{key}": PUBLISHED_FEDCOVA[f"strategy.{key}"] for key in CORRECTOR_KEYS},
    **{f"no-{part}": PLUS | {f"strategy.{part}": False} for part in PARTS},
    "no-server-momentum": PLUS | {"strategy.server-momentum": 0},
}


def run(settings: dict, out: Path) -> None:
    fedsift.run(settings, engine="local", out=out, resume=True)


def figures_of(folder: Path) -> dict:
    """Return a finished run's figures, with its accuracy and the minutes so far at each round."""
    result = json.loads((folder / "result.json").read_text())
    rounds = pd.read_json(folder / "metrics.jsonl", lines=True).dropna(subset="accuracy")
    labels = result.get("labels", {})
    case, method, seed = folder.parts[-3:]
    return {
        "case": case,
        "method": method,
        "seed": int(seed),
        "accuracy": 100 * result["accuracy"],
        "wrong before": 100 * labels.get("wrong_before", np.nan),
        "wrong in training": 100 * labels.get("wrong_in_training", np.nan),
        "AUROC": result.get("audit", {}).get("auroc"),
        "minutes": result["seconds"]["total"] / 60,
        "minutes by round": (rounds["seconds"].cumsum() / 60).round(2).tolist(),
        "accuracy by round": (100 * rounds["accuracy"]).round(1).tolist(),
    }


def recorded() -> pd.DataFrame:
    return pd.read_json(RESULTS, lines=True)


def record(runs: Path) -> None:
    """Add the finished runs to the results, each in place of an earlier one of its kind."""
    finished = pd.DataFrame(figures_of(path.parent) for path in runs.glob("*/*/*/result.json"))
    keys = ["case", "method", "seed"]
    results = pd.concat([recorded(), finished]).drop_duplicates(keys, keep="last")
    results.sort_values(keys).to_json(RESULTS, orient="records", lines=True, double_precision=4)


def minutes_to_papers_accuracy(run: pd.Series) -> float:
    curve = zip(run["minutes by round"], run["accuracy by round"], strict=True)
    return next((minutes for minutes, accuracy in curve if accuracy >= PAPERS_ACCURACY), np.nan)


def tables() -> None:
    results = recorded()
    results["to 64.99"] = results.apply(minutes_to_papers_accuracy, axis=1)
    columns = "accuracy", "wrong before", "wrong in training", "AUROC", "minutes", "to 64.99"
    digits = dict.fromkeys(columns, 1) | {"AUROC": 3}
    for case, of_case in results.groupby("case"):
        print_row(case, "seeds", *columns, header=True)
        for method, seeds in of_case.groupby("method"):
            figures = (spread(seeds[name].dropna().tolist(), digits[name]) for name in columns)
            print_row(f"`{method}`", str(len(seeds)), *figures)
        print()


def plot(out: Path) -> None:
    """Draw each method's mean over its seeds, on the hardest cell."""
    from matplotlib import pyplot as plt

    hardest = recorded().query("case == 'hardest' and not method.str.startswith('no-')")
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    axes.set_prop_cycle(
        color=plt.get_cmap("tab20").colors[::2] + plt.get_cmap("tab20").colors[1::2]
    )
    ranked = hardest.groupby("method")["accuracy"].mean().sort_values(ascending=False)
    for method, accuracy in ranked.items():
        seeds = hardest[hardest["method"] == method]
        curve = [np.mean(seeds[f"{axis} by round"].tolist(), 0) for axis in ("minutes", "accuracy")]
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
        tables()
    elif not given.path:
        parser.error(f"{given.command} needs a path")
    elif given.command == "plot":
        plot(given.path)
    else:
        settings = cases(given.path.resolve())
        joblib.Parallel(given.jobs)(
            joblib.delayed(run)(
                settings[case] | METHODS[method] | {"seed": seed},
                given.runs / case / method / str(seed),
            )
            for seed, case, method in product(given.seeds, given.cases, given.methods)
        )
        record(given.runs)


if __name__ == "__main__":
    main()
