"""sift on real human mistakes: beside every strategy and pooled cleanlab, and on clean labels."""

import argparse
import shutil
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
from harness import print_row, run_here, spread, timed
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler

import fedsift
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.core.evidence import NO_LABEL, single_labels
from fedsift.sim.simulation import simulate
from fedsift.store.run_folder import RunFolder

SWEEP = Path(__file__).parents[1] / "examples/sweeps/human-noise.toml"
PLAN = tomllib.loads(SWEEP.read_text())
FILES, OUT = Path("runs/human-data"), Path("runs/human-noise")
SEEDS = PLAN["seeds"]
REFERENCES = ["clean", "pooled"]
PENALTIES = [1e-4, 1e-3, 1e-2, 1e-1]  # scikit-learn's C
SIFT = PLAN["variants"]["sift"]


def lay_out(data: Path) -> None:
    """Put the files where the sweep names them. The music answers get their true genres."""
    for name in ("cifar10n", "faces"):
        shutil.copytree(
            data / name, FILES / name, copy_function=shutil.copyfile, dirs_exist_ok=True
        )
    answers, gold, test = (
        pd.read_csv(data / f"crowd/music_genre_{name}.csv", index_col="id").copy()
        for name in ("mturk", "gold", "test")
    )
    answers["genre"] = gold["class"][answers.index].to_numpy()
    # The id spells out the genre, so it is left behind.
    answers.to_csv(FILES / "music-answers.csv", index=False)
    test.assign(genre=test["class"]).to_csv(FILES / "music-test.csv", index=False)


def settings_of(case: str, *more: dict) -> dict:
    return gather(PLAN["base"], PLAN["cases"][case], *more)


def swept(overrides: list[str]) -> pd.DataFrame:
    runs = fedsift.sweep(SWEEP, *overrides, out=OUT, progress=True)
    return runs.set_index(["method", "condition"]).sort_index()


def compare(overrides: list[str]) -> None:
    """Run the sweep. Print accuracy beside the best rival, and every method's mean."""
    runs = swept(overrides)
    percent = 100 * runs["accuracy"]
    means = percent.groupby(["method", "condition"]).mean().unstack()
    shown = ["sift", "fedcova", "fedavg", "clean"]
    print_row("", *(f"`{name}`" for name in shown), "best other", header=True)
    for case in PLAN["cases"]:
        best = means[case].drop(["sift", *REFERENCES]).idxmax()
        *cells, last = (spread(list(percent[[(name, case)]]), 1) for name in [*shown, best])
        print_row(case, *cells, f"{last}, `{best}`")
    print()
    for name, mean in means.mean(axis=1).sort_values(ascending=False).items():
        print(f"`{name}` {mean:.1f}", end=", ")


def pooled_cleanlab(settings: dict) -> list[float]:
    """Return AUROC and average precision, from the rows that the sites train on, all together.

    The learner's penalty is the one whose five-fold probabilities best predict the given labels.
    """
    from cleanlab.rank import get_label_quality_scores

    simulation = simulate(parse(settings))
    sites = simulation.sites.values()
    assert not any(site.held for site in sites)  # test rows would be trained on
    rows = np.concatenate([site.features.reshape(len(site.features), -1) for site in sites])
    rows = StandardScaler().fit_transform(rows.astype(np.float32))
    labels = np.concatenate([single_labels(site.evidence) for site in sites])
    truth = np.concatenate([simulation.scorer.truths[site.name].labels for site in sites])
    classes, labels_seen = np.unique(labels, return_inverse=True)
    tried = np.zeros((len(PENALTIES), len(rows), len(classes)))
    for train, test in KFold(5, shuffle=True, random_state=settings["seed"]).split(rows):
        learner = LogisticRegression(max_iter=1000, warm_start=True)
        for place, penalty in enumerate(PENALTIES):
            learner.set_params(C=penalty).fit(rows[train], labels_seen[train])
            tried[place, test] = learner.predict_proba(rows[test])
    tried /= tried.sum(-1, keepdims=True)  # which 32 bits leave a little off
    best = min(tried, key=lambda probabilities: log_loss(labels_seen, probabilities))
    known = truth != NO_LABEL
    wrong, suspicion = (labels != truth)[known], -get_label_quality_scores(labels_seen, best)[known]
    return [roc_auc_score(wrong, suspicion), average_precision_score(wrong, suspicion)]


