"""Read a MATLAB file of features and candidate sets."""

import warnings
from pathlib import Path

import pandas as pd

from fedsift.config.schema import DataSettings
from fedsift.core.errors import InputError
from fedsift.core.evidence import Labels, single_labels
from fedsift.data.arrays import Arrays
from fedsift.data.cells import as_written
from fedsift.data.dataset import LabelledRows
from fedsift.data.labels.coding import class_numbers
from fedsift.data.readers.array_labels import array_labels, class_numbers_in
from fedsift.data.site_data import Features

_FEATURES = ("data", "features", "X", "fea")
_CANDIDATES = ("partial_target", "p_target", "partial_labels", "candidate_labels", "candidates")
_TRUTH = ("target", "true_labels", "labels", "Y", "gnd")
_TRAIN = ("tr_idx", "train_idx", "trainIndex", "idx_train")
_TEST = ("te_idx", "test_idx", "testIndex", "idx_test")


def read_mat(path: Path, data: DataSettings) -> LabelledRows:
    """``data.label`` and ``data.true-label`` name variables, where the usual names will not do."""
    label, true_label = data.label, data.true_label
    file = _open(path)
    features = file.require(_FEATURES, "features")
    given = file.named(label, "data.label") if label else None
    given = given or file.require(_CANDIDATES + _TRUTH, "candidate sets")
    true = file.named(true_label, "data.true-label") if true_label else file.find(_TRUTH)
    shapes = file.matrix(features).shape, file.matrix(given).shape
    # Either may be stored transposed, so the rows are the longest side that both have.
    rows = max(set(shapes[0]) & set(shapes[1]), default=0)
    if not rows:
        raise file.fault(given, f"has shape {shapes[1]}, but {features!r} has {shapes[0]}")
    classes, evidence = array_labels(file, given, rows, data)
    by_column = file.by_row(given, rows).shape[1] > 1
    matrix = file.features(features, rows)
    truth = _truth(file, true, rows, classes, by_column) if true and true != given else None
    splits = file.splits([file.find(_TRAIN), file.find(_TEST)], rows, first=1)
    return LabelledRows(matrix, classes, evidence, truth, splits)


def mat_features(path: Path, width: int) -> Features:
    file = _open(path)
    return file.of_width(file.require(_FEATURES, "features"), width)


def _open(path: Path) -> Arrays:
    from scipy.io import loadmat

    try:
        with warnings.catch_warnings(action="ignore"):
            variables = loadmat(str(path), appendmat=False)
    except NotImplementedError:
        raise InputError(f"{path} is in MATLAB's v7.3 format. Save it with -v7.") from None
    except Exception as error:  # a damaged file can fail anywhere in the parser
        raise InputError(f"{path}: not readable as a MATLAB file ({error}).") from None
    names = [name for name in variables if not name.startswith("__")]
    return Arrays(path, names, variables.__getitem__)


def _truth(file: Arrays, name: str, rows: int, classes: list[str], by_column: bool) -> Labels:
    """``by_column``: the classes are the columns of a matrix, and have no numbers of their own."""
    if (width := file.by_row(name, rows).shape[1]) > 1:
        if width != len(classes):
            raise file.fault(name, f"has {width} classes, but the labels have {len(classes)}")
        return single_labels(file.indicators(name, rows))
    numbers = class_numbers_in(file, name, rows)
    if by_column and not (numbers == 0).any():  # MATLAB counts from 1
        numbers = numbers - 1
    truth = class_numbers(as_written(pd.Series(numbers)), list(classes))
    if truth.max() >= len(classes):
        raise file.fault(name, f"names a class that is not among the labels' {len(classes)}")
    return truth
