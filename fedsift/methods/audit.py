"""From class probabilities and a site's evidence to a verdict on each row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsift.methods.noise_model import NoiseModel

RELABEL_ABOVE = 0.75  # confidence in another class
RELABEL_MEAN = 0.95  # and its mean over a site's relabelled rows, under the kernel judge
REVIEW_ABOVE = 0.5  # suspicion
FILL_ABOVE = 0.5  # confidence, for a row without a single label
LEAST_WITNESSES = 5  # rows of a class at other sites, for their evidence on it to count
CONFUSIONS = 5  # how many pairs of classes a site reports


@dataclass(frozen=True)
class Verdicts:
    suggested: NDArray[np.int64]
    confidence: NDArray[np.float64]  # that the suggested class is the true one
    suspicion: NDArray[np.float64]  # that the true class lies outside the evidence
    action: NDArray[np.str_]
    counts: NDArray[np.int64]  # C, the single labels
    joint: NDArray[np.float64]  # C × C, their expected numbers by true class, then label

    @property
    def noise(self) -> float | None:
        """The expected share of the single labels that is wrong."""
        return float(1 - self.joint.trace() / self.joint.sum()) if self.counts.any() else None

    def confusions(self) -> list[tuple[int, int, int]]:
        """Return the commonest mistakes: the true class, the label, and about how many rows."""
        wrong = self.joint * ~np.eye(len(self.joint), dtype=bool)
        places = (-wrong).ravel().argsort(kind="stable")[:CONFUSIONS].tolist()
        pairs = (divmod(place, len(wrong)) for place in places)
        return [(*pair, round(wrong[pair])) for pair in pairs if wrong[pair] > 1.5]

    def totals(self) -> dict[str, Any]:
        """Return what may leave the site."""
        actions = {name: int((self.action == name).sum()) for name in ("relabel", "review", "fill")}
        totals = {"rows": len(self.action), "counts": self.counts.tolist(), **actions}
        if self.noise is not None:
            totals["estimated_noise"] = max(self.noise, 0.0)
        return totals | {"confusions": self.confusions()}


def unverifiable(labels: Tensor, counts: list[int] | None, held: int = 0) -> Tensor:
    """Mark the rows given a class that hardly any other site holds. Their labels are kept.

    ``counts`` has the federation's given labels by class, without any site's ``held`` last rows.
    A site that is alone in it, or has no counts, can only vouch for itself, and does so for every
    class that is not rare.
    """
    counted = labels[: len(labels) - held]
    own = counted[counted >= 0].bincount(minlength=len(counts) if counts else int(labels.max()) + 2)
    elsewhere = own * 0 if counts is None else torch.tensor(counts) - own
    witnesses = elsewhere if elsewhere.any() else own
    return (labels >= 0) & (witnesses[labels] < LEAST_WITNESSES)


def believe(noise: NoiseModel, scores: Tensor, evidence: Tensor) -> Tensor:
    """Return the probabilities of the true class, from n × C scores and evidence."""
    return noise.posterior(*narrowed(scores, evidence))


def narrowed(scores: Tensor, evidence: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores of the classes that the evidence allows, and the single labels or -1."""
    single = evidence.sum(1) == 1
    # A candidate set is taken at its word, and an empty one allows every class.
    allowed = evidence | single[:, None] | ~evidence.any(1, keepdim=True)
    return scores.masked_fill(~allowed, -torch.inf), evidence.int().argmax(1).where(single, -1)


def too_doubtful(posterior: Tensor, labels: Tensor) -> Tensor:
    """Mark the least sure disputes: those that would take the mean confidence below its bound."""
    confidence, suggested = posterior.max(1)
    disputes = ((labels >= 0) & (suggested != labels)).nonzero().flatten()
    ranked, order = confidence[disputes].sort(descending=True, stable=True)
    beyond = ranked.cumsum(0) < RELABEL_MEAN * torch.arange(1, len(ranked) + 1)
    return torch.zeros_like(labels, dtype=torch.bool).index_fill(0, disputes[order[beyond]], True)


def decide(posterior: Tensor, evidence: Tensor, kept: Tensor) -> Verdicts:
    """Give each row an action. The rows marked ``kept`` are never relabelled or filled."""
    single = evidence.sum(1) == 1
    confidence, suggested = posterior.max(1)
    suspicion = (posterior * ~evidence).sum(1).clamp(max=1) * single
    disputed = ~evidence[torch.arange(len(evidence)), suggested]
    relabel = single & ~kept & disputed & (confidence > RELABEL_ABOVE)
    fill = ~single & ~kept & (confidence > FILL_ABOVE)
    review = ~single | (suspicion > REVIEW_ABOVE)
    masks = [mask.numpy() for mask in (relabel, fill, review)]
    action = np.select(masks, ["relabel", "fill", "review"], "keep")
    labels = evidence[single].int().argmax(1)
    classes = evidence.shape[1]
    joint = posterior.new_zeros(classes, classes).index_add_(0, labels, posterior[single]).T
    counts = labels.bincount(minlength=classes)
    by_row = suggested.numpy(), confidence.numpy(), suspicion.numpy(), action
    return Verdicts(*by_row, counts.numpy(), joint.numpy())
