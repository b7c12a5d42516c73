"""Read a MATLAB file of features and candidate sets."""

import warnings
from pathlib import Path

import pandas as pd

from fedsift.config.schema import DataSettings
from fedsift.core.errors import InputError
from fedsift.core.evidence import Labels, single_labels
from fedsift.data.array_types import Features
from fedsift.data.cells import as_written
from fedsift.data.dataset import LabelledRows
from fedsift.data.labels.coding import class_numbers
from fedsift.data.named_arrays import NamedArrays
from fedsift.data.readers.array_labels import read_array_labels, read_class_numbers

# The usual names of each variable, in the order in which they are tried.
_FEATURES = ("data", "features", "X", "fea")
_CANDIDATES = ("partial_target", "p_target", "partial_labels", "candidate_labels", "candidates")
_TRUTH = ("target", "true_labels", "labels", "Y", "gnd")
_TRAIN = ("tr_idx", "train_idx", "trainIndex", "idx_train")
_TEST = ("te_idx", "test_idx", "testIndex", "idx_test")


def read_mat(path: Path, data: DataSettings) -> LabelledRows:
    """Read a file's features and labels, and any true labels and splits that it has.

    Variables are found by their usual names, unless ``data.label`` or ``data.true-label`` is set.
    """
    file = _open_mat(path)
    features_name = file.require(_FEATURES, "features")
    if data.label:
        labels_name = file.named(data.label, "data.label")
    else:
        labels_name = file.require(_CANDIDATES + _TRUTH, "candidate sets")
    if data.true_label:
        truth_name: str | None = file.named(data.true_label, "data.true-label")
    else:
        truth_name = file.find(_TRUTH)

    rows = _count_rows(file, features_name, labels_name)
    classes, evidence = read_array_labels(file, labels_name, rows, data)
    labels_are_matrix = file.by_row(labels_name, rows).shape[1] > 1
    features = file.features(features_name, rows)
    truth = None
    if truth_name and truth_name != labels_name:
        truth = _read_truth(file, truth_name, rows, classes, labels_are_matrix)
    splits = file.splits([file.find(_TRAIN), file.find(_TEST)], rows, first=1)
    return LabelledRows(features, classes, evidence, truth, splits)


def mat_features(path: Path, width: int) -> Features:
    """Read only the rows × ``width`` features, for a model to predict from."""
    file = _open_mat(path)
    return file.of_width(file.require(_FEATURES, "features"), width)


def _open_mat(path: Path) -> NamedArrays:
    from scipy.io import loadmat

    try:
        with warnings.catch_warnings(action="ignore"):
            variables = loadmat(str(path), appendmat=False)
    except NotImplementedError:
        raise InputError(f"{path} is in MATLAB's v7.3 format. Save it with -v7.") from None
    except Exception as error:  # a damaged file can fail anywhere in the parser
        raise InputError(f"{path}: not readable as a MATLAB file ({error}).") from None
    names = [name for name in variables if not name.startswith("__")]
    return NamedArrays(path, names, variables.__getitem__)


def _count_rows(file: NamedArrays, features_name: str, labels_name: str) -> int:
    """Return the longest side that both matrices have, as either may be stored transposed."""
    features_shape = file.matrix(features_name).shape
    labels_shape = file.matrix(labels_name).shape
    rows: int = max(set(features_shape) & set(labels_shape), default=0)
    if not rows:
        raise file.fault(
            labels_name, f"has shape {labels_shape}, but {features_name!r} has {features_shape}"
        )
    return rows


def _read_truth(
    file: NamedArrays, name: str, rows: int, classes: list[str], labels_are_matrix: bool
) -> Labels:
    """Return each row's true class, as its position in ``classes``.

    If ``labels_are_matrix``, the classes are that matrix's columns and have no numbers of their
    own. True labels then count those columns from 1, as MATLAB does, unless one of them is 0.
    """
    width = file.by_row(name, rows).shape[1]
    if width > 1:
        if width != len(classes):
            raise file.fault(name, f"has {width} classes, but the labels have {len(classes)}")
        return single_labels(file.indicators(name, rows))

    numbers = read_class_numbers(file, name, rows)
    if labels_are_matrix and not (numbers == 0).any():
        numbers = numbers - 1
    truth = class_numbers(as_written(pd.Series(numbers)), classes)
    if truth.max() >= len(classes):
        raise file.fault(name, f"names a class that is not among the labels' {len(classes)}")
    return truth
