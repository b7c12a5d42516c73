"""Which sites and which rows FedCova's external corrector relabels (arXiv 2603.04062)."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.stages import noise
from fedsift.auditing.stages.assessment import smoothed_shares
from fedsift.auditing.stages.beliefs import unverifiable
from fedsift.auditing.stages.bounds import cohens_kappa
from fedsift.auditing.stages.scores import Scores
from fedsift.auditing.stages.thresholds import MIN_KAPPA, MIN_ROWS_TO_VERIFY
from fedsift.config.strategies import FedCovaSettings
from fedsift.core.evidence import NO_LABEL
from fedsift.core.task import Number, RowCount, Share
from fedsift.core.tensors import Array
from fedsift.methods.fedcova.covariance import CovarianceClassifier, Moments, class_scores


def classifier_for(settings: FedCovaSettings, moments: Moments) -> CovarianceClassifier:
    ridge = settings.ridge(moments.scatters.shape[-1])
    return CovarianceClassifier.fit(moments, ridge, settings.classifier, settings.alpha)


def scores_for(settings: FedCovaSettings, moments: Moments, features: Tensor) -> Tensor:
    """Return what `classifier_for` would make of these features, sooner."""
    ridge = settings.ridge(features.shape[1])
    return class_scores(features, moments, ridge, settings.classifier, settings.alpha)


def moved_anchors(settings: FedCovaSettings, anchors: Tensor, moments: Moments) -> Tensor:
    """Return the moving average G (C × d × d) after one more round.

    A class whose anchor is still zero starts from its covariance.
    """
    keep = settings.anchor_momentum * anchors.flatten(1).any(1)[:, None, None]
    return keep * anchors + (1 - keep) * moments.covariances()


@dataclass(frozen=True)
class Disagreement:
    """How often others dispute its labels, how far it agrees with them, and how many it changes."""

    rate: Share | None = None  # None if it has no label that they could check
    agreement: Number = 0.0
    changes: RowCount = 0


def propose(
    settings: FedCovaSettings,
    scores: Tensor,
    labels: Tensor,
    given: Tensor,
    counts: list[int],
    fixed: Tensor | None = None,
) -> tuple[Tensor, Disagreement]:
    """At a site: return new ``labels`` (n), by the federation's n × C ``scores``.

    ``given`` are the labels before any correction, and ``counts`` the federation's, by class.
    The ``fixed`` rows keep their labels.
    """
    judged = eligible = (labels != NO_LABEL) & ~torch.from_numpy(
        unverifiable(given.numpy(), counts)
    )
    if not judged.any():
        return labels, Disagreement()
    # These take the given labels: the corrected ones agree with the classifier by design.
    scaled = Scores.from_model(scores.numpy(), None)
    agreement = _sure_agreement(scaled, given.numpy())
    if settings.guard:
        is_doubted = torch.from_numpy(_label_probabilities(scaled, given.numpy()) < 0.5)
        eligible = judged & (is_doubted | (labels != given))
    if fixed is not None:
        eligible = eligible & ~fixed
    chances = (scores / (settings.temperature or scaled.usual_temperature)).softmax(1)
    proposed = corrected(labels, chances, eligible, settings.threshold, settings.correct_rows)
    rate = float((scores.argmax(1) != labels)[judged].double().mean())
    return proposed, Disagreement(rate, agreement, int((proposed != labels).sum()))


def _label_probabilities(scores: Scores, labels: Array) -> Array:
    """Return the probability that each of n labels is right, if the scores can be trusted."""
    classes = scores.values.shape[1]
    is_single = labels != NO_LABEL
    even = smoothed_shares(np.zeros(classes))
    model = noise.shared_model(scores, even, None)
    for _ in range(2):  # as many steps of EM as the audit takes
        pair_counts = model.pair_counts(scores[is_single], labels[is_single])
        model = noise.shared_model(scores, even, pair_counts)
    posterior = noise.posterior(model.prior(scores), model.matrix.T[labels])
    return np.asarray(posterior[np.arange(len(labels)), labels])


def _sure_agreement(scores: Scores, labels: Array) -> float:
    """Return Cohen's κ on the surer half of the labelled rows.

    A few more rows count as agreeing by chance, so that a handful proves nothing.
    """
    rows = np.flatnonzero(labels != NO_LABEL)
    rows = rows[scores[rows].sureness().argsort(kind="stable")[len(rows) // 2 :]]
    predicted = scores[rows].predicted()
    classes = scores.values.shape[1]
    counts = (np.bincount(each, minlength=classes) for each in (predicted, labels[rows]))
    kappa = cohens_kappa(float((predicted == labels[rows]).sum()), *counts)
    return kappa * len(rows) / (len(rows) + MIN_ROWS_TO_VERIFY)


Ask = Callable[[list[str], bool], dict[str, Disagreement]]
"""Has these sites `propose`; if told so, by the covariances of all other sites."""


def accept(settings: FedCovaSettings, sites: list[str], ask: Ask) -> dict[str, int]:
    """On the server: return the sites that are to adopt new labels, and each one's number."""
    answers = ask(sites, settings.external is None)
    rates = {site: own.rate for site, own in answers.items() if own.rate is not None}
    # If no site vouches for the classifier, it may not have learned, and all labels look wrong.
    if settings.guard and not any(answers[site].agreement >= MIN_KAPPA for site in rates):
        return {}
    chosen = noisiest(rates, settings.correct_sites)
    if settings.external and chosen:
        answers |= ask(chosen[: settings.external], True)
    return {site: answers[site].changes for site in sorted(chosen) if answers[site].changes}


def noisiest(disagreement: Mapping[str, float], share: float) -> list[str]:
    """Return the given share of sites, rounded up, that disagree most with everybody else."""
    ranked = sorted(disagreement, key=lambda site: (-disagreement[site], site))
    return ranked[: math.ceil(share * len(ranked))]


def corrected(
    labels: Tensor, probabilities: Tensor, eligible: Tensor, threshold: float, share: float
) -> Tensor:
    """Return ``labels`` (n) with the most confident share of the disputed ones replaced.

    An eligible row is disputed when its most probable class in ``probabilities`` (n × C) is
    above the threshold, is held at this site and is not its label.
    """
    new, chances = labels.numpy().copy(), probabilities.numpy()  # quicker on a small site
    confidence, predicted = chances.max(1), chances.argmax(1)
    held = np.bincount(new[new != NO_LABEL], minlength=chances.shape[1])[predicted] > 0
    sure = eligible.numpy() & (confidence > threshold)
    disputed = np.flatnonzero(sure & (predicted != new) & held)
    ranked = disputed[np.argsort(-confidence[disputed], kind="stable")]
    chosen = ranked[: math.ceil(share * len(disputed))]
    new[chosen] = predicted[chosen]
    return torch.from_numpy(new)
