"""What a review gains. The reviewer is simulated, and answers with the true class.

review.py curves --data DIR [SET...]      accuracy and errors left, by the order of the review
review.py intervals --data DIR [SET...]   how often the interval holds the truth
review.py flags --data DIR                what is flagged and relabelled before any review
"""

import argparse
import json
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import cases
import numpy as np
import pandas as pd
from harness import print_row, spread

import fedsift
from fedsift.core.decisions import UNSURE
from fedsift.reviewing.review import Review

BATCH = 50  # decisions between two presses of the button that learns
STOPS = {"faces": (100, 250, 1000)}
ORDERS = ("ask", "random", "cleanlab")


def at_five_sites(case: str, data: Path, seed: int) -> dict:
    """An annotator's name is left out, so a site holds several answers on some items."""
    settings = cases.CASES[case](data, seed)
    if column := settings.pop("data.site", None):
        settings["data.path"] = settings["data.path"].drop(columns=column)
    return settings | cases.FIVE


def first_images(name: str, label: str, truth: str, data: Path, seed: int) -> dict:
    rows, test = (
        pd.concat(map(pd.read_parquet, sorted(data.glob(f"{name}/{files}"))), ignore_index=True)
        for files in ("train-*", "test*")
    )
    rows = rows[:10_000].assign(label=rows[label], truth=rows[truth])
    test = test[:3000].assign(truth=test[truth])
    rows, test = rows[["image", "label", "truth"]], test[["image", "truth"]]
    rows, test = (t.assign(image=[cell["bytes"] for cell in t["image"]]) for t in (rows, test))
    columns = {
        "data.path": rows,
        "data.test": test,
        "data.label": "label",
        "data.true-label": "truth",
    }
    return columns | cases.FIVE | {"model.backbone": "dinov2-small", "rounds": 30}


SETS = {
    "trec": partial(at_five_sites, "trec, MiniLM"),
    "yoruba": partial(at_five_sites, "yoruba"),
    "weather": partial(at_five_sites, "weather, MiniLM"),
    "music": lambda *given: at_five_sites("music", *given) | {"model.name": "mlp"},
    "faces": partial(first_images, "faces", "fer_label", "ferplus_label"),
    "CIFAR-10N": partial(first_images, "cifar10n", "worse_label", "clean_label"),
}
TABLES = {"mammography": ("mammography", "label"), "adult": ("adult", "income")}
TABLES |= {"credit": ("german_credit", "default")}


def table(name: str, share: float, data: Path, seed: int) -> dict:
    return cases.table(*TABLES[name], data, seed, share)


class Reviewer:
    """Where the truth is unknown, or is no class, the answer is unsure."""

    def __init__(self, folder: Path) -> None:
        self.review = Review(folder)
        classes = pd.Index(self.review.classes)
        truths = (site.cells["truth"].to_pandas().astype(str) for site in self.review.sites)
        self.truths = [classes.get_indexer(truth) for truth in truths]

    def answer(self, rows: pd.DataFrame) -> None:
        for at, places in rows.groupby("at")["place"]:
            truth = self.truths[at][places]
            answers = np.where(truth < 0, UNSURE, truth)
            self.review.sites[at].decide(dict(zip(places, answers, strict=True)))

    def waiting(self) -> pd.DataFrame:
        return self.review.rows().query("decision == ''")

    def still_wrong(self) -> float:
        pairs = zip(self.review.sites, self.truths, strict=True)
        wrong = [(site.site.evidence.argmax(1) != truth)[truth >= 0] for site, truth in pairs]
        return float(np.concatenate(wrong).mean())

    def cleanlab_order(self) -> pd.DataFrame:
        """cleanlab ranks the pooled rows, by the best of four five-fold logistic regressions."""
        from cleanlab.rank import get_label_quality_scores
        from sklearn.linear_model import LogisticRegression
        from sklearn.metrics import log_loss
        from sklearn.model_selection import KFold, cross_val_predict

        judged = [site.stored.grounds.rows for site in self.review.sites]
        rows = np.vstack([(each.inputs - each.centre) / each.length for each in judged])
        labels, folds = (
            np.concatenate([each.labels for each in judged]),
            KFold(5, shuffle=True, random_state=0),
        )
        learners = (LogisticRegression(C=penalty, max_iter=500) for penalty in (0.3, 1, 3, 10))
        tried = [
            cross_val_predict(m, rows, labels, cv=folds, method="predict_proba") for m in learners
        ]
        chances = min(tried, key=lambda each: log_loss(labels, each))
        listed = self.review.rows().sort_index()
        return listed.iloc[get_label_quality_scores(labels, chances).argsort(kind="stable")]


