"""Early stopping, on the labels that sites set aside for it."""

import math

from fedsift.messages.records import Figures
from fedsift.models.network import State


class EarlyStopping:
    """Keeps the most accurate weights, and waits while either accuracy or loss improves."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._best = (-1.0, -math.inf)  # accuracy, then minus the loss
        self._least_loss = math.inf
        self._waited = 0
        self.earlier_best: State | None = None  # None while the latest weights are the best
        self._weights: State = {}

    @property
    def exhausted(self) -> bool:
        return 0 < self._patience <= self._waited

    def watch(self, weights: State, figures: list[Figures]) -> dict[str, float]:
        """Take the sites' scores for these weights. Return them for metrics.jsonl."""
        rows, right, summed = (
            sum(site.get(f"stopping_{key}", 0) for site in figures)
            for key in ("rows", "right", "loss")
        )
        if not rows:
            return {}
        accuracy, loss = right / rows, summed / rows
        gained = accuracy > self._best[0] or loss < self._least_loss
        self._waited = 0 if gained else self._waited + 1
        self._least_loss = min(self._least_loss, loss)
        if (accuracy, -loss) > self._best:
            self._best, self._weights, self.earlier_best = (accuracy, -loss), weights, None
        elif self._patience:
            self.earlier_best = self._weights
        return {"stopping_accuracy": accuracy}
