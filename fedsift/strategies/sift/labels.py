"""Step 1: what each of a site's labels says of its row's class, which is all that sift trains on.

The audit's noise model gives three vectors over the classes y, for a row with the label ỹ:

    prior(y)         by the judge's scores alone
    likelihood(y)    T[y, ỹ], by the label alone
    posterior(y)     by both

The task `sift` stores them, together with the vector L of the loss −log Σ_y p(y | x) L(y):

    L(y) ∝ likelihood(y) · prior(y)^(3 · trust)

If the judge is not trusted (see `Assessment.trust`), that is the plain forward correction. The more
it is trusted, the more its prior keeps the model from fitting mistakes that all sites make alike.

`judge_refit` may improve the judge beforehand. `weighted_likelihoods` reads L for steps 2 and 3.
"""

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
from fedsift.auditing.tasks.scores import judged_by_regression
from fedsift.auditing.tasks.site_regression import FITTED, SiteRegression
from fedsift.auditing.tasks.teaching import rows_with_decisions
from fedsift.client.context import AuditContext
from fedsift.client.trainers.losses import CrossEntropy
from fedsift.core.arrays import Array, Indices, Mask
from fedsift.core.evidence import NO_LABEL, is_informative, memberships
from fedsift.core.result_fields import Shape
from fedsift.core.site import Site
from fedsift.core.task import task
from fedsift.strategies.rows_aside import draw_rows_aside

# Keys of a site's state, for its n training rows. `LABEL_LIKELIHOODS` has their likelihoods.

TRAINED_ON = "trained_on"
"""n × C, L. A row sums to 1, or to 0 if it has no label."""

PRIOR = "prior"
"""n × C, the judge's probabilities without the label."""

POSTERIOR = "believed"
"""n × C, the probabilities with the label. They are scored as the labels that sift trains on."""

TILT = "tilt"
"""C, offsets to the judge's log probabilities that fit them to the site's mix of classes."""

MAX_VALIDATION_ROWS = 2000  # over all sites
_VALIDATION_SHARE = 0.1

_TRUSTED_POWER = 3  # on the prior of a judge that is fully trusted
_DECIDED_WEIGHT = 4  # of a row whose class a person has decided
_RELABEL_ABOVE = 0.75  # for losses that need single labels, the confidence that replaces a label


@dataclass(frozen=True)
class LabelRequest:
    """The request of both tasks.

    Attributes:
        judge: The kernel judge.
        counts: C, the given labels of all sites, by class.
        refitted_weights: D × C, the shared regression's weights after the last `judge_refit`.
        refits: How many refits there have been.
    """

    judge: Judge
    counts: list[int]
    refitted_weights: Array | None = None
    refits: int = 0


@task
def sift(context: AuditContext, request: LabelRequest) -> None:
    """Store what the labels say, for cross-entropy. Any other loss gets new single labels."""
    judge = request.judge
    assert judge.assessment
    site = context.training.site
    training_rows = slice(len(site.evidence))
    probabilities = _probabilities(context, request)

    if judge.correction.rows:
        # Decisions have shown noise that no matrix describes. The correction gives only a
        # posterior, so that stands in for the other three too.
        posterior = rows_with_decisions(context, judge).corrected(judge.correction)
        prior = posterior
        likelihoods = posterior
        trained_on = posterior
    else:
        posterior = probabilities.posterior[training_rows]
        prior = probabilities.prior[training_rows]
        likelihoods = probabilities.likelihoods[training_rows]
        power = _TRUSTED_POWER * judge.assessment.trust
        trained_on = noise.posterior(prior**power, likelihoods)

    stays_as_given = _stays_as_given(site, request)
    is_labelled = is_informative(site.evidence)

    def with_given_labels(array: Array) -> Array:
        """Put back the labels that stay as given, and set the unlabelled rows to 0."""
        return np.where(stays_as_given[:, None], site.evidence, array) * is_labelled[:, None]

    posterior = with_given_labels(posterior)
    site.suspect((posterior * ~site.evidence).sum(1))
    if not isinstance(context.training.trainer, CrossEntropy):
        _relabel(site, posterior)
        return

    likelihoods = with_given_labels(likelihoods)
    log_prior = np.log(probabilities.prior[training_rows][is_labelled] + 1e-30)
    arrays = {
        LABEL_LIKELIHOODS: likelihoods,
        TRAINED_ON: with_given_labels(trained_on),
        POSTERIOR: posterior,
        PRIOR: with_given_labels(prior),
        TILT: site_offsets(log_prior, likelihoods[is_labelled]),
    }
    site.store({key: torch.from_numpy(array).float() for key, array in arrays.items()})


