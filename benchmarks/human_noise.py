"""Compare sift with every other method, and its audit with cleanlab, on people's wrong labels.

accuracy   Run examples/sweeps/human-noise.toml. Every method runs with seed 0. The methods in the
           table, sce, gce and the best of seed 0 run with all seeds.
audit      Run sift alone, and cleanlab on the same rows pooled. It needs the extra `benchmarks`.

The data is first copied to runs/human-data, where the sweep file names it. Finished runs are kept,
so the same command goes on after a stop.
"""

import argparse
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler

import fedsift
from benchmarks.cases import read_music
from benchmarks.harness import ROOT, Table, add_only, argument_parser, percent, spread, work_folder
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.core.evidence import NO_LABEL, single_labels
from fedsift.sim.simulation import Simulation, simulate
from fedsift.store.run_folder import RunFolder

PLAN = tomllib.loads((ROOT / "examples/sweeps/human-noise.toml").read_text("utf-8"))
FILES = Path("runs/human-data")

# The title of each row, and its case in the sweep file.
CASES = {
    "worst, IID": "CIFAR-10N worse, IID",
    "worst": "CIFAR-10N worse, Dirichlet",
    "majority": "CIFAR-10N aggre, Dirichlet",
    "faces, IID": "faces, IID",
    "faces": "faces, Dirichlet",
    "Fashion-MNIST": "Fashion-MNIST, Dirichlet",
    "music": "music",
}
SHOWN_METHODS = ["sift", "fedcova", "fedavg", "clean"]
USUAL_LEADERS = ["sce", "gce"]
RIDGE = "ridge"  # It runs apart, as it takes no other model than its own.
NOT_RIVALS = ["sift", "clean", "pooled"]
INVERSE_PENALTIES = [1e-4, 1e-3, 1e-2, 1e-1]  # scikit-learn's C


def copy_data(data: Path) -> None:
    """Put the files where the sweep names them. The music answers get their true genres."""
    for name in ("cifar10n", "faces"):
        shutil.copytree(
            data / name, FILES / name, copy_function=shutil.copyfile, dirs_exist_ok=True
        )
    for name, rows in zip(("answers", "test"), read_music(data), strict=True):
        rows = rows.rename(columns={"label": "class", "truth": "genre"})
        rows.to_csv(FILES / f"music-{name}.csv", index=False)


def run_methods(case: str, methods: list[str], seeds: int, settings: list[str]) -> pd.DataFrame:
    """Run a part of the sweep. Return its rows of results.csv, with absolute folders."""
    case_settings = gather(PLAN["cases"][case])
    variants = {method: PLAN["variants"][method] for method in methods if method != RIDGE}
    parts = [(case_settings, variants)]
    if RIDGE in methods:
        without_model = {key: value for key, value in case_settings.items() if key != "model.name"}
        parts.append((without_model, {RIDGE: {"strategy.name": RIDGE}}))

    out = work_folder("human-noise") / " ".join([case, *settings])
    results = []
    for part_settings, part_variants in parts:
        plan = {
            "base": PLAN["base"],
            "cases": {case: part_settings},
            "variants": part_variants,
            "seeds": list(range(seeds)),
        }
        results.append(fedsift.sweep(plan, *settings, out=out))
    runs = pd.concat(results, ignore_index=True)
    return runs.assign(folder=[out / folder for folder in runs["folder"]])


def best_rival(runs: pd.DataFrame) -> str:
    """Return the method with the highest mean accuracy, other than sift and the references."""
    rivals = runs[~runs["method"].isin(NOT_RIVALS)]
    return rivals.groupby("method")["accuracy"].mean().idxmax()


def measure_accuracy(arguments: argparse.Namespace) -> None:
    """Measure the table `human-noise`."""
    table = Table("human-noise", ["", *(f"`{name}`" for name in SHOWN_METHODS), "best other"])
    for title in arguments.only:
        first_runs = run_methods(CASES[title], [*PLAN["variants"], RIDGE], 1, arguments.settings)
        methods = [*SHOWN_METHODS, *USUAL_LEADERS, best_rival(first_runs)]
        runs = run_methods(CASES[title], methods, arguments.seeds, arguments.settings)
        cells = runs.groupby("method")["accuracy"].agg(percent)
        best = best_rival(runs)
        table.add(title, *cells[SHOWN_METHODS], f"{cells[best]}, `{best}`")


