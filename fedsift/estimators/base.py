"""What the estimators share: reading ``y``, and predicting from probabilities."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    assert_all_finite,
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from fedsift.config.schema import DataSettings
from fedsift.core.arrays import Array, Mask
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, from_labels, is_informative
from fedsift.data.labels.label_marks import marks_note
from fedsift.estimators.targets import (
    as_targets,
    candidate_sets,
    dense,
    is_matrix,
    refuse_quantity,
    unlabelled_rows,
)
from fedsift.models.device import repeatable


class Classifier(ClassifierMixin, BaseEstimator, ABC):  # type: ignore[misc]
    """The base of fedsift's estimators, which take wrong, ambiguous or missing labels.

    ``y`` holds labels, or is an n × C matrix that marks each row's candidates with 1. NaN, None,
    ``NA`` and marks such as −1 and −100 are no label, as in a file. With a matrix, the classes are
    0 to C − 1.
    """

    _MARK_REMEDY = "give y as a matrix with a column for each class"  # if a mark is a class

    def predict(self, X: Any) -> Array:
        """Return the most probable class of each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[likeliest])

    @repeatable()
    def predict_proba(self, X: Any) -> Array:
        """Return n × C probabilities, in the order of ``classes_``."""
        check_is_fitted(self)
        rows = validate_data(self, X, reset=False, **self._validation_options())
        return self._probabilities(dense(rows))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the rows that have a label.

        Args:
            X: The n rows.
            y: Their labels, or an n × C matrix of candidates, whose columns are in the order of
                ``classes_``. A prediction is then right if it is one of its row's candidates.
            sample_weight: n weights; equal ones by default.
        """
        likeliest = self.predict_proba(X).argmax(1)
        targets = as_targets(y)
        weights = np.ones(len(likeliest)) if sample_weight is None else np.asarray(sample_weight)
        check_consistent_length(likeliest, targets, weights)
        if is_matrix(targets):
            if targets.shape[1] != len(self.classes_):
                raise InputError(
                    f"y has {targets.shape[1]} columns, but there are {len(self.classes_)} classes."
                )
            evidence = candidate_sets(targets)
            scored = is_informative(evidence)
            right = evidence[np.arange(len(likeliest)), likeliest]
        else:
            scored, right = self._compare(column_or_1d(targets), likeliest)
        if not scored.any():
            raise InputError("y has no label to score on.")
        return float(np.average(right[scored], weights=weights[scored]))

    def _compare(self, y: Array, predicted: Labels) -> tuple[Mask, Mask]:
        """Mark the rows that have a label, and those whose label is the predicted class."""
        numbers = pd.Index(self.classes_).get_indexer(y)
        # With the classes appended, a mark is recognised as in training, even among few rows.
        beside_classes = np.concatenate([y, self.classes_], dtype=object)
        unlabelled, _ = unlabelled_rows(beside_classes, self._label_settings())
        return (numbers >= 0) | ~unlabelled[: len(y)], numbers == predicted

    @abstractmethod
    def _probabilities(self, rows: Array) -> Array:
        """Return the n × C probabilities of rows that have been validated."""

    def _label_settings(self) -> DataSettings:
        """Return the keys by which ``y`` is read."""
        return DataSettings()

    def _read_training_data(self, X: Any, y: Any) -> tuple[Array, Evidence]:
        """Check the input, and set ``classes_`` and ``notes_``. Return the rows and evidence."""
        if y is None:
            validate_data(self, X, y)  # which refuses it in scikit-learn's words
        rows = validate_data(self, X, ensure_min_samples=2, **self._validation_options())
        targets = as_targets(y)
        check_consistent_length(rows, targets)
        self.notes_: list[str] = []
        if is_matrix(targets):
            self.classes_ = np.arange(targets.shape[1])
            evidence = candidate_sets(targets)
        else:
            is_categorical = isinstance(getattr(y, "dtype", None), pd.CategoricalDtype)
            evidence = self._read_labels(column_or_1d(targets, warn=True), is_categorical)
        if not is_informative(evidence).any():
            raise InputError("y has one class, or no label. Two classes or more are needed.")
        return dense(rows), evidence

    def _read_labels(self, y: Array, is_categorical: bool) -> Evidence:
        """Set ``classes_`` from a vector, and return its evidence."""
        data = self._label_settings()
        unlabelled, marks = unlabelled_rows(y, data)
        self.notes_ += marks_note(marks, "y", self._MARK_REMEDY)
        labelled = ~unlabelled
        labels = y[labelled] if labelled.any() else y
        if labels.dtype == object:  # as None among numbers makes it
            labels = pd.Series(labels).infer_objects().to_numpy()
        assert_all_finite(labels, input_name="y")
        check_classification_targets(labels)
        if data.label_kind == "auto" and not is_categorical:
            refuse_quantity(labels)
        self.classes_ = np.unique(labels)
        numbers = np.where(labelled, pd.Index(self.classes_).get_indexer(y), NO_LABEL)
        return from_labels(numbers, len(self.classes_))

    def _validation_options(self) -> dict[str, Any]:
        tags = self.__sklearn_tags__().input_tags
        finite = "allow-nan" if tags.allow_nan else True
        return {"accept_sparse": "csr", "allow_nd": tags.three_d_array, "ensure_all_finite": finite}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def checked_graph(adjacency: Any, nodes: int) -> sparse.csr_array:
    """Return an adjacency matrix as a sparse array, after checking that it is nodes × nodes."""
    matrix = sparse.csr_array(check_array(adjacency, accept_sparse="csr", input_name="adjacency"))
    if matrix.shape != (nodes, nodes):
        raise InputError(f"adjacency has shape {matrix.shape}, but there are {nodes:,} rows.")
    return matrix
