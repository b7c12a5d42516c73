"""Turn a model's probabilities for some rows into the table that users get."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedsift.core.errors import InputError, nearest
from fedsift.data.array_types import Values
from fedsift.data.labels.coding import label_key
from fedsift.models.spec import ModelSpec

_DECIMALS = 6
# For each `ModelSpec.label_type` but text, how to get a label back from its class's name.
_LABEL_PARSERS: dict[str, Callable[[str], object]] = {
    "integer": int,
    "floating": float,
    "boolean": lambda name: name == "True",
}


@dataclass(frozen=True)
class Predictions:
    """A model's class probabilities for n rows.

    Attributes:
        spec: The description of the model.
        probabilities: n × C. They are NaN for a row whose image cannot be read.
        rows: n, each row's number in its source.
        sources: More columns that say where each row came from, by name.
    """

    spec: ModelSpec
    probabilities: Values
    rows: Any
    sources: dict[str, Any] = field(default_factory=dict)

    @property
    def classes(self) -> pd.Index:
        """The classes, in the type that the labels had in Python."""
        parse_label = _LABEL_PARSERS.get(self.spec.label_type, str)
        return pd.Index(map(parse_label, self.spec.classes))

    def table(self, thresholds: Mapping[Any, float], probabilities: bool) -> pd.DataFrame:
        """Return the columns ``row``, ``predicted`` and ``confidence``, and then the sources.

        A row that cannot be read has no prediction and no confidence.

        Args:
            thresholds: For some classes, the probability from which each is predicted. See
                `choose_classes`.
            probabilities: Whether to add a column ``p_CLASS`` for each class.
        """
        readable = np.flatnonzero(~np.isnan(self.probabilities[:, 0]))
        chosen = choose_classes(self.probabilities[readable], self._threshold_array(thresholds))
        # Beside a missing value, pandas would turn integer labels into floats.
        label_dtype = None if len(readable) == len(self.rows) else object
        labels = self.classes.to_numpy(label_dtype)
        confidence = self.probabilities[readable, chosen].round(_DECIMALS)
        predicted = pd.DataFrame({"predicted": labels[chosen], "confidence": confidence}, readable)

        table = pd.DataFrame({"row": self.rows}).join(predicted).assign(**self.sources)
        if probabilities:
            names = [f"p_{name}" for name in self.spec.classes]
            table = table.join(pd.DataFrame(self.probabilities.round(_DECIMALS), columns=names))
        return table

    def _threshold_array(self, thresholds: Mapping[Any, float]) -> Values:
        """Check the user's thresholds. Return one for each class, or NaN where it has none."""
        class_keys = [label_key(name) for name in self.spec.classes]
        by_class = np.full(len(class_keys), np.nan)
        for name, threshold in thresholds.items():
            key = label_key(str(name))
            if key not in class_keys:
                advice = nearest(str(name), self.spec.classes)
                raise InputError(f"threshold: the model has no class {name!r}. {advice}")
            if not (isinstance(threshold, int | float | np.number) and 0 < threshold <= 1):
                raise InputError(f"threshold: expected above 0 and up to 1, not {threshold!r}.")
            by_class[class_keys.index(key)] = threshold
        return by_class


def choose_classes(probabilities: Values, thresholds: Values) -> Any:
    """Return the index of each row's predicted class.

    A class that reaches its threshold wins. If none does, the likeliest class without a threshold
    wins. If several do, or every class has a threshold, the highest ratio of probability to
    threshold decides.

    Args:
        probabilities: n × C.
        thresholds: C, with NaN for a class that has none.
    """
    ratios = probabilities / thresholds
    # This lifts a class that reaches its threshold above every probability, and sinks one that
    # does not below them all.
    shifted_ratios = np.where(ratios >= 1, ratios + 1, ratios - 1)
    ranks = np.where(np.isnan(thresholds), probabilities, shifted_ratios)
    return ranks.argmax(1)
