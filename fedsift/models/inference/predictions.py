"""A model's probabilities for some rows, as the tables that users get."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedsift.core.errors import InputError, nearest
from fedsift.data.cells import Values
from fedsift.data.labels.coding import label_key
from fedsift.models.spec import ModelSpec

_FROM_TEXT: dict[str, Any] = {"integer": int, "floating": float, "boolean": "True".__eq__}


@dataclass(frozen=True)
class Predictions:
    spec: ModelSpec
    probabilities: Values  # n × C; NaN for a row whose image cannot be read
    rows: Any  # each one's number in its source
    sources: dict[str, Any] = field(default_factory=dict)  # columns that say more of where it is

    @property
    def classes(self) -> pd.Index:
        """The classes, in the type that the labels had in Python."""
        return pd.Index(map(_FROM_TEXT.get(self.spec.label_type, str), self.spec.classes))

    def table(self, thresholds: Mapping[Any, float], probabilities: bool) -> pd.DataFrame:
        known = np.flatnonzero(~np.isnan(self.probabilities[:, 0]))
        chosen = choose(self.probabilities[known], self._by_class(thresholds))
        classes = self.classes.to_numpy(None if len(known) == len(self.rows) else object)
        own = {
            "predicted": classes[chosen],
            "confidence": self.probabilities[known, chosen].round(6),
        }
        table = (
            pd.DataFrame({"row": self.rows}).join(pd.DataFrame(own, known)).assign(**self.sources)
        )
        if not probabilities:
            return table
        names = [f"p_{name}" for name in self.spec.classes]
        return table.join(pd.DataFrame(self.probabilities.round(6), columns=names))

    def _by_class(self, thresholds: Mapping[Any, float]) -> Values:
        keys, found = [*map(label_key, self.spec.classes)], np.full(len(self.spec.classes), np.nan)
        for name, least in thresholds.items():
            if label_key(str(name)) not in keys:
                advice = nearest(str(name), self.spec.classes)
                raise InputError(f"threshold: the model has no class {name!r}. {advice}")
            if not (isinstance(least, int | float | np.number) and 0 < least <= 1):
                raise InputError(f"threshold: expected above 0 and up to 1, not {least!r}.")
            found[keys.index(label_key(str(name)))] = least
        return found


def choose(probabilities: Values, thresholds: Values) -> Any:
    """Return each row's class. One with a threshold, not NaN, wins if it reaches that, else never.

    Among several that do, or if none is left, the furthest past its threshold wins.
    """
    free, margins = np.isnan(thresholds), probabilities / thresholds
    return np.where(free, probabilities, np.where(margins >= 1, margins + 1, margins - 1)).argmax(1)
