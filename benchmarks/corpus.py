"""Check what a default audit claims against the truth, and what each of its rules is worth.

    corpus.py claims --data DIR/corpus [SET...]    beside pooled logistic regression and boosting
    corpus.py claims --further [SET...]            the same on `FURTHER`, at four drawn sites
    corpus.py ablate --data DIR/corpus [SET...]    without each rule in turn

A set is a CSV file with features, `site`, `truth` and `split`. If it has a `label` column, it is
audited as it is. Otherwise it is audited clean, with a tenth of all labels flipped, and with 30%
flipped at its second largest site.
"""

import argparse
import contextlib
import functools
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from harness import print_row, spread
from real_tables import TABLES
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fedsift

FURTHER = TABLES["confirmed on"]
NOT_FEATURES = ["site", "truth", "label", "split"]

_STAGES = "fedsift.auditing.stages"
_TASKS = "fedsift.auditing.tasks"
_SIFT = "fedsift.strategies.sift"
WITHOUT_NETWORK = {f"{_SIFT}.strategy._MIN_CURVE_GAIN": np.inf}

# Each rule, and what to patch so that it does nothing.
AUDIT_RULES = {
    "waves": {f"{_STAGES}.features._MAX_WAVES": 0},
    "the averaged regression": {
        f"{_TASKS}.site_regression.SiteRegression.averaged_outputs": lambda self, weights: (
            0 * self.given_targets()
        )
    },
    "the sites' reliability": {f"{_TASKS}.judge._MIN_RELIABILITY_SPREAD": np.inf},
    "the largest site's own regression": {
        f"{_TASKS}.site_regression.SiteRegression.blend_with_local": lambda self, outputs: outputs
    },
    "each site's noise matrix": {f"{_STAGES}.thresholds.MIN_SHARED_WEIGHT": 1},
    "the shared noise matrix": {
        f"{_STAGES}.thresholds.MIN_SHARED_WEIGHT": 0,
        f"{_STAGES}.thresholds.OVERLAP_ALLOWANCE": np.inf,
    },
    "each site's mix of classes": {f"{_STAGES}.thresholds.MIX_PRIOR_ROWS": 1e6},
    "thinning": {f"{_STAGES}.bounds.UnlikelyClasses.of": classmethod(lambda cls, _, n: cls(n, 0))},
    "the allowances of a site": {
        f"{_STAGES}.bounds.mix_allowances": lambda site, others: np.ones(len(site))
    },
    "the margin of relabels": {f"{_STAGES}.thresholds.RELABEL_MARGIN": 0},
}
MODEL_RULES = {
    "the network": WITHOUT_NETWORK,
    "the noise matrix in training": {
        f"{_SIFT}.labels.unverifiable": lambda labels, _: np.ones(len(labels), bool)  # as given
    },
    "the sites' offsets": {f"{_TASKS}.audit.site_offsets": lambda logits, _: 0 * logits[0]},
}


@dataclass(frozen=True)
class Case:
    """One labelling of one set."""

    name: str
    noise: str
    seed: int
    train: pd.DataFrame  # with the column `label`
    test: pd.DataFrame

    @property
    def wrong(self) -> np.ndarray:
        return (self.train["label"] != self.train["truth"]).to_numpy()


def cases_of(name: str, rows: pd.DataFrame, seed: int) -> Iterator[Case]:
    for column in rows.columns.intersection(["truth", "label"]):
        rows[column] = "class " + rows[column].astype(str).str.lower()  # never a number
    train, test = (rows[rows["split"] == s].reset_index(drop=True) for s in ("train", "test"))
    if "label" in rows:
        yield Case(name, "its own", seed, train, test)
        return

    rng = np.random.default_rng(seed)
    truth, classes = pd.factorize(train["truth"], sort=True)
    other = classes[(truth + rng.integers(1, len(classes), len(train))) % len(classes)]
    at_second_site = train["site"] == train["site"].value_counts().index[1]
    for noise, rate in {"clean": 0, "tenth": 0.1, "one site": 0.3 * at_second_site}.items():
        labels = train["truth"].mask(rng.random(len(train)) < rate, other)
        yield Case(name, noise, seed, train.assign(label=labels), test)


