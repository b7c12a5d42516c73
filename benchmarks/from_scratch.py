"""Train networks from scratch on noisy images, and compare fedcova-plus with its rivals.

Each run has one core and a folder of its own, so the same command goes on after a stop. Finished
runs are recorded in results/from-scratch.jsonl, from which the tables and the plot are made.
"""

import json
from itertools import product
from pathlib import Path

import joblib
import numpy as np
import pandas as pd

import fedsift
from benchmarks.harness import RESULTS, Table, argument_parser, origin, spread, work_folder
from fedsift.config.strategies import PUBLISHED_FEDCOVA

RECORDS = RESULTS / "from-scratch.jsonl"
# For the captions. Each row of a table gives its own case, method and number of seeds.
COMMAND = "python -m benchmarks from-scratch --data DIR --cases CASE --methods METHOD --seeds N"
PAPERS_ACCURACY = 64.99  # of FedCova on the hardest cell, with ResNet-18 for 500 rounds

SITES = {"sites.count": 20, "sites.partition": "bernoulli-dirichlet", "rounds": 30}
SYMMETRIC = {"noise.kind": "symmetric", "noise.sites": 0.8, "noise.rate": 0.7}
ASYMMETRIC = {"noise.kind": "asymmetric", "noise.sites": 0.6, "noise.rate": 0.7}
# Few enough rows for resnet6 to memorise, at half their side, so that 500 rounds take minutes.
# Scoring takes 2,000 other training images.
TINY = {
    "data.limit": 5000,
    "data.image-size": 16,
    "data.test-fraction": 0.04,
    "sites.count": 10,
    "model.name": "resnet6",
}
# The paper's optimiser, augmentation and rounds. As there, a site takes four steps a round.
PAPERS_OPTIMISER = {
    **{key: value for key, value in PUBLISHED_FEDCOVA.items() if key.startswith("trainer.")},
    **{"trainer.batch-size": 125, "trainer.crop-padding": 2, "rounds": 500},
}
LONGER = {"rounds": 120, "trainer.crop-padding": 4, "trainer.weight-decay": 0.01}
SMALLER = {"data.limit": 20_000, "sites.count": 10, "rounds": 15}


def images(data: Path, name: str, label: str, truth: str) -> dict:
    """Return the settings of a set of Parquet files, with these columns as label and truth."""
    files = {
        "data.path": f"{data}/{name}/train-*.parquet",
        "data.test": f"{data}/{name}/test.parquet",
    }
    return SITES | files | {"data.label": label, "data.true-label": truth}


def cases(data: Path) -> dict[str, dict]:
    """Return each case's settings, by its name."""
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
        "tiny": without_test_file | SYMMETRIC | TINY,
        "papers-optimiser": without_test_file | SYMMETRIC | TINY | PAPERS_OPTIMISER,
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
    """Make one run on one core, or go on with it."""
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
    """Return the recorded runs, one to a row."""
    return pd.read_json(RECORDS, lines=True, dtype={"commit": str})


def record(runs: Path) -> None:
    """Record the finished runs, each in place of an earlier one of its case, method and seed."""
    folders = [path.parent for path in runs.glob("*/*/*/result.json")]
    commit_and_processor = origin()
    del commit_and_processor["command"]  # earlier commands made some of these runs
    finished = pd.DataFrame(figures_of(folder) | commit_and_processor for folder in folders)
    keys = ["case", "method", "seed"]
    records = pd.concat([recorded(), finished]).drop_duplicates(keys, keep="last")
    records.sort_values(keys).to_json(RECORDS, orient="records", lines=True, double_precision=4)


def minutes_to_papers_accuracy(run: pd.Series) -> float:
    """Return when a run first reached the accuracy of FedCova's paper, or NaN if it never did."""
    curve = zip(run["minutes by round"], run["accuracy by round"], strict=True)
    return next((minutes for minutes, accuracy in curve if accuracy >= PAPERS_ACCURACY), np.nan)


def write_table(name: str, runs: pd.DataFrame, titles: list[str], figures: list[str]) -> None:
    """Write a table with a row for each value of the ``titles``, and the spread of the figures."""
    table = Table(name, [*titles, "seeds", *figures], title_columns=len(titles))
    best_first = runs.sort_values(["case", "accuracy"], ascending=[True, False])
    for title, seeds in best_first.groupby(titles, sort=False):
        cells = [spread(seeds[figure], 3 if figure == "AUROC" else 1) for figure in figures]
        measured = {"command": COMMAND, **seeds.iloc[0][["commit", "processor"]]}
        table.add(*(f"`{word}`" for word in title), str(len(seeds)), *cells, measured=measured)


def write_tables() -> None:
    """Write the page's tables from the recorded runs."""
    runs = recorded()
    runs["minutes to 64.99"] = runs.apply(minutes_to_papers_accuracy, axis=1)
    quality = ["accuracy", "wrong in training", "AUROC"]
    figures_by_case = {
        "hardest": [*quality, "minutes", "minutes to 64.99"],
        "smaller": quality,
    }
    for case, figures in figures_by_case.items():
        write_table(f"from-scratch-{case}", runs[runs["case"] == case], ["method"], figures)
    is_tiny = runs["case"].isin(["tiny", "papers-optimiser"])
    write_table("from-scratch-tiny", runs[is_tiny], ["case", "method"], quality[:2])
    others = runs[~is_tiny & ~runs["case"].isin(figures_by_case)]
    write_table("from-scratch-others", others, ["case", "method"], ["wrong before", *quality])


def plot(out: Path) -> None:
    """Draw each method's mean accuracy against minutes in the case `hardest`, without ablations."""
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
        count = "one seed" if len(seeds) == 1 else f"{len(seeds)} seeds"
        axes.plot(*curve, linewidth=width, label=f"{method}, {accuracy:.1f} ({count})")
    axes.axhline(PAPERS_ACCURACY, color="black", linestyle=":", label="FedCova's paper, 64.99")
    axes.set(xlabel="minutes on one core", ylabel="test accuracy, %", xlim=0, ylim=(20, 85))
    figure.suptitle("CIFAR-10 from scratch, at 20 non-IID sites with over 40% wrong labels")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(out, dpi=110)


def main() -> None:
    """Make the runs that the options name, and write the tables and the plot again."""
    parser = argument_parser(__doc__, data="cifar10n/ and faces/", seeds=3)
    parser.add_argument("--cases", nargs="+", choices=cases(Path()), default=["hardest"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["fedcova-plus", "fedavg"])
    parser.add_argument("--jobs", type=int, default=-1, help="runs at once (one for each core)")
    parser.add_argument("--plot", type=Path, help="a file for the plot of the hardest case")
    arguments = parser.parse_args()

    settings = cases(arguments.data)
    runs = work_folder("from-scratch")
    chosen = product(range(arguments.seeds), arguments.cases, arguments.methods)
    joblib.Parallel(arguments.jobs)(
        joblib.delayed(run)(
            settings[case] | METHODS[method] | {"seed": seed}, runs / case / method / str(seed)
        )
        for seed, case, method in chosen
    )
    record(runs)
    write_tables()
    if arguments.plot:
        plot(arguments.plot)
