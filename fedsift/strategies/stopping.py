"""Early stopping, on the labels that sites set aside for it."""

import math
from dataclasses import dataclass, field

from fedsift.messages.records import Figures
from fedsift.models.network import State


@dataclass
class EarlyStopping:
    """Keeps the most accurate weights, and waits while either accuracy or loss improves."""

    patience: int
    best: tuple[float, float] = (-1.0, -math.inf)  # accuracy, then minus the loss
    least_loss: float = math.inf
    waited: int = 0
    weights: State = field(default_factory=dict)  # the best
    outdone: bool = False  # whether they beat the latest

    @property
    def exhausted(self) -> bool:
        return 0 < self.patience <= self.waited

    def watch(self, weights: State, figures: list[Figures]) -> dict[str, float]:
        """Take the sites' scores for these weights. Return them for metrics.jsonl."""
        rows, right, summed = (
            sum(site.get(f"stopping_{key}", 0) for site in figures)
            for key in ("rows", "right", "loss")
        )
        if not rows:
            return {}
        accuracy, loss = right / rows, summed / rows
        gained = accuracy > self.best[0] or loss < self.least_loss
        self.waited = 0 if gained else self.waited + 1
        self.least_loss = min(self.least_loss, loss)
        if (accuracy, -loss) > self.best:
            self.best, self.weights, self.outdone = (accuracy, -loss), weights, False
        elif self.patience:
            self.outdone = True
        return {"stopping_accuracy": accuracy}
