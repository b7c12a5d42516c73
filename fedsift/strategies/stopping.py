"""Early stopping, on the labels that sites set aside for it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedsift.client.context import TaskContext
from fedsift.client.training import NEGLIGIBLE, Update
from fedsift.core.evidence import is_informative
from fedsift.core.task import Number, RowCount
from fedsift.core.tensors import Tensors


@dataclass(frozen=True, kw_only=True)
class ScoredUpdate(Update):
    """The change to the network times the rows that trained; scores on a graph's stopping nodes."""

    stopping_rows: RowCount = 0
    stopping_right: RowCount = 0
    stopping_loss: Number = 0.0


def stopping_scores(context: TaskContext, weights: Tensors) -> dict[str, Any]:
    """Return the fields of `ScoredUpdate` for these weights."""
    if not context.stopping:
        return {}
    rows, evidence = context.stopping
    if not (labelled := is_informative(evidence)).any():
        return {}
    plain = context.outputs(weights).softmax(1).numpy()
    predicted = context.trainer.predict(context.site, lambda: plain)
    shares = (plain if predicted is None else predicted)[rows][labelled]
    allowed = evidence[labelled]
    return {
        "stopping_rows": len(shares),
        "stopping_right": int(allowed[np.arange(len(shares)), shares.argmax(1)].sum()),
        "stopping_loss": float(-np.log((shares * allowed).sum(1) + NEGLIGIBLE).sum()),
    }


@dataclass(frozen=True)
class EarlyStopping:
    """Keeps the most accurate weights, and waits while either accuracy or loss improves."""

    best: tuple[float, float] = (-1.0, -math.inf)  # accuracy, then minus the loss
    least_loss: float = math.inf
    waited: int = 0
    weights: Tensors = field(default_factory=dict)  # the best
    outdone: bool = False  # whether they beat the latest

    def after(self, weights: Tensors, total: ScoredUpdate, patience: int) -> "EarlyStopping":
        """Take in the sites' scores for these weights."""
        accuracy = total.stopping_right / total.stopping_rows
        loss = total.stopping_loss / total.stopping_rows
        waited = 0 if accuracy > self.best[0] or loss < self.least_loss else self.waited + 1
        after = replace(self, waited=waited, least_loss=min(self.least_loss, loss))
        if (accuracy, -loss) > self.best:
            return replace(after, best=(accuracy, -loss), weights=weights, outdone=False)
        return replace(after, outdone=bool(patience))
