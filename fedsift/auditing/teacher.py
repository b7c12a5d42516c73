"""Decisions teach the judge: the sums that `methods.teaching` needs, over the federation."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.probabilities import Judge
from fedsift.auditing.site_judge import FITTED, has_many_images, judged_inputs
from fedsift.client.context import AuditContext
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, is_informative
from fedsift.core.federation import Federation
from fedsift.core.site import Site
from fedsift.core.task import NON_NEGATIVE, Q, R, Shape, Task, task
from fedsift.methods import hiding, teaching
from fedsift.methods.neighbours import Array
from fedsift.methods.sampling import Mask
from fedsift.methods.teaching import STEPS, Correction, JudgedRows, NewtonSums

_JITTER = 0.7  # of a usual value; a residual is √2 at most, so a row shows to half a deviation


def judged_rows(site: Site, judge: Judge | None, fitted: Array, believed: Array) -> JudgedRows:
    """Return the site's first rows, as many as are ``believed``, without any decisions.

    Where the sites have not summed their rows, its own give the scales.
    """
    site, count = site.unreviewed(), len(believed)
    # Where the model judges very many images, its probabilities describe them for a review.
    described = fitted if not judge and has_many_images(site) else judged_inputs(site)
    inputs, labels = described[:count], site.given.numpy()[:count]
    if judge and (spec := judge.features):
        centre, variances, part = spec.mean, spec.variances, count / spec.rows
    else:
        centre, variances, part = inputs.mean(0), inputs.var(0), 1
    shares = judge.label_shares if judge else believed.mean(0)
    scales = centre, math.sqrt(variances.sum()) or 1, shares, part
    return JudgedRows(inputs, *scales, fitted[:count], believed, labels, np.full(count, NO_LABEL))


def teaching_rows(context: AuditContext, judge: Judge) -> Mask:
    """Mark those whose decisions teach: none at a site with too few to hide each other.

    A judge that a model is trained on never learns from the held-out rows.
    """
    decisions = context.site.decisions or Decisions.none(context.site.evidence)
    teaching = decisions.checked
    if not judge.features:
        return teaching
    teaching[len(teaching) - context.held :] &= judge.features.all_rows
    return np.asarray(teaching & (teaching.sum() >= context.training.config.privacy.least_rows))


def lesson_rows(context: AuditContext, judge: Judge, fitted: Array) -> JudgedRows:
    """Return the rows that the judge was fitted on, with the decisions that teach it."""
    assert judge.features
    site = context.site if judge.features.all_rows else context.training.site
    rows = judged_rows(context.site, judge, fitted, judge.probabilities(site, fitted).believed)
    teaching = teaching_rows(context, judge)[: len(site.evidence)]
    return rows.with_decisions(site.decisions, teaching) if site.decisions else rows


def _rows(context: AuditContext, judge: Judge) -> JudgedRows:
    def make() -> JudgedRows:
        return lesson_rows(context, judge, context.site.state[FITTED].numpy())

    return context.site.cached("lesson", make, [noise.confusion.tobytes() for noise in judge.noise])


@dataclass(frozen=True)
class Lesson:
    judge: Judge  # with the correction so far
    tried: Array | None = None  # weights for its terms

    @property
    def terms(self) -> int:
        assert self.tried is not None
        return len(self.tried.T)

    @property
    def width(self) -> int:
        assert self.judge.features
        return 2 * len(self.judge.label_shares) + self.judge.features.inputs


@dataclass(frozen=True)
class LessonSums:
    """A loss, mostly of its decided rows, with its derivatives in up to seven weights."""

    losses: Annotated[Tensor, Shape(len(STEPS)), NON_NEGATIVE]
    gradients: Annotated[Tensor, Shape(len(STEPS), "terms")]
    hessians: Annotated[Tensor, Shape(len(STEPS), "terms", "terms")]
    squares: Annotated[Tensor, Shape("terms"), NON_NEGATIVE]
    rows: Annotated[Tensor, Shape(1), NON_NEGATIVE]


@task
def teach_weights(context: AuditContext, lesson: Lesson) -> LessonSums:
    assert lesson.tried is not None
    sums = _rows(context, lesson.judge).newton_sums(lesson.judge.correction, lesson.tried)
    return LessonSums(*map(torch.from_numpy, sums))


@dataclass(frozen=True)
class LessonMoments:
    """Its decided rows, their labels and scores, summed by how the judge errs, with jitter."""

    moments: Annotated[Tensor, Shape("width", "classes")]


@task
def teach_moments(context: AuditContext, lesson: Lesson) -> LessonMoments:
    """Every site adds jitter, with decisions or without, to each entry that comes from features."""
    rows, spec = _rows(context, lesson.judge), lesson.judge.features
    assert spec
    moments, classes = rows.moments(lesson.judge.correction), len(rows.shares)
    usual = 0, np.sqrt(np.square(rows.fitted - rows.shares).mean()), spec.value / rows.length
    sizes = np.repeat(usual, [classes, classes, spec.inputs])[:, None]
    rng = hiding.private_generator(f"{spec.seed} {context.site.name}", rows.inputs, rows.decided)
    jitter = _JITTER * math.sqrt(len(rows.labels) / max(spec.hidden, 1))
    return LessonMoments(
        torch.from_numpy(moments + jitter * sizes * rng.normal(size=moments.shape))
    )


@dataclass(frozen=True)
class ClassSums:
    """Its rows by their probable classes, as decisions have corrected them."""

    counts: Annotated[Tensor, Shape("classes"), NON_NEGATIVE]


@task
def teach_shares(context: AuditContext, lesson: Lesson) -> ClassSums:
    believed = _rows(context, lesson.judge).corrected(lesson.judge.correction)
    labelled = is_informative(context.site.evidence[: len(believed)])
    return ClassSums(torch.from_numpy(believed[labelled].sum(0)))


TEACHING_TASKS = (teach_weights, teach_moments, teach_shares)


def _sum(federation: Federation, step: Task[Q, R], request: Q, judge: Judge) -> R:
    sites = [site for site in federation.sites if site not in judge.missed]
    return (federation.sum(step, request, sites) or federation.fail("learn from decisions")).total


def taught(federation: Federation, judge: Judge) -> Judge:
    """Return the judge with its correction, after eight exchanges at most."""

    def newton_sums(correction: Correction, tried: Array) -> NewtonSums:
        lesson = Lesson(replace(judge, correction=correction), tried)
        total = _sum(federation, teach_weights, lesson, judge)
        return NewtonSums(**{name: tensor.numpy() for name, tensor in vars(total).items()})

    def moments(correction: Correction) -> Array:
        lesson = Lesson(replace(judge, correction=correction))
        return _sum(federation, teach_moments, lesson, judge).moments.numpy()

    return replace(judge, correction=teaching.fit(newton_sums, moments))


def class_shares(federation: Federation, judge: Judge) -> Tensor:
    """Return the probable shares of the true classes, over all sites."""
    if not judge.correction.rows:
        return judge.class_shares()
    counts = _sum(federation, teach_shares, Lesson(judge), judge).counts + 1
    return counts / counts.sum()
