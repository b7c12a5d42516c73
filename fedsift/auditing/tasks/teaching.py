"""Stage 4: decisions at any site teach the kernel judge, and so the audit at every site.

`stages.feedback` fits the correction, and needs three kinds of sum over the decided rows. Each is a
task here. `teach` runs that fit at the server, with an exchange for each sum.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from typing_extensions import override

from fedsift.auditing.stages import feedback
from fedsift.auditing.stages.feedback import (
    RELABEL_CONFIDENCES,
    STEP_SIZES,
    Correction,
    JudgedRows,
    NewtonSums,
)
from fedsift.auditing.tasks.inputs import judged_inputs
from fedsift.auditing.tasks.judge import Judge, with_arrays
from fedsift.auditing.tasks.scores import judged_by_regression
from fedsift.auditing.tasks.site_regression import FITTED
from fedsift.client.context import AuditContext
from fedsift.core.arrays import Array, Mask
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL
from fedsift.core.federation import Federation
from fedsift.core.result_fields import NON_NEGATIVE, Shape
from fedsift.core.site import Site
from fedsift.core.task import Q, R, Task, task
from fedsift.privacy import hiding

# The deviation of the jitter on the summed moments, relative to a usual value. A residual's length
# is √2 at most, so a row can be estimated to half a standard deviation at best.
JITTER = 0.7


# At a site: the rows that a correction is learned from, and applied to.


def judged_rows(
    site: Site, judge: Judge, fitted: Array, posterior: Array, inputs: Array | None = None
) -> JudgedRows:
    """Return the site's first m rows in the form that a correction takes, without any decisions.

    Args:
        site: All of its n rows.
        judge: Gives the scales of all sites' rows. Where it has none, this site's rows give them.
        fitted: n × C, the judge's outputs.
        posterior: m × C, from stage 3.
        inputs: n × d, which describe the rows. By default they are the kernel judge's.
    """
    site = site.unreviewed()
    row_count = len(posterior)
    if inputs is None:
        inputs = judged_inputs(site)
    inputs = inputs[:row_count]

    if judge.setup and judge.assessment:
        plan = judge.setup.features
        centre = plan.mean
        variances = plan.variances
        share_of_rows = row_count / plan.rows
    else:
        centre = inputs.mean(0)
        variances = inputs.var(0)
        share_of_rows = 1
    return JudgedRows(
        inputs=inputs,
        centre=centre,
        length=math.sqrt(variances.sum()) or 1,
        shares=judge.setup.label_shares if judge.setup else posterior.mean(0),
        part=share_of_rows,
        fitted=fitted[:row_count],
        believed=posterior,
        labels=site.given.numpy()[:row_count],
        decided=np.full(row_count, NO_LABEL),
    )


def teaching_mask(context: AuditContext, judge: Judge) -> Mask:
    """Mark, among all n rows, those whose decisions teach the judge.

    None does at a site with too few decisions to hide each other in a sum. And a judge that a model
    is trained on never learns from the held-out rows.
    """
    decisions = context.site.decisions or Decisions.none(context.site.evidence)
    teaches = decisions.checked & decisions.read
    if not (judge.setup and judge.assessment):  # nothing of them leaves the site
        return teaches
    if not judge.setup.all_rows:
        teaches[len(teaches) - context.held :] = False
    return np.asarray(teaches & context.limits.allows_sum(int(teaches.sum())))


def rows_with_decisions(context: AuditContext, judge: Judge) -> JudgedRows:
    """Return the rows that the kernel judge was fitted on, with the decisions that teach it.

    They are cached, as each of this stage's exchanges needs the same ones.
    """
    setup = judge.setup
    assessment = judge.assessment
    assert setup
    assert assessment

    def compute() -> JudgedRows:
        site = context.site
        judged = judged_by_regression(context, setup)
        summed = slice(judged.summed_rows)
        posterior = judged.probabilities(assessment, site.unreviewed().evidence).posterior
        rows = judged_rows(site, judge, site.state[FITTED].numpy(), posterior[summed])
        if not site.decisions:
            return rows
        return rows.with_decisions(site.decisions[summed], teaching_mask(context, judge)[summed])

    return context.site.cached("lesson", compute, version=assessment.tallies.pairs.tobytes())


# At a site: the tasks.


@dataclass(frozen=True)
class TeachingRequest:
    """Asks for one of the three sums.

    Attributes:
        judge: The kernel judge, with the correction as far as it has been fitted.
        tried: For `teach_weights`, S × K candidates for the weights of the correction's terms.
    """

    judge: Judge
    tried: Array | None = None

    @property
    def terms(self) -> int:
        """The number K of the correction's terms."""
        assert self.tried is not None
        return int(self.tried.shape[1])

    @property
    def width(self) -> int:
        """The length 2C + d of ψ, which is a row's given label, scores and inputs."""
        assert self.judge.setup
        return 2 * len(self.judge.setup.label_shares) + self.judge.setup.features.inputs