def _stays_as_given(site: Site, request: LabelRequest) -> Mask:
    """Mark the single labels that are taken as right.

    They are those of a class that the judge cannot check, those that a person has decided, and all
    if the judge has learned nothing.
    """
    judge = request.judge
    assert judge.setup
    assert judge.assessment
    labels = site.given.numpy()
    has_label = labels != NO_LABEL
    if not (judge.assessment.summary.learned or judge.correction.rows):
        return np.asarray(has_label)
    stays = unverifiable(labels, request.counts) | (judge.setup.label_shares[labels] == 0)
    if site.fixed is not None:
        stays |= site.fixed
    return np.asarray(stays & has_label)


def _relabel(site: Site, posterior: Array) -> None:
    """Replace each single label by its row's likeliest class, where that is probable enough."""
    labels = site.given.numpy()
    is_replaced = (labels != NO_LABEL) & (posterior.max(1) > _RELABEL_ABOVE)
    site.relabel(torch.from_numpy(np.where(is_replaced, posterior.argmax(1), labels)))


@dataclass(frozen=True)
class RefitMoments:
    """Σ φyᵀ with jitter, where y is now a row's probable classes."""

    moments: Annotated[Array, Shape("judge.setup.features.narrow.width", "classes")]


@task
def judge_refit(context: AuditContext, request: LabelRequest) -> RefitMoments:
    """Return the sums for a shared regression on the posteriors, in place of the labels.

    Posteriors scatter less than labels, so that regression is a better judge. But each row's
    posterior depends on the other rows' labels, so leaving a row out no longer removes all trace of
    its label. The refit therefore serves for training, and not for the audit.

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


def _probabilities(context: AuditContext, request: LabelRequest) -> Probabilities:
    """Apply the noise model to all of the site's rows, with the scores of any last refit."""
    setup = request.judge.setup
    assessment = request.judge.assessment
    assert setup
    assert assessment
    fitted = context.site.state[FITTED].numpy()
    if request.refitted_weights is not None:
        regression = SiteRegression(setup, context)
        outputs = regression.shared_outputs(request.refitted_weights)
        # They are scaled to the spread of the first scores, for which the noise model was fitted.
        training_rows = slice(len(context.training.site.evidence))
        first_spread = np.linalg.norm(fitted[training_rows] - setup.label_shares)
        spread = np.linalg.norm(outputs[training_rows]) + 1e-9
        fitted = regression.as_fitted(outputs * first_spread / spread)
    judged = judged_by_regression(context, setup, fitted)
    return judged.probabilities(assessment, context.site.unreviewed().evidence)


# For the later steps.


def weighted_likelihoods(site: Site, validation_share: float = 0) -> Array:
    """Return the n × C vectors L, each scaled to add up to its row's weight in the loss.

    A decided row weighs more than others, and a validation row nothing. A site that has missed the
    judge has no L stored, and trains on its labels as given.
    """
    if TRAINED_ON in site.state:
        likelihoods = site.state[TRAINED_ON].numpy()
    else:
        likelihoods = memberships(site.evidence)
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


def validation_rows(site: Site, share: float) -> Indices:
    """Return the indices of the site's validation rows, which are about this share of all.

    A site that has missed the judge has none, as it has no posteriors to validate against.
    """
    if TRAINED_ON not in site.state:
        return np.zeros(0, np.int64)
    return np.flatnonzero(draw_rows_aside(site, "validation", share))
