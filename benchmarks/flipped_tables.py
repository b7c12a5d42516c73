"""Flip a fifth of the labels of four real tables, and see who ranks the flipped ones first.

The audit is compared with cleanlab on all rows pooled, and with cleanlab at each site alone.
cleanlab comes with the extra `benchmarks`.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fedsift
from benchmarks.cases import FLIPPED_SHARE, read_heart
from benchmarks.harness import Table, argument_parser, spread

FOLDS = 5
NOT_FEATURES = ["label", "site", "id", "Individual ID", "Sample Number"]


def read_tables(data: Path) -> dict[str, pd.DataFrame]:
    """Return each table with the columns ``label`` and, if it has sites, ``site``."""
    penguins = pd.read_csv(data / "tables/penguins_raw.csv")
    credit = pd.read_csv(data / "tables/german_credit.csv")
    music = pd.read_csv(data / "crowd/music_genre_mturk.csv")
    return {
        "heart": read_heart(data),
        "penguins": penguins.rename(columns={"Species": "label", "Island": "site"}),
        "credit": credit.rename(columns={"default": "label"}),
        "music": music.rename(columns={"class": "label", "annotator": "site"}),
    }


def cleanlab_suspicion(rows: pd.DataFrame, seed: int) -> np.ndarray:
    """Return one minus cleanlab's label quality, from a cross-validated random forest."""
    from cleanlab.rank import get_label_quality_scores

    labels, classes = pd.factorize(rows["label"])
    if len(classes) < 2 or len(rows) < FOLDS:  # such a site has nothing to go by
        return np.zeros(len(rows))
    imputer = SimpleImputer(add_indicator=True, keep_empty_features=True)
    encoder = make_column_transformer(
        (make_pipeline(imputer, StandardScaler()), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(min_frequency=5, sparse_output=False),
    )
    features = encoder.fit_transform(rows.drop(columns=NOT_FEATURES, errors="ignore"))

    forest = RandomForestClassifier(min_samples_leaf=3, random_state=seed)
    probabilities = np.zeros((len(rows), len(classes)))
    for train, test in KFold(FOLDS, shuffle=True, random_state=seed).split(features):
        forest.fit(features[train], labels[train])
        probabilities[np.ix_(test, forest.classes_)] = forest.predict_proba(features[test])
    return 1 - get_label_quality_scores(labels, probabilities)


def ranking_aurocs(rows: pd.DataFrame, seed: int) -> list[float]:
    """Flip labels. Return the AUROC of the audit, of pooled cleanlab, and of cleanlab by site."""
    labels, classes = pd.factorize(rows["label"].astype(str))
    rng = np.random.default_rng(seed)
    is_flipped = rng.permutation(len(rows)) < FLIPPED_SHARE * len(rows)
    shifts = rng.integers(1, len(classes), len(rows)) * is_flipped
    noisy = rows.assign(label=classes[(labels + shifts) % len(classes)])

    with tempfile.TemporaryDirectory() as out:
        site = "site" if "site" in rows else None
        # The judge does not depend on the model, so one round gives the same audit.
        fedsift.audit(noisy, label="label", site=site, seed=seed, rounds=1, out=out)
        verdicts = fedsift.load(out).audits().set_index("row").sort_index()

    by_site = np.zeros(len(rows))
    for site_rows in verdicts.groupby("site").indices.values():
        by_site[site_rows] = cleanlab_suspicion(noisy.iloc[site_rows], seed)
    suspicions = [verdicts["suspicion"], cleanlab_suspicion(noisy, seed), by_site]
    return [roc_auc_score(is_flipped, suspicion) for suspicion in suspicions]


def main() -> None:
    """Measure the table `flipped-tables`."""
    arguments = argument_parser(__doc__, data="tables/ and crowd/", seeds=5).parse_args()
    columns = ["AUROC", "fedsift", "cleanlab, pooled", "cleanlab, each site alone"]
    table = Table("flipped-tables", columns)
    by_table = []
    for name, rows in read_tables(arguments.data).items():
        aurocs = np.array([ranking_aurocs(rows, seed) for seed in range(arguments.seeds)])
        table.add(name, *map(spread, aurocs.T))
        by_table.append(aurocs)
    table.add("**mean**", *map(spread, np.mean(by_table, axis=0).T))
