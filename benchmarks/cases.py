"""The tables, texts and images on which the audit is measured, each as the settings of a run."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

FLIPPED = 0.2
FIVE = {"sites.count": 5, "sites.partition": "iid"}
SAMPLED = {"data.limit": 10_000, "rounds": 30, "audit.all-rows": False}
SPLITS = {
    "IID": {"sites.count": 20, "sites.partition": "iid"},
    "Dirichlet": {"sites.count": 20, "sites.partition": "dirichlet", "sites.alpha": 0.3},
}

Case = Callable[[Path, int], dict]
"""Takes the folder of the data and a seed."""


def flipped(table: pd.DataFrame, label: str, seed: int, share: float = FLIPPED) -> pd.DataFrame:
    """Return the table with the columns `truth` and `label`, which differ in that share of it."""
    truth, classes = pd.factorize(table[label].astype(str), sort=True)
    rng = np.random.default_rng(seed)
    wrong = rng.permutation(len(table)) < share * len(table)
    given = (truth + rng.integers(1, len(classes), len(table)) * wrong) % len(classes)
    return table.drop(columns=label).assign(label=classes[given], truth=classes[truth])


def _of(rows: object, **more: object) -> dict:
    columns = {"data.path": rows, "data.label": "label", "data.true-label": "truth"}
    return columns | {f"data.{key}": value for key, value in more.items()}


def heart(data: Path, seed: int) -> dict:
    hospitals = [
        pd.read_csv(path, names=[*"abcdefghijklmn"], na_values="?").assign(site=path.stem)
        for path in sorted(data.glob("tables/heart/processed.*.data"))
    ]
    return _of(flipped(pd.concat(hospitals, ignore_index=True), "n", seed), site="site")


def penguins(data: Path, seed: int) -> dict:
    table = flipped(pd.read_csv(data / "tables/penguins_raw.csv"), "Species", seed)
    return _of(table, site="Island")


def table(name: str, label: str, data: Path, seed: int, share: float = FLIPPED) -> dict:
    return _of(flipped(pd.read_csv(data / f"tables/{name}.csv"), label, seed, share)) | FIVE


def music(data: Path, seed: int) -> dict:
    """The id spells out the genre, so it is left behind."""
    answers, gold, test = (
        pd.read_csv(data / f"crowd/music_genre_{name}.csv", index_col="id")
        .rename(columns={"class": "label"})
        .copy()
        for name in ("mturk", "gold", "test")
    )
    answers["truth"], test["truth"] = gold["label"][answers.index].to_numpy(), test["label"]
    return _of(answers.reset_index(drop=True), test=test.reset_index(drop=True), site="annotator")


def text(name: str, encoder: str | None, data: Path, seed: int) -> dict:
    rows, more = pd.read_csv(data / f"text/{name}.csv"), {"model.backbone": encoder}
    more = more if encoder else {}
    if name == "weather":
        return _of(rows.drop(columns="item"), site="site") | more
    if name == "banking77":
        rows = flipped(rows.drop(columns="truth"), "label", seed)
    return _of(rows, test=pd.read_csv(data / f"text/{name}_test.csv")) | FIVE | more


def images(name: str, label: str, truth: str, split: str, data: Path, seed: int) -> dict:
    files = {
        "data.path": f"{data}/{name}/train-*.parquet",
        "data.test": f"{data}/{name}/test.parquet",
    }
    columns = {"data.label": label, "data.true-label": truth}
    frozen = {"model.backbone": "dinov2-small", "precision": "full"}
    return files | columns | frozen | SAMPLED | SPLITS[split]


def fashion(split: str, data: Path, seed: int) -> dict:
    noise = {"noise.kind": "symmetric", "noise.sites": 1, "noise.rate": 0.75}
    size = {"data.name": "fashion-mnist", "model.name": "mlp", "precision": "full"}
    return size | noise | SAMPLED | SPLITS[split]


TEXTS = ("trec", "yoruba", "weather", "banking77")
GROUPS: dict[str, dict[str, Case]] = {
    "tables": {
        "heart": heart,
        "penguins": penguins,
        "credit": partial(table, "german_credit", "default"),
        "adult": partial(table, "adult", "income"),
        "mammography": partial(table, "mammography", "label"),
    },
    "words": {name: partial(text, name, None) for name in TEXTS},
    "minilm": {f"{name}, MiniLM": partial(text, name, "minilm") for name in TEXTS},
    "human": {"music": music}
    | {
        f"{title}, {split}": partial(case, split)
        for title, case in {
            "worse": partial(images, "cifar10n", "worse_label", "clean_label"),
            "aggre": partial(images, "cifar10n", "aggre_label", "clean_label"),
            "faces": partial(images, "faces", "fer_label", "ferplus_label"),
            "Fashion": fashion,
        }.items()
        for split in SPLITS
    },
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
