"""Early stopping, on the labels that sites set aside for it: a graph's stopping nodes."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fedsift.client.context import TaskContext
from fedsift.client.training import NEGLIGIBLE, Update
from fedsift.core.evidence import is_informative
from fedsift.core.result_fields import Number, RowCount
from fedsift.core.tensors import Tensors


@dataclass(frozen=True, kw_only=True)
class ScoredUpdate(Update):
    """The change to the network times the rows that trained; scores on a graph's stopping nodes.

    The scores are those of the network as it arrived. Plug-ins know this class as ``Update``.

    Attributes:
        stopping_rows: The number of stopping rows that have a label.
        stopping_right: How many of those the network predicts correctly.
        stopping_loss: The sum of their cross-entropies.
    """

    stopping_rows: RowCount = 0
    stopping_right: RowCount = 0
    stopping_loss: Number = 0.0


def stopping_scores(context: TaskContext, weights: Tensors) -> dict[str, Any]:
    """Return the ``stopping_*`` fields of `ScoredUpdate`, or none if there is nothing to score."""
    if not context.stopping:
        return {}
    is_stopping_row, evidence = context.stopping
    is_labelled = is_informative(evidence)
    if not is_labelled.any():
        return {}

    network_probabilities = context.outputs(weights).softmax(1).numpy()
    probabilities = context.trainer.predict(context.site, lambda: network_probabilities)
    if probabilities is None:
        probabilities = network_probabilities
    probabilities = probabilities[is_stopping_row][is_labelled]

    candidates = evidence[is_labelled]
    is_right = candidates[np.arange(len(probabilities)), probabilities.argmax(1)]
    likelihoods = (probabilities * candidates).sum(1)
    return {
        "stopping_rows": len(probabilities),
        "stopping_right": int(is_right.sum()),
        "stopping_loss": float(-np.log(likelihoods + NEGLIGIBLE).sum()),
    }


@dataclass(frozen=True)
class EarlyStopping:
    """The most accurate weights so far, and how long neither accuracy nor loss has improved.

    Attributes:
        best: The accuracy of the best weights, and minus their loss, which breaks ties.
        least_loss: The minimum loss of any weights so far.
        waited: The number of rounds since the accuracy or the loss last improved.
        weights: The best weights.
        outdone: Whether the run should end with those, in place of the latest.
    """

    best: tuple[float, float] = (-1.0, -math.inf)
    least_loss: float = math.inf
    waited: int = 0
    weights: Tensors = field(default_factory=dict)
    outdone: bool = False

    def after(self, weights: Tensors, total: ScoredUpdate, patience: int) -> Self:
        """Return the record after one more round.

        Args:
            weights: The weights that the sites scored.
            total: The sum of the sites' updates, with those scores.
            patience: 0 if early stopping is off. The latest weights then always count.
        """
        accuracy = total.stopping_right / total.stopping_rows
        loss = total.stopping_loss / total.stopping_rows
        best_accuracy, _ = self.best
        has_improved = accuracy > best_accuracy or loss < self.least_loss
        waited = 0 if has_improved else self.waited + 1
        updated = replace(self, waited=waited, least_loss=min(self.least_loss, loss))

        score = (accuracy, -loss)
        if score > self.best:
            return replace(updated, best=score, weights=weights, outdone=False)
        return replace(updated, outdone=bool(patience))