def audits(overrides: list[str]) -> None:
    """Print sift's audit in the sweep, beside pooled cleanlab's."""
    runs = swept(overrides)
    titles = "AUROC", "cleanlab's", "average precision", "cleanlab's"
    print_row("", *titles, "wrong before", "wrong after", "relabels right", header=True)
    for case in PLAN["cases"]:
        figures = []
        for _, run in runs.loc["sift", case].iterrows():
            settings = settings_of(case, SIFT, *overrides, {"seed": run["seed"]})
            auroc, precision = pooled_cleanlab(settings)
            figures.append([run["audit.auroc"], auroc, run["audit.average_precision"], precision])
            figures[-1] += [run["labels.wrong_before"], run["labels.wrong_after"]]
            figures[-1] += [relabels_right(OUT / run["folder"], settings)]
        print_row(case, *map(spread, zip(*figures, strict=True)))


def relabels_right(folder: Path, settings: dict) -> float | None:
    simulation = simulate(parse(settings))
    folder_of = RunFolder(folder, list(simulation.sites)).site
    rows = simulation.scorer.outcome(folder_of, *simulation.sites)
    marked = rows[(rows["final"] != rows["given"]) & (rows["true"] != NO_LABEL)]
    return (marked["final"] == marked["true"]).mean() if len(marked) else None


def clean(overrides: list[str]) -> None:
    """Give sift the true labels, beside FedAvg with the same."""
    runs = swept(overrides)
    print_row("", "`sift`", "`clean`", "marked `relabel`", header=True)
    for case in PLAN["cases"]:
        settings = settings_of(case, SIFT, *overrides)
        if "data.true-label" in settings:
            if "aggre" in case or "faces" in case:
                continue
            settings["data.label"] = settings["data.true-label"]
        else:
            settings["noise.rate"] = 0
        results = [run_here(settings, {"seed": seed}) for seed in SEEDS]
        accuracies = [100 * result["accuracy"] for result in results]
        line = list(100 * runs["accuracy"]["clean", case])
        marked = [100 * result["labels"]["wrong_after"] for result in results]
        print_row(case, spread(accuracies, 1), spread(line, 1), spread(marked, 2))


def whole(overrides: list[str]) -> None:
    """Time the command on all 50,000 rows of CIFAR-10N, once their features are cached."""
    titles = "accuracy", "wrong after", "AUROC", "relabels right", "seconds"
    print_row("", *titles, header=True)
    for name in ("sift", "clean"):
        figures = []
        for seed in SEEDS:
            own = {"strategy.name": name, "data.limit": 50000, "seed": seed}
            settings = settings_of("CIFAR-10N worse, IID", own, *overrides)
            with tempfile.TemporaryDirectory() as out:
                seconds, _ = timed("run", *(f"{k}={v}" for k, v in settings.items()), "--out", out)
                result = fedsift.load(out).result
                audit = [result["labels"]["wrong_after"], result["audit"].get("auroc")]
                audit += [relabels_right(Path(out), settings)]
            figures.append(
                [result["accuracy"], *(audit if name == "sift" else [None] * 3), seconds]
            )
        *shares, times = zip(*figures, strict=True)
        print_row(f"`{name}`", *map(spread, shares), spread(times, 0))


def main() -> None:
    suites = {suite.__name__: suite for suite in (compare, audits, clean, whole)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--data", type=Path, required=True, help="has cifar10n/, faces/ and crowd/")
    arguments = parser.parse_intermixed_args()
    lay_out(arguments.data)
    suites[arguments.suite](arguments.overrides)


if __name__ == "__main__":
    main()
