"""`fedsift audit` on real tables: as they come, and with flipped labels beside cleanlab."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import print_row, spread, timed
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

import fedsift

FLIPPED = 0.2
LEAST_ANSWERS = 30
COMMANDS = {
    "heart": ("tables/heart/processed.*.data", "--label 14"),
    "penguins": ("tables/penguins_raw.csv", "--label Species --site Island"),
    "credit": ("tables/german_credit.csv", "--label default"),
    "music": ("crowd/music_genre_mturk.csv", "--label class --site annotator"),
}


def tables(data: Path) -> dict[str, pd.DataFrame]:
    """Return each table with the columns `label` and, if it has sites, `site`."""
    hospitals = [
        pd.read_csv(path, names=[*"abcdefghijklm", "label"], na_values="?").assign(site=path.stem)
        for path in sorted(data.glob(COMMANDS["heart"][0]))
    ]
    names = {"Species": "label", "default": "label", "class": "label"}
    names |= {"Island": "site", "annotator": "site"}
    found = {"heart": pd.concat(hospitals, ignore_index=True)}
    for name in ("penguins", "credit", "music"):
        found[name] = pd.read_csv(data / COMMANDS[name][0]).rename(columns=names)
    return found | {"music, true genres": found["music"].assign(label=genres(data))}


def genres(data: Path) -> np.ndarray:
    """Return the truth for each of the music answers."""
    gold = pd.read_csv(data / "crowd/music_genre_gold.csv", index_col="id")["class"]
    return gold[pd.read_csv(data / COMMANDS["music"][0])["id"]].to_numpy()


def as_they_come(data: Path, seeds: range) -> None:
    print_row("", "seconds", "accuracy", "relabel", "review", header=True)
    truth, correlations, right = genres(data), [], []
    for name, (pattern, options) in COMMANDS.items():
        figures = []
        for seed in seeds:
            with tempfile.TemporaryDirectory() as out:
                words = [*map(str, sorted(data.glob(pattern))), *options.split(), f"seed={seed}"]
                seconds, _ = timed("audit", *words, "--out", out)
                run = fedsift.load(out)
                rows = run.audits()
            shares = [(rows["action"] == action).mean() for action in ("relabel", "review")]
            figures.append([seconds, run.result["accuracy"], *shares])
            if name == "music":
                rows["wrong"] = rows["given"] != truth[rows["row"]]
                sites = pd.DataFrame(run.result["sites"]).query(f"rows >= {LEAST_ANSWERS}")
                means = rows.groupby("site")[["suspicion", "wrong"]].mean().loc[sites["name"]]
                correlations.append(spearmanr(means["suspicion"], means["wrong"]).statistic)
                marked = rows[rows["action"] == "relabel"]
                right.append((marked["suggested"] == truth[marked["row"]]).mean())
        seconds, *others = zip(*figures, strict=True)
        print_row(name, spread(seconds, 0), *map(spread, others))
    print(f"\nRank correlation over {len(sites)} annotators: {spread(correlations)}")
    print(f"Right among the music answers marked relabel: {spread(right)}")


def cleanlab_suspicion(table: pd.DataFrame, learner: str, seed: int) -> np.ndarray:
    """Return one minus cleanlab's label quality, from five-fold probabilities."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import KFold
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    labels, classes = pd.factorize(table["label"])
    if len(classes) < 2 or len(table) < 5:  # such a site has nothing to go by
        return np.zeros(len(table))
    unused = ["label", "site", "id", "Individual ID", "Sample Number"]
    scaled = make_pipeline(
        SimpleImputer(add_indicator=True, keep_empty_features=True), StandardScaler()
    )
    features = make_column_transformer(
        (scaled, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(min_frequency=5, sparse_output=False),
    ).fit_transform(table.drop(columns=unused, errors="ignore"))
    model = {
        "logistic": LogisticRegression(max_iter=1000),
        "forest": RandomForestClassifier(min_samples_leaf=3, random_state=seed),
        "boosting": HistGradientBoostingClassifier(max_iter=40, random_state=seed),
    }[learner]
    probabilities = np.zeros((len(table), len(classes)))
    for train, test in KFold(5, shuffle=True, random_state=seed).split(features):
        if len(seen := np.unique(labels[train])) == 1:
            probabilities[test, seen[0]] = 1
        else:
            model.fit(features[train], labels[train])
            probabilities[np.ix_(test, seen)] = model.predict_proba(features[test])
    return 1 - get_label_quality_scores(labels, probabilities)


def flipped(data: Path, seeds: range, learners: list[str]) -> None:
    ways = [f"{way}, {learner}" for way in ("pooled", "alone") for learner in learners]
    print_row("", "fedsift", *ways, "mean suspicion", "relabelled", "of those, right", header=True)
    everything = []
    for name, table in tables(data).items():
        labels, classes = pd.factorize(table["label"].astype(str))
        figures = []
        for seed in seeds:
            rng = np.random.default_rng(seed)
            wrong = rng.permutation(len(table)) < FLIPPED * len(table)
            shifts = rng.integers(1, len(classes), len(table)) * wrong
            noisy = table.assign(label=classes[(labels + shifts) % len(classes)])
            with tempfile.TemporaryDirectory() as out:
                site = "site" if "site" in table else None
                # The judge does not depend on the model, so one round gives the same audit.
                fedsift.audit(noisy, label="label", site=site, seed=seed, rounds=1, out=out)
                rows = fedsift.load(out).audits().set_index("row").sort_index()
            scores = [rows["suspicion"]]
            scores += [cleanlab_suspicion(noisy, learner, seed) for learner in learners]
            for learner in learners:
                scores.append(np.zeros(len(table)))
                for members in rows.groupby("site").indices.values():
                    scores[-1][members] = cleanlab_suspicion(noisy.iloc[members], learner, seed)
            marked = rows["action"] == "relabel"
            right = (rows["suggested"] == classes[labels])[marked].mean() if marked.any() else None
            aurocs = [roc_auc_score(wrong, score) for score in scores]
            figures.append([*aurocs, rows["suspicion"].mean(), marked.mean(), right])
        print_row(name, *map(spread, zip(*figures, strict=True)))
        if name in COMMANDS:
            everything.append([line[: 1 + len(ways)] for line in figures])
    print_row(
        "mean of the first four", *map(spread, np.mean(everything, axis=0).T.tolist()), "", "", ""
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["tables", "flipped"])
    parser.add_argument("--data", type=Path, required=True, help="has tables/ and crowd/")
    parser.add_argument("--seeds", type=int, default=5, help="how many")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--learners", nargs="*", default=["logistic", "forest", "boosting"])
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    if arguments.suite == "tables":
        as_they_come(arguments.data, seeds)
    else:
        flipped(arguments.data, seeds, arguments.learners)


if __name__ == "__main__":
    main()
