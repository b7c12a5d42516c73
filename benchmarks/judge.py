"""The default audit on every case of cases.py, beside another checkout's, or under privacy.

    python benchmarks/judge.py measure new.jsonl --data DIR [--cases "tables;trec"] [KEY=VALUE ...]
    PYTHONPATH=OTHER_CHECKOUT python benchmarks/judge.py measure old.jsonl --data DIR
    python benchmarks/judge.py compare new.jsonl old.jsonl

With privacy.epsilon, the rows are protected, and a made-up file stands for the public one.
`--alone` audits each site's rows in a run of their own. `--pooled` fits TF-IDF and logistic
regression to all training rows instead.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from cases import CASES, GROUPS
from harness import print_row, run_here, spread
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV

import fedsift
from fedsift.config.implied import with_audit_defaults
from fedsift.config.sources import gather

MADE_UP_ROWS = 300


def audited(settings: dict) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        if "privacy.epsilon" in settings:
            public = made_up(settings, Path(folder))
            settings = settings | {"privacy.unit": "row", "privacy.public": public}
        result = run_here(with_audit_defaults(settings))
    figures = {"acc": result["accuracy"], "auroc": result["audit"]["auroc"]}
    return figures | {"mb": sum(result["bytes"].values()) / 1e6, "ex": result["exchanges"]}


def made_up(settings: dict, folder: Path) -> Path:
    """Draw each column by itself, which keeps its scale but no row. Images are all one."""
    rng, table = np.random.default_rng(0), settings["data.path"]
    if isinstance(table, str):
        table = pd.read_parquet(table.replace("*", "0"))
        table["image"] = [table["image"][0]] * len(table)
    public = pd.DataFrame({c: rng.choice(table[c].to_numpy(), MADE_UP_ROWS) for c in table})
    public[settings["data.label"]] = np.resize(table[settings["data.label"]].unique(), len(public))
    public.to_parquet(folder / "public.parquet")
    return folder / "public.parquet"


def alone(settings: dict) -> dict:
    """Return the AUROC over all rows, of which each site has judged its own."""
    table, column = settings["data.path"], settings.get("data.site")
    drawn = np.random.default_rng(settings["seed"]).integers(5, size=len(table))
    own = {"data.site": None, "sites.count": 1, "sites.partition": "iid", "rounds": 1}
    wrong, suspicion = [], []
    for _, rows in table.groupby(table[column] if column else drawn):
        rows = rows.drop(columns=column or []).reset_index(drop=True)
        with tempfile.TemporaryDirectory() as out:
            fedsift.run(with_audit_defaults(gather(settings, own, {"data.path": rows})), out=out)
            audit = fedsift.load(out).audits()
        wrong += list((rows["label"] != rows["truth"])[audit["row"]])
        suspicion += list(audit["suspicion"])
    return {"auroc": roc_auc_score(wrong, suspicion)}


def pooled(settings: dict) -> dict:
    """The penalty is chosen by cross-validation on the given labels."""
    train, test, words = settings["data.path"], settings["data.test"], TfidfVectorizer()
    model = GridSearchCV(LogisticRegression(max_iter=300), {"C": [1, 3, 10]}, cv=3)
    model.fit(words.fit_transform(train["text"]), train["label"])
    return {"acc": model.score(words.transform(test["text"]), test["truth"])}


def measure(given: argparse.Namespace, words: list[str]) -> None:
    how = alone if given.alone else pooled if given.pooled else audited
    for name in [n for part in given.cases.split(";") for n in GROUPS.get(part, [part])]:
        for seed in range(given.seeds):
            settings = gather(CASES[name](given.data, seed), {"seed": seed}, *words)
            with given.files[0].open("a") as file:
                print(json.dumps({"case": name, "seed": seed} | how(settings)), file=file)


def compare(new: Path, old: Path) -> None:
    """Give the first file's figures, and their paired differences from the second's."""
    first, second = (pd.read_json(p, lines=True).set_index(["case", "seed"]) for p in (new, old))
    first, gains = first.reindex(columns=["auroc", "acc", "mb"]), first - second
    print_row("", "AUROC", "change", "accuracy", "change", "MB", "before", header=True)
    for name, runs in first.groupby("case", sort=False):
        own, before = gains.loc[runs.index], second.reindex(runs.index, columns=["mb"])["mb"]
        columns = runs["auroc"], own["auroc"], 100 * runs["acc"], 100 * own["acc"]
        cells = [spread(list(c.dropna()), n) for c, n in zip(columns, (3, 3, 1, 1), strict=True)]
        print_row(name, *cells, f"{runs['mb'].mean():,.0f}", f"{before.mean():,.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["measure", "compare"])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--cases", default=";".join(GROUPS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--pooled", action="store_true")
    arguments, settings = parser.parse_known_args()
    measure(arguments, settings) if arguments.job == "measure" else compare(*arguments.files)
