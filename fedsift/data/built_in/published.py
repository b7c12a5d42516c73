"""Sets that only their authors hand out, read from the folders as they are published.

Each reader returns the classes, and the files and labels of the training and the test rows.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.core.evidence import Labels

Files = tuple[list[str], Labels]
Listing = tuple[list[str], Files, Files]

_GARMENTS = (
    *("T-Shirt", "Shirt", "Knitwear", "Chiffon", "Sweater", "Hoodie", "Windbreaker"),
    *("Jacket", "Downcoat", "Suit", "Shawl", "Dress", "Vest", "Underwear"),
)
_RAF = ("surprise", "fear", "disgust", "happiness", "sadness", "anger", "neutral")
_AFFECT = ("neutral", "happiness", "sadness", "surprise", "fear", "disgust", "anger", "contempt")


def clothing1m(folder: Path) -> Listing:
    """Xiao et al. (CVPR 2015). The noisy labels train, and the clean test labels score."""
    lists = folder / "annotations" if (folder / "annotations").is_dir() else folder
    prefix = "" if (folder / "images").is_dir() else "images/"  # as the archives unpack

    def read(keys: str, labels: str) -> Files:
        names = (lists / f"{keys}_key_list.txt").read_text("utf-8-sig").split()
        known = _labels(lists / f"{labels}_label_kv.txt")
        if (places := known.index.get_indexer(names)).min() < 0:
            raise ValueError(f"{names[places.argmin()]} has no line in {labels}_label_kv.txt")
        files = [f"{folder}/{name.removeprefix(prefix)}" for name in names]
        return _found(files), known.to_numpy()[places]

    return list(_GARMENTS), read("noisy_train", "noisy"), read("clean_test", "clean")


def raf_db(folder: Path) -> Listing:
    """Li, Deng and Du (CVPR 2017): the aligned faces of the basic emotions."""
    labels = _labels(folder / "EmoLabel/list_patition_label.txt")  # so spelled

    def read(split: str) -> Files:
        own = labels[labels.index.str.startswith(split)]
        files = [f"{folder}/Image/aligned/{Path(name).stem}_aligned.jpg" for name in own.index]
        return _found(files), own.to_numpy() - 1

    return list(_RAF), read("train"), read("test")


def affectnet(folder: Path) -> Listing:
    """Mollahosseini, Hasani and Mahoor (2017), in 8 classes. Its validation set is the test set."""

    def read(split: Path) -> Files:
        names = sorted(n for n in os.listdir(split / "annotations") if n.endswith("_exp.npy"))  # noqa: PTH208
        names = [name for name in names if not name.startswith(".")]
        labels = [int(np.load(split / "annotations" / name).item()) for name in names]
        files = [f"{split}/images/{name.removesuffix('_exp.npy')}.jpg" for name in names]
        return _found(files), np.array(labels, np.int64)

    return list(_AFFECT), read(folder / "train_set"), read(folder / "val_set")


def _labels(path: Path) -> pd.Series:
    labels = pd.read_csv(path, sep=r"\s+", header=None, index_col=0, dtype={0: str, 1: np.int64})[1]
    return labels[~labels.index.duplicated(keep="last")]


def _found(files: list[str]) -> list[str]:
    if missing := [file for file in files if not os.path.isfile(file)]:  # noqa: PTH113
        raise ValueError(f"{len(missing):,} images are missing, such as {missing[0]}")
    return files