def with_drawn_sites(table: pd.DataFrame) -> pd.DataFrame:
    """Share up to 5,000 rows among four sites with unlike mixes of classes, and split them."""
    rng = np.random.default_rng(0)
    rows = table.sample(frac=1, random_state=0)[:5000].rename(columns={"label": "truth"})
    truth, classes = pd.factorize(rows["truth"])
    site_chances = rng.dirichlet([3] * 4, len(classes)).cumsum(1)[truth]
    sites = (site_chances < rng.random((len(rows), 1))).sum(1)
    split = np.where(np.arange(len(rows)) < 0.6 * len(rows), "train", "test")
    return rows.assign(site=[f"site {number}" for number in sites], split=split)


def quality(probabilities: pd.DataFrame, truth: pd.Series) -> float:
    """Return ROC-AUC for two classes, and accuracy for more."""
    if probabilities.shape[1] == 2:
        return roc_auc_score(truth == probabilities.columns[1], probabilities.iloc[:, 1])
    return float((probabilities.idxmax(axis=1).to_numpy() == truth.to_numpy()).mean())


def audited(case: Case) -> dict:
    """Return the audit's figures. It holds few rows out, as the pooled models hold out none."""
    rows = case.train.drop(columns=["truth", "split"])
    settings = {"seed": case.seed, "engine": "local", "audit.alone": False}
    settings["data.test-fraction"] = 0.02
    with tempfile.TemporaryDirectory() as out:
        result = fedsift.audit(rows, label="label", site="site", out=out, **settings)
        run = fedsift.load(out)
        verdicts = run.audits().set_index("row").sort_index()
        probabilities = run.predict_proba(case.test[rows.columns.drop("label")])

    wrong = case.wrong
    by_site = pd.Series(wrong).groupby(case.train["site"]).mean()
    excesses = [site["noise"]["low"] - by_site[site["name"]] for site in result["sites"]]
    is_right = (verdicts["suggested"] == case.train["truth"])[verdicts["action"] == "relabel"]
    has_many_flips = case.noise in ("tenth", "one site") and len(result["classes"]) >= 5
    return {
        "set": case.name,
        "noise": case.noise,
        "seed": case.seed,
        "model": quality(probabilities, case.test["truth"]),
        "auroc": roc_auc_score(wrong, verdicts["suspicion"]) if wrong.any() else np.nan,
        "excess": max(*excesses, result["noise"]["low"] - wrong.mean()),
        "reach": min(result["noise"]["low"] / wrong.mean(), 1) if has_many_flips else np.nan,
        "right": int(is_right.sum()),
        "spoiled": int((~is_right).sum()),
        "exchanges": result["exchanges"],
    }


def pooled(case: Case) -> dict:
    """Return the best figures of models that see all rows, but are not told the site."""
    features = case.train.drop(columns=NOT_FEATURES)
    if "text" in features:
        encoder = ColumnTransformer([("text", TfidfVectorizer(sublinear_tf=True), "text")])
        models = [LogisticRegression(C=10, max_iter=40)]
    else:
        numbers = features.select_dtypes("number").columns
        filled = SimpleImputer(strategy="median", add_indicator=True)
        one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        scaled = ("numbers", make_pipeline(filled, StandardScaler()), numbers)
        encoder = ColumnTransformer([scaled], remainder=one_hot)
        trees = {"max_iter": 50, "max_leaf_nodes": 15, "l2_regularization": 1, "random_state": 0}
        models = [LogisticRegression(C=0.3), HistGradientBoostingClassifier(**trees)]
    inputs = encoder.fit_transform(features)
    test_inputs = encoder.transform(case.test[features.columns])
    labels, classes = pd.factorize(case.train["label"], sort=True)

    qualities, aurocs = [], []
    for model in models:
        probabilities = model.fit(inputs, labels).predict_proba(test_inputs)
        qualities.append(quality(pd.DataFrame(probabilities, columns=classes), case.test["truth"]))
        if case.wrong.any():
            folds = KFold(4, shuffle=True, random_state=0)
            held_out = cross_val_predict(model, inputs, labels, cv=folds, method="predict_proba")
            aurocs.append(roc_auc_score(case.wrong, -held_out[np.arange(len(labels)), labels]))
    return {"pooled model": max(qualities), "pooled auroc": max(aurocs, default=np.nan)}