def audited(settings: dict, seed: int, out: Path, decisions: Path | None = None) -> dict:
    more = {"data.decisions": decisions} if decisions else {}
    result = fedsift.audit(**settings | more, seed=seed, engine="local", out=out)
    reviewer, rows = Reviewer(out), fedsift.load(out).audits()
    listed = reviewer.review.rows().sort_index()
    truth = np.array([*result["classes"], ""])[np.concatenate(reviewer.truths)]
    listed = listed.assign(truth=truth).query("truth != '' and decision == ''")
    wrong, flagged = listed["original"] != listed["truth"], listed["action"] != "keep"
    relabelled = listed.query("action == 'relabel'")
    by_class = (listed["action"] == "relabel").groupby(listed["original"]).mean()
    return {
        "accuracy": result["accuracy"],
        "auroc": result["audit"]["auroc"],
        "wrong": result["labels"]["wrong_before"],
        "left": result["labels"]["wrong_after"],
        **result["noise"],
        "relabelled": len(relabelled) / len(rows),
        "right": (relabelled["suggested"] == relabelled["truth"]).mean()
        if len(relabelled)
        else None,
        "of_a_class": by_class.max(),
        "recall": flagged[wrong].mean() if wrong.any() else None,
        "precision": wrong[flagged].mean() if flagged.any() else None,
    }


def curves(name: str, data: Path, seed: int) -> list[dict]:
    """All orders teach alike. Each stop is a whole run, which takes the decisions so far."""
    settings, lines = SETS[name](data, seed), []
    with tempfile.TemporaryDirectory() as scratch:
        first = audited(settings, seed, Path(scratch, "first"))
        clean = audited(settings | {"strategy.name": "clean"}, seed, Path(scratch, "clean"))
        for order in ORDERS:
            folder = shutil.copytree(Path(scratch, "first"), Path(scratch, order))
            reviewer, done = Reviewer(folder), 0
            lines.append({"order": order, "decisions": 0, **first})
            fixed = reviewer.review.rows().sample(frac=1, random_state=seed)
            fixed = reviewer.cleanlab_order() if order == "cleanlab" else fixed
            for stop in STOPS.get(name, (100, 250)):
                for done in range(done, stop, BATCH):  # noqa: B020
                    reviewer.answer(
                        (reviewer.waiting() if order == "ask" else fixed[done:])[:BATCH]
                    )
                    if order == "ask":
                        reviewer.review.learn()
                done = stop
                figures = audited(settings, seed, Path(scratch, f"{order}-{stop}"), folder)
                lines.append({"order": order, "decisions": stop, **figures})
    return [{"set": name, "seed": seed, "clean": clean["accuracy"], **line} for line in lines]


