"""The audit as the server runs it, after training: choose a judge, and ask for the verdicts."""

from dataclasses import dataclass

import numpy as np

from fedsift.auditing.stages.bounds import NoiseBound
from fedsift.auditing.stages.feedback import MIN_DECISIONS
from fedsift.auditing.tasks.audit import AuditRequest, AuditTotals, audit, audit_privately
from fedsift.auditing.tasks.judge import Judge, JudgeError, fit_judge, judge_by_model
from fedsift.auditing.tasks.teaching import teach
from fedsift.client.trainers.exchanges import propagate
from fedsift.config.schema import Config
from fedsift.core.errors import some
from fedsift.core.federation import Federation
from fedsift.core.stats import label_counts
from fedsift.core.strategy import TrainingOutcome
from fedsift.models.spec import ModelSpec
from fedsift.privacy.limits import Limits
from fedsift.reports.summary import what_was_marked

# The kernel judge is used only if this share of the labels are of classes that it has seen.
_MIN_KNOWN_SHARE = 0.95

_MODEL_AT_CHANCE = (
    "The model agrees with the labels no better than chance, so it only ranks them. More rounds "
    "or another model may help."
)
_COLUMNS_AT_CHANCE = "The columns predict nothing about the label that could be told from chance."
_DECISIONS_NOT_SHARED = (
    "Under privacy.epsilon, decisions replace their labels in the noisy sums. Beyond that, each "
    "site's teach only its own audit."
)


@dataclass(frozen=True)
class Audits:
    """What the server learns of an audit.

    Attributes:
        totals: Each site's own, by its name. There are none under differential privacy.
        bound: What can be claimed of the noise at all of those sites together.
        notes: Sentences for the user.
    """

    totals: dict[str, AuditTotals]
    bound: NoiseBound
    notes: list[str]


def audit_sites(
    federation: Federation, config: Config, spec: ModelSpec, outcome: TrainingOutcome
) -> Audits:
    """Have every site write its audit, and collect the totals.

    Args:
        federation: The way to the sites.
        config: The run's settings.
        spec: Describes the model and its rows.
        outcome: The trained model, and the kernel judge if the strategy has fitted it already.

    Raises:
        RunError: Too few sites have answered.
    """
    propagate(federation, outcome.shared)
    if not Limits.of(config).allows_exact_figures:
        return _audit_without_totals(federation, config, outcome)

    # Stages 1 to 4. Without a shared model they are skipped: each site's own model judges it.
    notes: list[str] = []
    request = AuditRequest(outcome.shared)
    if outcome.model is not None:
        judge, notes = _choose_judge(federation, config, spec, outcome)
        assert judge.assessment
        request = AuditRequest(
            outcome.shared,
            judge,
            counts=label_counts(federation.sites),
            calibrated=outcome.calibrated,
            with_offsets=outcome.calibrated and spec.names_sites,
            overall=judge.assessment.overall_bound(cross_validated=judge.setup is not None),
        )

    # Stage 5.
    totals = federation.gather(audit, request)
    if not totals:
        federation.fail("audit")

    overall = NoiseBound()
    if request.overall and len(totals) == len(federation.sites):  # it is a claim on all of them
        overall = request.overall
    bound = overall.with_sites(NoiseBound(*site.bound) for site in totals.values())
    notes += _judge_notes(request.judge or Judge(), config, totals)
    return Audits(totals, bound, notes)


def _audit_without_totals(
    federation: Federation, config: Config, outcome: TrainingOutcome
) -> Audits:
    """Have each site audit by what training has already shared, and send nothing."""
    judge = outcome.judge if config.audit.judge == "kernel" else None
    request = AuditRequest(outcome.shared, judge, shares=outcome.class_shares)
    if not federation.gather(audit_privately, request):
        federation.fail("audit")
    notes = [_DECISIONS_NOT_SHARED] if judge and config.data.decisions else []
    return Audits({}, NoiseBound(), notes)


def _choose_judge(
    federation: Federation, config: Config, spec: ModelSpec, outcome: TrainingOutcome
) -> tuple[Judge, list[str]]:
    """Return the judge of ``audit.judge``, or the model and a note if the kernel judge fails.

    `fedsift.server.defaults` has already replaced the setting "auto" by "kernel" or "model".
    """
    notes = []
    if config.audit.judge == "kernel":
        try:
            return _kernel_judge(federation, config, spec, outcome), []
        except JudgeError as reason:
            notes.append(f"The model judged the labels, as the kernel judge cannot: {reason}.")
    try:
        return judge_by_model(federation, outcome.shared), notes
    except JudgeError:
        federation.fail("audit")


def _kernel_judge(
    federation: Federation, config: Config, spec: ModelSpec, outcome: TrainingOutcome
) -> Judge:
    """Return the strategy's kernel judge, or fit and teach one.

    Raises:
        JudgeError: It cannot be fitted, or has not seen the classes of too many labels.
    """
    judge: Judge | None = outcome.judge
    if judge is None:
        judge = fit_judge(federation, spec, config.seed, all_rows=True).judge
        if config.data.decisions:
            judge = teach(federation, judge)

    assert judge.setup
    counts = np.array(label_counts(federation.sites))
    is_known_class = judge.setup.label_shares > 0
    if counts @ is_known_class < _MIN_KNOWN_SHARE * counts.sum():
        raise JudgeError("many labels are of classes that are too rare at every site")
    return judge


def _judge_notes(judge: Judge, config: Config, totals: dict[str, AuditTotals]) -> list[str]:
    """Say which sites missed the judge, whether it beats chance, and what decisions taught it."""
    notes = []
    if judge.missed and judge.setup:
        missed = some(judge.missed)
        notes.append(f"The model judged the labels at {missed}, for missing the kernel judge.")
    if judge.assessment and not judge.assessment.summary.learned:
        at_chance = _COLUMNS_AT_CHANCE if judge.setup else _MODEL_AT_CHANCE
        marked = what_was_marked(vars(site) for site in totals.values())
        notes.append(f"{at_chance} {marked}")

    decision_count = judge.correction.rows
    if decision_count:
        notes.append(
            f"{decision_count:,} decisions taught the judge, and so the audit at every site."
        )
    elif config.data.decisions and not judge.setup:
        notes.append(
            "The decisions fixed only their own rows, on which the model that judges has trained. "
            "With audit.judge=kernel, they also teach the audit at every site."
        )
    elif config.data.decisions:
        notes.append(
            "The decisions fixed only their own rows. To teach the kernel judge takes "
            f"{MIN_DECISIONS} on labelled training rows, from sites that each have "
            f"{Limits.of(config).min_rows}."
        )
    return notes
