"""From a classifier's scores and a site's evidence to a verdict on each row."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsift.methods.noise_model import fit_noise_model, is_proven

RELABEL_ABOVE = 0.75  # confidence in another class
REVIEW_ABOVE = 0.5  # suspicion
FILL_ABOVE = 0.5  # confidence, for a row without a single label
LEAST_WITNESSES = 5  # rows of a class at other sites, for their word on it to count


@dataclass(frozen=True)
class Verdicts:
    suggested: NDArray[np.int64]
    confidence: NDArray[np.float64]  # that the suggested class is the true one
    suspicion: NDArray[np.float64]  # that the true class lies outside the evidence
    action: NDArray[np.str_]
    estimates: dict[str, float]  # for the site as a whole

    def totals(self) -> dict[str, float]:
        """Return what may leave the site."""
        actions = ("relabel", "review", "fill")
        return self.estimates | {action: int((self.action == action).sum()) for action in actions}


def unverifiable(labels: Tensor, counts: list[int] | None) -> Tensor:
    """Mark the rows given a class that hardly any other site holds. Their labels are kept.

    ``counts`` has the federation's given labels by class. A site that is alone in it, or has
    no counts, can only vouch for itself, and does so for every class that is not rare.
    """
    single = labels >= 0
    own = labels[single].bincount(minlength=len(counts) if counts else 1)
    elsewhere = own * 0 if counts is None else torch.tensor(counts) - own
    witnesses = elsewhere if elsewhere.any() else own
    return single & (witnesses[labels] < LEAST_WITNESSES)


def audit(
    scores: Tensor,
    evidence: Tensor,
    counts: list[int] | None = None,
    has_priors: bool = False,
    proven: bool = True,
    blind: Tensor | None = None,
) -> Verdicts:
    """Judge each row. ``scores`` and ``evidence`` are n × C.

    ``counts`` is as for `unverifiable`. ``has_priors``: the scores favour common classes.
    Unless the classifier is ``proven``, a label that it disputes is only marked for review.
    ``blind`` marks the rows whose scores rest on no evidence. They are never changed or filled.
    """
    single = evidence.sum(1) == 1
    labels = evidence.int().argmax(1).where(single, -1)
    own = labels[single].bincount(minlength=evidence.shape[1])
    totals = own if counts is None else torch.tensor(counts)
    model = fit_noise_model(scores, labels, totals if has_priors else None)
    # A candidate set is taken at its word, and an empty one allows every class.
    allowed = evidence | single[:, None] | ~evidence.any(1, keepdim=True)
    posterior = model.posterior(scores.masked_fill(~allowed, -torch.inf), labels)
    confidence, suggested = posterior.max(1)
    suspicion = (posterior * ~evidence).sum(1).clamp(max=1) * single

    if counts is None:  # the classifier is the site's own, so no other site can vouch for it
        proven = is_proven([model.agreement])
    blind = torch.zeros_like(single) if blind is None else blind
    kept = unverifiable(labels, counts) | (not proven) | blind
    action = np.select(
        [
            (single & ~kept & (suggested != labels) & (confidence > RELABEL_ABOVE)).numpy(),
            (~single & ~blind & (confidence > FILL_ABOVE)).numpy(),
            (~single | (suspicion > REVIEW_ABOVE)).numpy(),
        ],
        ["relabel", "fill", "review"],
        "keep",
    )
    estimates: dict[str, float] = {"no_evidence": int(blind.sum())} if blind.any() else {}
    if single.any():
        estimates |= {
            "estimated_noise": float(suspicion[single].mean()),
            "agreement": model.agreement,
            "temperature": model.temperature,
        }
    return Verdicts(suggested.numpy(), confidence.numpy(), suspicion.numpy(), action, estimates)
