"""What the estimators share: reading ``y``, and predicting from probabilities."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, Evidence, from_labels, is_informative

Array = NDArray[Any]


class Classifier(ClassifierMixin, BaseEstimator, ABC):  # type: ignore[misc]
    """``y`` holds labels, or is an n × C matrix that marks each row's candidates with 1.

    Among three labels or more, −1 is none. With a matrix, the classes are 0 to C − 1.
    """

    def predict(self, X: Any) -> Array:
        """Return the most probable class of each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[likeliest])

    def predict_proba(self, X: Any) -> Array:
        """Return n × C probabilities, in the order of ``classes_``."""
        check_is_fitted(self)
        return self._probabilities(_dense(validate_data(self, X, reset=False, **self._checks())))

    @abstractmethod
    def _probabilities(self, rows: Array) -> Array: ...

    def _training(self, X: Any, y: Any) -> tuple[Array, Evidence]:
        """Check the input, and set ``classes_``."""
        y = y if y is None or sparse.issparse(y) else np.asarray(y)
        sets = y is not None and y.ndim == 2 and y.shape[1] > 1
        X, y = validate_data(self, X, y, multi_output=sets, ensure_min_samples=2, **self._checks())
        if sets:
            if not np.isin(y := _dense(y), (0, 1)).all():
                raise InputError(
                    "A matrix y must mark each row's candidates with 1, and others with 0."
                )
            self.classes_, evidence = np.arange(y.shape[1]), (y == 1) | ~y.any(1, keepdims=True)
        else:
            check_classification_targets(y)
            self.classes_, labels = np.unique(y, return_inverse=True)
            if len(self.classes_) > 2 and self.classes_[0] == NO_LABEL:
                self.classes_, labels = self.classes_[1:], labels - 1
            evidence = from_labels(labels, len(self.classes_))
        if not is_informative(evidence).any():
            raise InputError("y has one class, or no label. Two classes or more are needed.")
        return _dense(X), evidence

    def _checks(self) -> dict[str, Any]:
        tags = self.__sklearn_tags__().input_tags
        finite = "allow-nan" if tags.allow_nan else True
        return {"accept_sparse": "csr", "allow_nd": tags.three_d_array, "ensure_all_finite": finite}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def checked_graph(adjacency: Any, nodes: int) -> sparse.csr_array:
    matrix = sparse.csr_array(check_array(adjacency, accept_sparse="csr", input_name="adjacency"))
    if matrix.shape != (nodes, nodes):
        raise InputError(f"adjacency has shape {matrix.shape}, but there are {nodes:,} rows.")
    return matrix


def _dense(matrix: Any) -> Array:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)
