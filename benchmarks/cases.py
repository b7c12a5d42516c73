"""The tables, texts and images on which audits are measured, each as the settings of a run.

A case is a function of the data folder and a seed. Its table has the given labels in the column
``label``, and the true ones in ``truth``.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

FLIPPED_SHARE = 0.2
FIVE_SITES = {"sites.count": 5, "sites.partition": "iid"}
LABEL_COLUMNS = {"data.label": "label", "data.true-label": "truth"}

# The file and the label's column of each table that has no sites of its own.
PLAIN_TABLES = {
    "credit": ("tables/german_credit.csv", "default"),
    "adult": ("tables/adult.csv", "income"),
    "mammography": ("tables/mammography.csv", "label"),
}


def flip_labels(
    table: pd.DataFrame, label: str, seed: int, share: float = FLIPPED_SHARE
) -> pd.DataFrame:
    """Replace the label's column by ``label`` and ``truth``, which differ in that share of rows."""
    truth, classes = pd.factorize(table[label].astype(str), sort=True)
    rng = np.random.default_rng(seed)
    is_wrong = rng.permutation(len(table)) < share * len(table)
    shifts = rng.integers(1, len(classes), len(table)) * is_wrong
    given = (truth + shifts) % len(classes)
    return table.drop(columns=label).assign(label=classes[given], truth=classes[truth])


def heart_files(data: Path) -> list[Path]:
    """Return the four hospitals' files. They have no header, and the label in column 14."""
    return sorted(data.glob("tables/heart/processed.*.data"))


def read_heart(data: Path) -> pd.DataFrame:
    """Return the four hospitals' rows, with the columns ``label`` and ``site``."""
    columns = [*"abcdefghijklm", "label"]
    hospitals = [
        pd.read_csv(path, names=columns, na_values="?").assign(site=path.stem)
        for path in heart_files(data)
    ]
    return pd.concat(hospitals, ignore_index=True)


def read_music(data: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the annotators' answers and the test songs, without the id that names the genre."""
    answers, gold, test = (
        pd.read_csv(data / f"crowd/music_genre_{name}.csv", index_col="id")
        .rename(columns={"class": "label"})
        .copy()  # joins the many columns into one block, without which pandas warns
        for name in ("mturk", "gold", "test")
    )
    answers["truth"] = gold["label"][answers.index].to_numpy()
    test["truth"] = test["label"]
    return answers.reset_index(drop=True), test.reset_index(drop=True)


def heart(data: Path, seed: int) -> dict:
    """Heart disease at four hospitals, with flipped labels."""
    rows = flip_labels(read_heart(data), "label", seed)
    return LABEL_COLUMNS | {"data.path": rows, "data.site": "site"}


def penguins(data: Path, seed: int) -> dict:
    """Penguins on three islands, with flipped labels."""
    rows = flip_labels(pd.read_csv(data / "tables/penguins_raw.csv"), "Species", seed)
    return LABEL_COLUMNS | {"data.path": rows, "data.site": "Island"}


def plain_table(name: str, data: Path, seed: int, share: float = FLIPPED_SHARE) -> dict:
    """One of `PLAIN_TABLES` at five sites, with that share of its labels flipped."""
    file, label = PLAIN_TABLES[name]
    rows = flip_labels(pd.read_csv(data / file), label, seed, share)
    return LABEL_COLUMNS | FIVE_SITES | {"data.path": rows}


def music(data: Path, seed: int) -> dict:
    """Genres of songs as 44 annotators gave them, with a site for each annotator."""
    answers, test = read_music(data)
    return LABEL_COLUMNS | {"data.path": answers, "data.test": test, "data.site": "annotator"}


def weather(data: Path, seed: int) -> dict:
    """Tweets as 110 annotators labelled them, with a site for each annotator."""
    rows = pd.read_csv(data / "text/weather.csv").drop(columns="item")
    return LABEL_COLUMNS | {"data.path": rows, "data.site": "site"}


def text(name: str, data: Path, seed: int) -> dict:
    """Texts at five sites. banking77 has no wrong labels of its own, so some are flipped."""
    rows = pd.read_csv(data / f"text/{name}.csv")
    test = pd.read_csv(data / f"text/{name}_test.csv")
    if name == "banking77":
        rows = flip_labels(rows.drop(columns="truth"), "label", seed)
    return LABEL_COLUMNS | FIVE_SITES | {"data.path": rows, "data.test": test}


def cifar10n(data: Path, seed: int) -> dict:
    """2,000 images with CIFAR-10N's worst answers, at five sites, through a frozen encoder."""
    return FIVE_SITES | {
        "data.path": f"{data}/cifar10n/train-*.parquet",
        "data.test": f"{data}/cifar10n/test.parquet",
        "data.label": "worse_label",
        "data.true-label": "clean_label",
        "data.limit": 2000,
        "model.backbone": "dinov2-small",
        "precision": "full",
        "rounds": 30,
    }


TABLES = {
    "heart": heart,
    "penguins": penguins,
    **{name: partial(plain_table, name) for name in PLAIN_TABLES},
}
CASES = {
    **TABLES,
    "trec": partial(text, "trec"),
    "yoruba": partial(text, "yoruba"),
    "weather": weather,
    "banking77": partial(text, "banking77"),
    "music": music,
}
