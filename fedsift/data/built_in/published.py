"""List the image files of the sets that only their authors hand out.

Each reader takes the folder as it is published. It raises `FileNotFoundError` if the set's lists
are not there, and `ValueError` if they name images that are missing.
"""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedsift.core.evidence import Labels

_CLOTHING1M_CLASSES = (
    *("T-Shirt", "Shirt", "Knitwear", "Chiffon", "Sweater", "Hoodie", "Windbreaker"),
    *("Jacket", "Downcoat", "Suit", "Shawl", "Dress", "Vest", "Underwear"),
)
_RAF_CLASSES = ("surprise", "fear", "disgust", "happiness", "sadness", "anger", "neutral")
_AFFECTNET_CLASSES = (
    "neutral",
    "happiness",
    "sadness",
    "surprise",
    "fear",
    "disgust",
    "anger",
    "contempt",
)


class LabelledFiles(NamedTuple):
    """The paths of some images, and each one's class number."""

    files: list[str]
    labels: Labels


class Listing(NamedTuple):
    """The class names of a data set, and its training and test images."""

    classes: list[str]
    train: LabelledFiles
    test: LabelledFiles


def clothing1m(folder: Path) -> Listing:
    """List Clothing1M (Xiao et al., CVPR 2015): noisy training labels, and clean test labels."""
    list_folder = folder / "annotations" if (folder / "annotations").is_dir() else folder
    # The lists name files under images/, but the archives unpack without that folder.
    absent_prefix = "" if (folder / "images").is_dir() else "images/"

    def read(names_file: str, labels_file: str) -> LabelledFiles:
        names = (list_folder / names_file).read_text("utf-8-sig").split()
        labels = _read_label_list(list_folder / labels_file)
        positions = labels.index.get_indexer(names)
        if positions.min() < 0:
            raise ValueError(f"{names[positions.argmin()]} has no line in {labels_file}")
        files = [f"{folder}/{name.removeprefix(absent_prefix)}" for name in names]
        _check_files_exist(files)
        return LabelledFiles(files, labels.to_numpy()[positions])

    train = read("noisy_train_key_list.txt", "noisy_label_kv.txt")
    test = read("clean_test_key_list.txt", "clean_label_kv.txt")
    return Listing(list(_CLOTHING1M_CLASSES), train, test)


def raf_db(folder: Path) -> Listing:
    """List the aligned faces of RAF-DB's basic emotions (Li, Deng and Du, CVPR 2017)."""
    all_labels = _read_label_list(folder / "EmoLabel/list_patition_label.txt")  # spelled so

    def read(split: str) -> LabelledFiles:
        labels = all_labels[all_labels.index.str.startswith(split)]
        files = [f"{folder}/Image/aligned/{Path(name).stem}_aligned.jpg" for name in labels.index]
        _check_files_exist(files)
        return LabelledFiles(files, labels.to_numpy() - 1)  # the list counts from 1

    return Listing(list(_RAF_CLASSES), read("train"), read("test"))


def affectnet(folder: Path) -> Listing:
    """List AffectNet (Mollahosseini, Hasani and Mahoor, 2017) in 8 classes.

    Its validation set serves as the test set.
    """

    def read(split: Path) -> LabelledFiles:
        annotations = split / "annotations"
        names = sorted(
            name
            for name in os.listdir(annotations)  # noqa: PTH208
            if name.endswith("_exp.npy") and not name.startswith(".")
        )
        labels = [int(np.load(annotations / name).item()) for name in names]
        files = [f"{split}/images/{name.removesuffix('_exp.npy')}.jpg" for name in names]
        _check_files_exist(files)
        return LabelledFiles(files, np.array(labels, np.int64))

    return Listing(list(_AFFECTNET_CLASSES), read(folder / "train_set"), read(folder / "val_set"))


def _read_label_list(path: Path) -> pd.Series:
    """Read lines of a file name and a class number. If a name repeats, its last line counts."""
    lines = pd.read_csv(path, sep=r"\s+", header=None, index_col=0, dtype={0: str, 1: np.int64})
    labels = lines[1]
    return labels[~labels.index.duplicated(keep="last")]


def _check_files_exist(files: list[str]) -> None:
    missing = [file for file in files if not os.path.isfile(file)]  # noqa: PTH113
    if missing:
        raise ValueError(f"{len(missing):,} images are missing, such as {missing[0]}")