def cleanlab_auroc(simulation: Simulation) -> float:
    """Return how well cleanlab ranks the wrong labels, with all sites' training rows pooled.

    Its learner is five-fold logistic regression, with the penalty that best predicts the labels.
    """
    from cleanlab.rank import get_label_quality_scores

    sites = simulation.sites.values()
    assert not any(site.held for site in sites)  # test rows would be trained on
    rows = np.concatenate([site.features.reshape(len(site.features), -1) for site in sites])
    rows = StandardScaler().fit_transform(rows.astype(np.float32))
    given = np.concatenate([single_labels(site.evidence) for site in sites])
    truth = np.concatenate([simulation.scorer.truths[site.name].labels for site in sites])
    classes, labels = np.unique(given, return_inverse=True)  # without classes that no label has

    by_penalty = np.zeros((len(INVERSE_PENALTIES), len(rows), len(classes)))
    for train, test in KFold(5, shuffle=True, random_state=simulation.config.seed).split(rows):
        learner = LogisticRegression(max_iter=1000, warm_start=True)
        for index, inverse_penalty in enumerate(INVERSE_PENALTIES):
            learner.set_params(C=inverse_penalty).fit(rows[train], labels[train])
            by_penalty[index, test] = learner.predict_proba(rows[test])
    by_penalty /= by_penalty.sum(-1, keepdims=True)  # 32 bits leave the sums a little off
    probabilities = min(by_penalty, key=lambda candidate: log_loss(labels, candidate))

    suspicion = -get_label_quality_scores(labels, probabilities)
    has_truth = truth != NO_LABEL
    return roc_auc_score((given != truth)[has_truth], suspicion[has_truth])


def relabel_precision(simulation: Simulation, folder: Path) -> float | None:
    """Return the share of right labels among those that a run changed, or None if it did not."""
    folder_of = RunFolder(folder, list(simulation.sites)).site
    rows = simulation.scorer.outcome(folder_of, *simulation.sites)
    changed = rows[(rows["final"] != rows["given"]) & (rows["true"] != NO_LABEL)]
    if changed.empty:
        return None
    return (changed["final"] == changed["true"]).mean()


def measure_audit(arguments: argparse.Namespace) -> None:
    """Measure the table `human-noise-audit`."""
    columns = ["", "AUROC", "cleanlab's", "wrong, %", "`noise.low`, %", "wrong after, %"]
    table = Table("human-noise-audit", [*columns, "relabels right, %"])
    for title in arguments.only:
        case = CASES[title]
        runs = run_methods(case, ["sift"], arguments.seeds, arguments.settings)
        settings = [PLAN["base"], PLAN["cases"][case], PLAN["variants"]["sift"]]
        cleanlab_aurocs = []
        bounds = []
        precisions = []
        for seed, folder in zip(runs["seed"], runs["folder"], strict=True):
            simulation = simulate(parse(gather(*settings, *arguments.settings, {"seed": seed})))
            cleanlab_aurocs.append(cleanlab_auroc(simulation))
            bounds.append(fedsift.load(folder).result["noise"]["low"])
            precisions.append(relabel_precision(simulation, folder))
        table.add(
            title,
            spread(runs["audit.auroc"]),
            spread(cleanlab_aurocs),
            percent(runs["labels.wrong_before"]),
            percent(bounds),
            percent(runs["labels.wrong_after"]),
            percent(precisions),
        )


def main() -> None:
    """Measure the chosen table."""
    parts = {"accuracy": measure_accuracy, "audit": measure_audit}
    parser = argument_parser(__doc__, data="cifar10n/, faces/ and crowd/", seeds=3)
    parser.add_argument("part", choices=parts)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for every run")
    add_only(parser, CASES)
    arguments = parser.parse_intermixed_args()
    copy_data(arguments.data)
    parts[arguments.part](arguments)
