"""Two models on the same test rows."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class Paired(NamedTuple):
    """The rows, by which of the models gets them right."""

    both: int
    first: int  # and not the second
    second: int
    neither: int

    @classmethod
    def of(cls, labels: NDArray[Any], first: NDArray[Any], second: NDArray[Any]) -> Self:
        """Take the models' predictions. A row without a label, which is -1, does not count."""
        kinds = 2 * (first != labels) + (second != labels)
        return cls(*np.bincount(kinds[labels >= 0], minlength=4).tolist())

    @property
    def accuracies(self) -> tuple[float, float]:
        return (self.both + self.first) / sum(self), (self.both + self.second) / sum(self)

    @property
    def lead(self) -> dict[str, float]:
        """The first's lead, with the 95% interval of Agresti and Min (2005)."""
        gap, rows = self.first - self.second, sum(self) + 2
        margin = 1.96 * math.sqrt(self.first + self.second + 1 - gap**2 / rows)
        low, high = max((gap - margin) / rows, -1), min((gap + margin) / rows, 1)
        return {"estimate": gap / sum(self), "low": low, "high": high}

    def figures(self) -> dict[str, Any]:
        """Return result.json's, where the first is the shared model and the second a site's own."""
        accuracy, alone = self.accuracies
        return {
            "accuracy": accuracy,
            "accuracy_alone": alone,
            "gain": self.lead,
            "test_rows": sum(self),
        }


class Alone(NamedTuple):
    """How the shared model compares at a site."""

    model: str  # what the site's best model alone is
    shared: Paired  # the shared model, against that
    adapted: Paired | None  # the shared model after more training here, against the shared one

    @property
    def adapted_wins(self) -> bool:
        return self.adapted is not None and self.adapted.lead["low"] > 0