def with_failures(lines: list[dict]) -> pd.DataFrame:
    """Mark a bound that is over a point too high, and relabels of which a tenth are wrong."""
    table = pd.DataFrame(lines)
    relabels = table["right"] + table["spoiled"]
    table["bound fails"] = table["excess"] > 0.01
    table["relabel fails"] = table["spoiled"] > np.maximum(0.1 * relabels, 2)
    return table


def claims(cases: list[Case]) -> None:
    table = with_failures([audited(case) | pooled(case) for case in cases])
    table["model lead"] = 100 * (table["model"] - table["pooled model"])
    table["ranking lead"] = 100 * (table["auroc"] - table["pooled auroc"])
    table["model fails"] = table["model lead"] < -1.5
    table["ranking fails"] = table["ranking lead"] < -2
    table["bound exceeded"] = table["excess"] > 0
    table["passes"] = ~table.filter(like="fails").any(axis=1)
    print(table[~table["passes"]].round(3).to_string(), end="\n\n")

    by_seed = table.groupby("seed")
    print_row("", f"over {len(table) // by_seed.ngroups} audits", header=True)
    for name in ["passes", *table.filter(like="fails"), "bound exceeded", "right", "spoiled"]:
        print_row(name, spread(by_seed[name].sum().tolist(), 1))
    for name in ("model lead", "ranking lead", "reach"):
        print_row(name, spread(by_seed[name].mean().dropna().tolist(), 2))
    for name in ("model lead", "ranking lead"):
        print_row(f"worst {name}", spread(by_seed[name].min().tolist(), 1))


def ablate(cases: list[Case]) -> None:
    """Print what changes without each rule, paired by audit. Those of the audit need no network."""

    def measured(patches: dict) -> pd.DataFrame:
        with contextlib.ExitStack() as stack:
            for target, value in patches.items():
                stack.enter_context(mock.patch(target, value))
            return with_failures([audited(case) for case in cases])

    titles = "AUROC", "worst", "model", "worst", "right relabels", "wrong", "false claims"
    print_row("without", *titles, header=True)
    for rules, base in ((AUDIT_RULES, WITHOUT_NETWORK), (MODEL_RULES, {})):
        before = measured(base)
        for rule, patches in rules.items():
            after = measured(base | patches)
            cells = []
            for name in ("auroc", "model"):
                changes = (100 * (after[name] - before[name])).groupby(after["seed"])
                cells += [spread(changes.mean().tolist(), 2), spread(changes.min().tolist(), 1)]
            for name in ("right", "spoiled"):
                changes = (after[name] - before[name]).groupby(after["seed"])
                cells.append(spread(changes.sum().tolist(), 0))
            false_claims = (after["bound fails"] | after["relabel fails"]).groupby(after["seed"])
            print_row(rule, *cells, spread(false_claims.sum().tolist(), 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["claims", "ablate"])
    parser.add_argument("sets", nargs="*")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--further", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    given = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")

    if given.further:
        readers = {n: lambda r=read: with_drawn_sites(r(given.data)) for n, read in FURTHER.items()}
    else:
        paths = sorted(given.data.glob("*.csv.gz"))
        readers = {path.name.split(".")[0]: functools.partial(pd.read_csv, path) for path in paths}
    cases = [
        case
        for name in given.sets or readers
        for seed in given.seeds
        for case in cases_of(name, readers[name](), seed)
    ]
    {"claims": claims, "ablate": ablate}[given.job](cases)


if __name__ == "__main__":
    main()
