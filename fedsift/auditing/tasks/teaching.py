"""Decisions teach the kernel judge: the sums of `stages.feedback`, over the federation."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from fedsift.auditing.stages import feedback
from fedsift.auditing.stages.bounds import Mask
from fedsift.auditing.stages.feedback import (
    RELABEL_CONFIDENCES,
    STEP_SIZES,
    Correction,
    JudgedRows,
    NewtonSums,
)
from fedsift.auditing.tasks.judge import Judge, with_arrays
from fedsift.auditing.tasks.noise import judged_by_regression
from fedsift.auditing.tasks.site_regression import FITTED, judged_inputs
from fedsift.client.context import AuditContext
from fedsift.core.arrays import Array
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL
from fedsift.core.federation import Federation
from fedsift.core.result_fields import NON_NEGATIVE, Shape
from fedsift.core.site import Site
from fedsift.core.task import Q, R, Task, task
from fedsift.privacy import hiding

_JITTER = 0.7  # of a usual value; a residual is √2 at most, so a row shows to half a deviation


def judged_rows(
    site: Site, judge: Judge, fitted: Array, believed: Array, inputs: Array | None = None
) -> JudgedRows:
    """Return the site's first rows, as many as are ``believed``, without any decisions.

    They are described by ``inputs``, or by default as the kernel judge sees them.
    Where the sites have not summed their rows, its own give the scales.
    """
    site = site.unreviewed()
    count = len(believed)
    inputs = (judged_inputs(site) if inputs is None else inputs)[:count]
    if judge.setup and judge.assessment:
        plan = judge.setup.features
        centre, variances, part = plan.mean, plan.variances, count / plan.rows
    else:
        centre, variances, part = inputs.mean(0), inputs.var(0), 1
    return JudgedRows(
        inputs=inputs,
        centre=centre,
        length=math.sqrt(variances.sum()) or 1,
        shares=judge.setup.label_shares if judge.setup else believed.mean(0),
        part=part,
        fitted=fitted[:count],
        believed=believed,
        labels=site.given.numpy()[:count],
        decided=np.full(count, NO_LABEL),
    )


def teaching_rows(context: AuditContext, judge: Judge) -> Mask:
    """Mark those whose decisions teach: none at a site with too few to hide each other.

    A judge that a model is trained on never learns from the held-out rows.
    """
    decisions = context.site.decisions or Decisions.none(context.site.evidence)
    teaching = decisions.checked
    if not (judge.setup and judge.assessment):  # nothing of them leaves the site
        return teaching
    teaching[len(teaching) - context.held :] &= judge.setup.all_rows
    return np.asarray(teaching & context.limits.allows_sum(int(teaching.sum())))


def lesson_rows(context: AuditContext, judge: Judge) -> JudgedRows:
    """Return the rows that the judge was fitted on, with the decisions that teach it."""
    setup, assessment = judge.setup, judge.assessment
    assert setup
    assert assessment

    def make() -> JudgedRows:
        site = context.site
        judged = judged_by_regression(context, setup)
        count = judged.summed_rows
        posterior = judged.probabilities(assessment, site.unreviewed().evidence).posterior
        rows = judged_rows(site, judge, site.state[FITTED].numpy(), posterior[:count])
        if not site.decisions:
            return rows
        return rows.with_decisions(site.decisions[:count], teaching_rows(context, judge)[:count])

    return context.site.cached("lesson", make, assessment.tallies.pairs.tobytes())


@dataclass(frozen=True)
class Lesson:
    judge: Judge  # with the correction so far
    tried: Array | None = None  # weights for its terms

    @property
    def terms(self) -> int:
        assert self.tried is not None
        return int(self.tried.shape[1])

    @property
    def width(self) -> int:
        assert self.judge.setup
        return 2 * len(self.judge.setup.label_shares) + self.judge.setup.features.inputs


@dataclass(frozen=True)
class LessonSums:
    """A loss, mostly of its decided rows, with its derivatives in up to seven weights."""

    losses: Annotated[Array, Shape(len(STEP_SIZES)), NON_NEGATIVE]
    gradients: Annotated[Array, Shape(len(STEP_SIZES), "terms")]
    hessians: Annotated[Array, Shape(len(STEP_SIZES), "terms", "terms")]
    squares: Annotated[Array, Shape("terms"), NON_NEGATIVE]
    rows: Annotated[Array, Shape(1), NON_NEGATIVE]


@task
def teach_weights(context: AuditContext, lesson: Lesson) -> LessonSums:
    assert lesson.tried is not None
    rows = lesson_rows(context, lesson.judge)
    return LessonSums(*rows.newton_sums(lesson.judge.correction, lesson.tried))


@dataclass(frozen=True)
class LessonMoments:
    """Its decided rows, their labels and scores, summed by how the judge errs, with jitter."""

    moments: Annotated[Array, Shape("width", "classes")]


@task
def teach_moments(context: AuditContext, lesson: Lesson) -> LessonMoments:
    """Every site adds jitter, with decisions or without, to each entry that comes from features."""
    assert lesson.judge.setup
    plan = lesson.judge.setup.features
    rows = lesson_rows(context, lesson.judge)
    moments = rows.moments(lesson.judge.correction)

    classes = len(rows.shares)
    usual_score = np.sqrt(np.square(rows.fitted - rows.shares).mean())
    usual_sizes = 0, usual_score, plan.usual_value / rows.length
    sizes = np.repeat(usual_sizes, [classes, classes, plan.inputs])[:, None]
    jitter = _JITTER * math.sqrt(len(rows.labels) / max(plan.hidden_rows, 1))
    rng = hiding.private_generator(f"{plan.seed} {context.site.name}", rows.inputs, rows.decided)
    return LessonMoments(moments + jitter * sizes * rng.normal(size=moments.shape))


@dataclass(frozen=True)
class Suggestions:
    """From each of four confidences, its decided rows that would be relabelled, and wrongly."""

    counts: Annotated[Array, Shape(2, len(RELABEL_CONFIDENCES)), NON_NEGATIVE]


@task
def teach_precision(context: AuditContext, lesson: Lesson) -> Suggestions:
    rows = lesson_rows(context, lesson.judge)
    return Suggestions(rows.suggestion_counts(lesson.judge.correction))


TEACHING_TASKS = (teach_weights, teach_moments, teach_precision)


@dataclass(frozen=True)
class _FederatedTeachers:
    """`feedback.Teachers`, with an exchange for each sum."""

    federation: Federation
    judge: Judge

    def newton_sums(self, correction: Correction, tried: Array) -> NewtonSums:
        return NewtonSums(**vars(self._sum(teach_weights, self._lesson(correction, tried))))

    def moments(self, correction: Correction) -> Array:
        return self._sum(teach_moments, self._lesson(correction)).moments

    def suggestion_counts(self, correction: Correction) -> Array:
        return self._sum(teach_precision, self._lesson(correction)).counts

    def _lesson(self, correction: Correction, tried: Array | None = None) -> Lesson:
        return Lesson(replace(self.judge, correction=correction), tried)

    def _sum(self, step: Task[Q, R], request: Q) -> R:
        sites = [site for site in self.federation.sites if site not in self.judge.missed]
        summed = self.federation.sum(step, request, sites)
        total: R = with_arrays((summed or self.federation.fail("learn from decisions")).total)
        return total


def teach(federation: Federation, judge: Judge) -> Judge:
    """Return the kernel judge with its correction, after nine exchanges at most."""
    correction = feedback.fit_correction(_FederatedTeachers(federation, judge))
    return replace(judge, correction=correction)
