"""What each of a site's labels says of its row's class, which is all that sift trains on."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch

from fedsift.auditing.stages import noise
from fedsift.auditing.stages.beliefs import unverifiable
from fedsift.auditing.stages.calibration import site_offsets
from fedsift.auditing.stages.judged_site import Probabilities
from fedsift.auditing.tasks.audit import LABEL_LIKELIHOODS
from fedsift.auditing.tasks.judge import Judge
from fedsift.auditing.tasks.noise import judged_by_regression
from fedsift.auditing.tasks.site_regression import FITTED, SiteRegression
from fedsift.auditing.tasks.teaching import lesson_rows
from fedsift.client.context import AuditContext
from fedsift.client.trainers.losses import CrossEntropy
from fedsift.core.arrays import Array
from fedsift.core.evidence import NO_LABEL, is_informative, memberships
from fedsift.core.result_fields import Shape
from fedsift.core.seeds import generator
from fedsift.core.site import CLASS_PROBABILITIES, Site
from fedsift.core.task import task

# In a site's state, beside `LABEL_LIKELIHOODS`:
TRAINED_ON = "trained_on"  # n × C, the loss's weight on each class; rows sum to 1, or 0 unlabelled
PRIOR = "prior"  # n × C, the judge's probabilities without the label; `BELIEVED` has them with it
TILT = "tilt"  # C, offsets to the judge's log-probabilities that fit them to the site's class mix

_DECIDED_WEIGHT = 4  # of a row whose class a person has decided
_TRUSTED_POWER = 3  # on the probabilities of a judge that is fully trusted
_CHANGE_ABOVE = 0.75  # for losses that need single labels, the confidence that replaces a label
_VALIDATION_SHARE = 0.1
MAX_VALIDATION_ROWS = 2000  # over all sites


@dataclass(frozen=True)
class LabelRequest:
    judge: Judge
    counts: list[int]  # the federation's given labels, by class
    refitted_weights: Array | None = None  # of the shared regression, after `judge_refit`
    refits: int = 0  # how many of those there have been


@dataclass(frozen=True)
class RefitMoments:
    """Σ φyᵀ with jitter, where y is now a row's probable classes."""

    moments: Annotated[Array, Shape("judge.setup.features.narrow.width", "classes")]


@task
def judge_refit(context: AuditContext, request: LabelRequest) -> RefitMoments:
    """Probable classes scatter less than labels, so a regression on them is a better judge.

    But each row's probable classes depend on the other rows' labels, so leaving a row out no longer
    removes all trace of its label. The refit therefore serves for training, and not for the audit.

    Jitter is random noise that keeps single rows from being read out of the sum. One draw is the
    same in every refit, so that averaging cannot remove it. A second is new each time, so that
    subtracting two refits cannot either.
    """
    setup = request.judge.setup
    assert setup
    targets = _probabilities(context, request).posterior - setup.label_shares
    regression = SiteRegression(setup, context)
    targets = regression.jittered(targets, "probable")
    targets = regression.jittered(targets, f"refit {request.refits}")
    return RefitMoments(regression.moments(targets))