@dataclass(frozen=True)
class WeightSums:
    """The correction's loss, mostly on decided rows, and its derivatives in up to seven weights.

    The fields are those of `NewtonSums`.
    """

    losses: Annotated[Array, Shape(len(STEP_SIZES)), NON_NEGATIVE]
    gradients: Annotated[Array, Shape(len(STEP_SIZES), "terms")]
    hessians: Annotated[Array, Shape(len(STEP_SIZES), "terms", "terms")]
    squares: Annotated[Array, Shape("terms"), NON_NEGATIVE]
    rows: Annotated[Array, Shape(1), NON_NEGATIVE]


@task
def teach_weights(context: AuditContext, request: TeachingRequest) -> WeightSums:
    """Return the site's term of one Newton step on the correction's weights."""
    assert request.tried is not None
    rows = rows_with_decisions(context, request.judge)
    return WeightSums(*rows.newton_sums(request.judge.correction, request.tried))


@dataclass(frozen=True)
class ResidualMoments:
    """Σ ψrᵀ with jitter: its decided rows' labels, scores and inputs, times the judge's errors."""

    moments: Annotated[Array, Shape("width", "classes")]


@task
def teach_moments(context: AuditContext, request: TeachingRequest) -> ResidualMoments:
    """Return the site's term of the moments, from which the correction's learned terms are made.

    Every site adds jitter, with decisions or without, to each entry that comes from features.
    """
    assert request.judge.setup
    plan = request.judge.setup.features
    rows = rows_with_decisions(context, request.judge)
    moments = rows.moments(request.judge.correction)

    # The jitter follows the usual size of each of ψ's three parts. The labels get none.
    classes = len(rows.shares)
    usual_score = np.sqrt(np.square(rows.fitted - rows.shares).mean())
    usual_input = plan.usual_value / rows.length
    sizes = np.repeat([0, usual_score, usual_input], [classes, classes, plan.inputs])[:, None]
    # A site's share of the jitter's variance is its share of the rows that hide each other.
    jitter = JITTER * math.sqrt(len(rows.labels) / max(plan.hidden_rows, 1))
    rng = hiding.private_generator(f"{plan.seed} {context.site.name}", rows.inputs, rows.decided)
    return ResidualMoments(moments + jitter * sizes * rng.normal(size=moments.shape))


@dataclass(frozen=True)
class SuggestionCounts:
    """At four confidences, how many decided rows would be relabelled, and how many wrongly."""

    counts: Annotated[Array, Shape(2, len(RELABEL_CONFIDENCES)), NON_NEGATIVE]


@task
def teach_precision(context: AuditContext, request: TeachingRequest) -> SuggestionCounts:
    """Check the finished correction's relabels against the site's decisions."""
    rows = rows_with_decisions(context, request.judge)
    return SuggestionCounts(rows.suggestion_counts(request.judge.correction))


TEACHING_TASKS = (teach_weights, teach_moments, teach_precision)
"""The tasks that `teach` calls."""


# At the server.


def teach(federation: Federation, judge: Judge) -> Judge:
    """Return the kernel judge with its correction, after nine exchanges at most."""
    correction = feedback.fit_correction(_FederatedTeachers(federation, judge))
    return replace(judge, correction=correction)


@dataclass(frozen=True)
class _FederatedTeachers(feedback.Teachers):
    """The sites that the judge was fitted on. Each of their sums takes an exchange."""

    federation: Federation
    judge: Judge

    @override
    def newton_sums(self, correction: Correction, tried: Array) -> NewtonSums:
        total = self._sum(teach_weights, self._request(correction, tried))
        return NewtonSums(**vars(total))

    @override
    def moments(self, correction: Correction) -> Array:
        return self._sum(teach_moments, self._request(correction)).moments

    @override
    def suggestion_counts(self, correction: Correction) -> Array:
        return self._sum(teach_precision, self._request(correction)).counts

    def _request(self, correction: Correction, tried: Array | None = None) -> TeachingRequest:
        return TeachingRequest(replace(self.judge, correction=correction), tried)

    def _sum(self, site_task: Task[Q, R], request: Q) -> R:
        sites = [site for site in self.federation.sites if site not in self.judge.missed]
        summed = self.federation.sum(site_task, request, sites)
        if not summed:
            self.federation.fail("learn from decisions")
        total: R = with_arrays(summed.total)
        return total