def intervals(name: str, data: Path, seed: int, trials: int) -> list[dict]:
    """The review page's interval at 250 decisions. Each trial has a queue of its own.

    In turns, a trial learns after each 50 decisions, or only at the end.
    """
    make, lines = SETS.get(name, partial(table, name, 0.1)), []
    with tempfile.TemporaryDirectory() as scratch:
        fedsift.audit(**make(data, seed) | {"rounds": 1}, seed=seed, engine="local", out=scratch)
        review = (reviewer := Reviewer(Path(scratch))).review
        files = {
            site.folder.audit_path: site.folder.audit_path.read_bytes() for site in review.sites
        }
        for trial in range(trials):
            for site, (path, content) in zip(review.sites, files.items(), strict=True):
                path.write_bytes(content)
                site.stored = replace(site.stored, seed=1000 * seed + trial)
            review.learn()
            for _ in range(250 // (batch := (BATCH, 250)[trial % 2])):
                reviewer.answer(reviewer.waiting()[:batch])
                review.learn()
            lines.append(
                {"set": name, "batch": batch, "truth": reviewer.still_wrong(), **review.noise()}
            )
    return lines


def flags(name: str, data: Path, seed: int) -> list[dict]:
    lines = []
    for share in (0, 0.1, 0.2):
        with tempfile.TemporaryDirectory() as out:
            figures = audited(table(name, share, data, seed), seed, Path(out))
            lines.append({"set": name, "flipped": share, **figures})
    return lines


def show(lines: pd.DataFrame, by: list[str], columns: list[str]) -> None:
    print_row(*by, *columns, header=True)
    for keys, own in lines.groupby(by, sort=False):
        cells = (spread(own[column].dropna().astype(float).tolist()) for column in columns)
        print_row(*map(str, keys), *cells)


def plot(lines: pd.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure

    sets = lines.groupby("set", sort=False)
    figure = Figure(figsize=(2.5 * len(sets), 5), layout="constrained")
    for column, (name, own) in zip(
        figure.subplots(2, len(sets), squeeze=False).T, sets, strict=True
    ):
        for axes, key in zip(column, ("accuracy", "left"), strict=True):
            for order, curve in own.groupby("order", sort=False):
                stops = curve.groupby("decisions")[key]
                axes.errorbar(
                    stops.mean().index, stops.mean(), stops.std(), label=order, marker="."
                )
            axes.grid(alpha=0.3)
        column[0].axhline(own["clean"].mean(), color="grey", linestyle=":", label="clean labels")
        column[0].set_title(name)
        column[1].set_xlabel("decisions")
    figure.axes[0].set_ylabel("test accuracy")
    figure.axes[len(sets)].set_ylabel("labels left wrong")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["curves", "intervals", "flags"])
    parser.add_argument("sets", nargs="*")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--trials", type=int, default=40, help="for each seed")
    parser.add_argument("--out", type=Path, default=Path("runs/review"), help="keeps what is done")
    given = parser.parse_intermixed_args()
    measure = {
        "curves": curves,
        "intervals": partial(intervals, trials=given.trials),
        "flags": flags,
    }
    given.out.mkdir(parents=True, exist_ok=True)
    found = []
    for name in given.sets or (TABLES if given.what == "flags" else SETS):
        for seed in given.seeds:
            if not (path := given.out / f"{given.what}-{name}-{seed}.json").exists():
                path.write_text(json.dumps(measure[given.what](name, given.data.absolute(), seed)))
            found += json.loads(path.read_text())
    lines = pd.DataFrame(found)
    if given.what == "flags":
        figures = ["estimate", "low", "recall", "precision", "relabelled", "right", "of_a_class"]
        show(lines, ["set", "flipped"], figures)
    elif given.what == "intervals":
        lines["holds"] = lines["truth"].between(lines["low"], lines["high"])
        lines["half width"] = (lines["high"] - lines["low"]) / 2
        lines["error"] = lines["estimate"] - lines["truth"]
        show(lines, ["set", "batch"], ["truth", "holds", "half width", "error"])
    else:
        figures = [
            "accuracy",
            "clean",
            "auroc",
            "left",
            "right",
            "wrong",
            "estimate",
            "low",
            "high",
        ]
        show(lines, ["set", "order", "decisions"], figures)
        plot(lines, given.out / "review.png")


if __name__ == "__main__":
    main()