@task
def sift(context: AuditContext, request: LabelRequest) -> None:
    """Store the likelihoods for cross-entropy. Any other loss gets new single labels."""
    judge = request.judge
    assert judge.setup
    assert judge.assessment
    site = context.training.site
    trained = slice(len(site.evidence))
    probabilities = _probabilities(context, request)
    prior = probabilities.prior[trained]
    likelihoods = probabilities.likelihoods[trained]
    believed = probabilities.posterior[trained]

    # The likelihoods are multiplied by the judge's probabilities, raised to a power that grows with
    # the trust in it. This keeps the model from fitting mistakes that all sites make alike.
    trained_on = noise.posterior(prior ** (_TRUSTED_POWER * judge.assessment.trust), likelihoods)
    if judge.correction.rows:  # decisions have shown noise that no matrix describes
        believed = lesson_rows(context, judge).corrected(judge.correction)
        # The correction gives only final probabilities, so they stand in for the other three too.
        prior = believed
        likelihoods = believed
        trained_on = believed

    given = site.given.numpy()
    # A label stays as given if the judge cannot check its class, if the judge has learned nothing,
    # or if a person has decided it.
    as_given = unverifiable(given, request.counts) | (judge.setup.label_shares[given] == 0)
    as_given |= not (judge.assessment.summary.learned or judge.correction.rows)
    if site.fixed is not None:
        as_given |= site.fixed
    as_given &= given != NO_LABEL
    is_labelled = is_informative(site.evidence)

    def final(array: Array) -> Array:
        """Restore the labels that stay as given, and set the unlabelled rows to 0."""
        return np.where(as_given[:, None], site.evidence, array) * is_labelled[:, None]

    if not isinstance(context.training.trainer, CrossEntropy):
        is_changed = (given != NO_LABEL) & (final(believed).max(1) > _CHANGE_ABOVE)
        site.relabel(torch.from_numpy(np.where(is_changed, final(believed).argmax(1), given)))
        return
    log_prior = np.log(probabilities.prior[trained][is_labelled] + 1e-30)
    arrays = {
        LABEL_LIKELIHOODS: final(likelihoods),
        TRAINED_ON: final(trained_on),
        CLASS_PROBABILITIES: final(believed),
        PRIOR: final(prior),
        TILT: site_offsets(log_prior, final(likelihoods)[is_labelled]),
    }
    site.store({name: torch.from_numpy(array).float() for name, array in arrays.items()})


def _probabilities(context: AuditContext, request: LabelRequest) -> Probabilities:
    """Return those of all the site's rows, by the latest scores."""
    setup, assessment = request.judge.setup, request.judge.assessment
    assert setup
    assert assessment
    fitted = context.site.state[FITTED].numpy()
    if request.refitted_weights is not None:
        regression = SiteRegression(setup, context)
        outputs = regression.shared_outputs(request.refitted_weights)
        # They keep the spread of the first scores, for which the noise model was fitted.
        trained = slice(len(context.training.site.evidence))
        spread = np.linalg.norm(fitted[trained] - setup.label_shares)
        fitted = regression.as_fitted(outputs * spread / (np.linalg.norm(outputs[trained]) + 1e-9))
    judged = judged_by_regression(context, setup, fitted)
    return judged.probabilities(assessment, context.site.unreviewed().evidence)


def weighted_likelihoods(site: Site, validation_share: float = 0) -> Array:
    """Return L, n × C, for the loss −log Σ_c p(c | x) L[c]. Each row adds up to its weight.

    L[c] is the likelihood of the row's label under the true class c, times a power of the judge's
    probability of c, as `sift` stored it.
    Validation rows weigh nothing. A site that has missed the judge trains on its labels as given.
    """
    likelihoods = memberships(site.evidence)
    if TRAINED_ON in site.state:
        likelihoods = site.state[TRAINED_ON].numpy()
    weights = np.ones(len(likelihoods), np.float32)
    if site.fixed is not None:
        weights[site.fixed] = _DECIDED_WEIGHT
    weights[validation_rows(site, validation_share)] = 0
    return np.asarray(likelihoods * weights[:, None])


def validation_share_for(rows: int) -> float:
    """Return the share of the federation's training rows to hold out for validation.

    They choose the network's weight in its blend with the linear model.
    """
    return min(_VALIDATION_SHARE, MAX_VALIDATION_ROWS / max(rows, 1))


def validation_rows(site: Site, share: float) -> Array:
    """Return the indices of the site's validation rows, which are about this share of all.

    A group's rows are chosen together. A row whose label a person has decided is never chosen.
    """
    draws = generator(site.seed, "validation", site.name).random(len(site.evidence))
    if site.groups:
        draws = draws[site.groups.firsts]
    is_chosen = (draws < share) & (CLASS_PROBABILITIES in site.state)
    if site.fixed is not None:
        is_chosen &= ~site.fixed
    return np.flatnonzero(is_chosen)
