"""From class probabilities and a site's evidence to a verdict on each row."""

from dataclasses import astuple, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, class_counts, single_labels
from fedsift.core.seeds import generator
from fedsift.methods.neighbours import Array
from fedsift.methods.noise_model import NoiseModel
from fedsift.methods.sampling import NEXT_DECISIONS, Estimate, Mask, draw_queue
from fedsift.methods.teaching import Correction, JudgedRows

RELABEL_ABOVE = 0.75  # confidence in another class
RELABEL_MEAN = 0.95  # and its mean, over a site's relabels from one class to another
REVIEW_ABOVE = 1 / 3  # suspicion
FILL_ABOVE = 0.5  # confidence, for a row without a single label
LEAST_WITNESSES = 5  # rows of a class at other sites, for their evidence on it to count
CONFUSIONS = 5  # how many pairs of classes a site reports

_UNPROVEN_WEIGHT = 0.1  # of a model that nothing vouches for
_TAUGHT_ENOUGH = 100  # decisions, from which only the corrected probabilities decide on relabels
_TAUGHT_RIGHT = 0.98  # how far those are believed


@dataclass(frozen=True)
class Beliefs:
    """What is believed of each row, as if nobody had decided on that row."""

    posterior: Array  # n × C, the probabilities of the true class
    assured: Array  # n × C, lower ones, on which labels are changed
    kept: Mask  # the rows that are never relabelled or filled
    learned: bool = True  # if not, the posterior is no measure of the noise

    def taught(self, rows: JudgedRows, correction: Correction) -> Self:
        """``rows`` has this posterior."""
        posterior, trust = rows.corrected(correction), min(correction.rows / _TAUGHT_ENOUGH, 1)
        assured = trust * _TAUGHT_RIGHT * posterior + (1 - trust) * self.assured
        return replace(
            self, posterior=posterior, assured=assured, learned=self.learned or trust == 1
        )

    def noise(self, evidence: Evidence, decisions: Decisions) -> Estimate:
        """Estimate how many of the single labels are still wrong, given that decided evidence."""
        before = single_labels(decisions.undone(evidence))
        expected = 1 - self.posterior[np.arange(len(before)), before].clip(max=1)
        found = np.where(decisions.fixed, decisions.answers != before, np.nan)
        single = single_labels(evidence) != NO_LABEL
        weights = decisions.weights * (before != NO_LABEL)
        estimate = Estimate.of(expected, found, single & ~decisions.fixed, weights)
        return replace(estimate, rows=float(single.sum()))


@dataclass(frozen=True)
class Grounds:
    """What a site's verdicts rest on, from which a review gives new ones without a run."""

    beliefs: Beliefs
    rows: JudgedRows  # with that posterior
    seen: Mask  # the decided rows that cannot teach, as the judge was fitted to their decisions


@dataclass(frozen=True)
class Verdicts:
    suggested: NDArray[np.int64]
    confidence: NDArray[np.float64]  # that the suggested class is the true one
    suspicion: NDArray[np.float64]  # that the true class lies outside the evidence
    action: NDArray[np.str_]
    places: NDArray[np.int64]  # in the review queue, from 1; 0 for a row that has been answered
    chances: Array  # of being its first
    counts: NDArray[np.int64]  # C, the single labels
    joint: NDArray[np.float64]  # C × C, their expected numbers by true class, then label
    noise: Estimate  # of the wrong ones among them
    learned: bool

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
        soon = (self.places > 0) & (self.places <= NEXT_DECISIONS)
        return totals | {
            "confusions": self.confusions() if self.learned else [],
            "next_finds": float(self.suspicion[soon].sum()) if self.learned else None,
            "learned": self.learned,
            "wrong": astuple(self.noise),
        }


def unverifiable(labels: Tensor, counts: list[int] | None, held: int = 0) -> Tensor:
    """Mark the rows given a class that hardly any other site holds. Their labels are kept.

    ``counts`` has the federation's given labels by class, without any site's ``held`` last rows.
    A site that is alone in it, or has no counts, can only vouch for itself, and does so for every
    class that is not rare.
    """
    counted = (given := labels.numpy())[: len(labels) - held]
    own = np.bincount(counted[counted >= 0], minlength=len(counts) if counts else given.max() + 2)
    elsewhere = own * 0 if counts is None else counts - own
    witnesses = elsewhere if elsewhere.any() else own
    return torch.from_numpy((given >= 0) & (witnesses[given] < LEAST_WITNESSES))


def believe(noise: NoiseModel, scores: Tensor, evidence: Tensor) -> Tensor:
    """Return the probabilities of the true class, from n × C scores and evidence."""
    return noise.posterior(*narrowed(scores, evidence))


def narrowed(scores: Tensor, evidence: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores of the classes that the evidence allows, and the single labels or -1."""
    single = evidence.sum(1) == 1
    # A candidate set is taken at its word, and an empty one allows every class.
    allowed = evidence | single[:, None] | ~evidence.any(1, keepdim=True)
    return scores.masked_fill(~allowed, -torch.inf), evidence.int().argmax(1).where(single, -1)


def only_ranking(posterior: Array, evidence: Evidence) -> Array:
    """Draw the probabilities so close to each single label that none is flagged."""
    drawn = evidence + _UNPROVEN_WEIGHT * (posterior - evidence)
    return np.where(evidence.sum(1, keepdims=True) == 1, drawn, posterior)


def sure_enough(confidence: Array, pairs: Labels) -> Mask:
    """Mark, among the rows of each pair, the surest ones, while their mean is `RELABEL_MEAN`."""
    order = np.lexsort((-confidence, pairs))
    surplus = np.append(0, (confidence[order] - RELABEL_MEAN).cumsum())
    sure = np.zeros(len(order), bool)
    sure[order] = surplus[1:] >= surplus[pairs[order].searchsorted(pairs[order])]
    return sure


def decide(
    beliefs: Beliefs, evidence: Evidence, decisions: Decisions | None, seed: int, site: str
) -> Verdicts:
    """Give each row an action, and a place in the queue. ``evidence`` has the decisions."""
    decisions, classes = decisions or Decisions.none(evidence), evidence.shape[1]
    posterior = np.where(decisions.fixed[:, None], evidence, beliefs.posterior).astype(np.float64)
    labels, suggested, confidence = single_labels(evidence), posterior.argmax(1), posterior.max(1)
    single, assured = labels != NO_LABEL, beliefs.assured[np.arange(len(labels)), suggested]
    suspicion = (posterior * ~evidence).sum(1).clip(max=1) * single
    free = ~beliefs.kept & (decisions.answers == NO_LABEL)
    relabel = free & single & (suggested != labels) & (assured > RELABEL_ABOVE)
    relabel[relabel] = sure_enough(assured[relabel], (labels * classes + suggested)[relabel])
    fill, review = free & ~single & (confidence > FILL_ABOVE), ~single | (suspicion > REVIEW_ABOVE)
    actions = {"drop": decisions.dropped, "relabel": relabel, "fill": fill, "review": review}
    action = np.select([*actions.values()], [*actions], "keep")
    unmended = np.where(relabel | ~single, 1 - confidence, suspicion)
    waiting = decisions.answers == NO_LABEL
    places, chances = draw_queue(
        posterior, unmended, waiting, generator(seed, "queue", site, int(waiting.sum()))
    )
    joint = np.zeros((classes, classes))
    np.add.at(joint, labels[single], posterior[single])
    totals = class_counts(evidence), joint.T, beliefs.noise(evidence, decisions), beliefs.learned
    return Verdicts(suggested, confidence, suspicion, action, places, chances, *totals)
