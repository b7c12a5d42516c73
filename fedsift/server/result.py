"""End a run: have the sites audit their labels, then write the model and the result."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

from fedsift.auditing.stages.bounds import NoiseBound
from fedsift.auditing.stages.sampling import Estimate
from fedsift.auditing.tasks.audit import Audits, AuditTotals, audit_sites
from fedsift.config.schema import DataSettings
from fedsift.core.errors import some
from fedsift.core.federation import Federation
from fedsift.core.strategy import Metrics, Outcome
from fedsift.core.tensors import Tensors, add_prefix, strip_prefix
from fedsift.evaluation.metrics.paired import Paired
from fedsift.reports.report import render_report
from fedsift.runtime.federation import Failure, Ledger
from fedsift.server.job import Job
from fedsift.store.model_file import write_model
from fedsift.store.result_file import FORMAT, software_versions

_DECIDED_TEST_ROWS = 20  # from which they correct the accuracy


def conclude(
    job: Job, wrapped: Federation, ledger: Ledger, outcome: Outcome, history: list[Metrics]
) -> None:
    audited = audit_sites(wrapped, job.config, job.spec, outcome)
    totals = audited.totals
    audits = {name: _site_figures(own, job.spec.classes) for name, own in totals.items()}
    temperatures = [own.temperature for own in totals.values() if own.temperature]
    sites: dict[str, dict[str, Any]] = {}
    for name, stats in job.sites.items():
        sites[name] = {"name": name, "rows": stats.rows or None, "trainer": stats.trainer}
        if job.folder.sites:
            sites[name]["folder"] = job.folder.site(name).path.relative_to(job.out).as_posix()
        sites[name] |= audits.get(name, {})

    model, own_scores = outcome.model, dict[str, float]()
    if model is None:
        model, own_scores = _score_own_models(job, sites)
    temperature = 1.0 if outcome.calibrated or not temperatures else statistics.median(temperatures)
    site_offsets = {name: site.offsets for name, site in totals.items() if site.offsets}
    scores, by_site = job.scorer.final(model, temperature, site_offsets, job.folder.site)
    by_class = scores.pop("by class", {})
    if "labels" in scores:
        scores["labels"].setdefault("wrong_in_training", None)
        scores["labels"] |= history[-1].get("labels", {})
    spec = job.spec.model_copy(update={"temperature": temperature, "site_offsets": site_offsets})
    notes = job.start.notes + outcome.notes + audited.notes + scores.pop("notes", [])
    earlier = sum(line["seconds"] for line in history[: job.rounds_done])
    result = {
        "format": FORMAT,
        "strategy": job.config.strategy.name,
        **scores | own_scores,
        "scored_on": "validation" if job.config.data.validation_fraction else "test",
        "classes": job.spec.classes,
        "rounds": len(history),
        "model_sha256": write_model(job.out, model, spec),
        "seconds": {
            "total": time.monotonic() - job.started + earlier,
            "rounds": sum(line["seconds"] for line in history),
        },
        "exchanges": ledger.exchanges,
        "bytes": {"up": ledger.bytes_up, "down": ledger.bytes_down},
        **({"privacy": proved} if (proved := wrapped.guarantee()) else {}),
        "notes": [*notes, *_failure_notes(ledger.failures)],
        "sites": [_with_accuracies(site | by_site.get(name, {})) for name, site in sites.items()],
        "privacy_level": job.config.privacy.level,
        **_estimates(audited, job.config.data, "labels" in scores),
        **by_class,
        "reviewable": job.config.data.is_table(),
        "versions": software_versions(),
    }
    label_sets = sum(stats.sets for stats in job.sites.values())
    if label_sets:
        result["label_sets"] = label_sets
    job.folder.write_result(result, render_report(result, history))


def _site_figures(totals: AuditTotals, classes: list[str]) -> dict[str, Any]:
    noise = Estimate(*totals.wrong).share(NoiseBound(*totals.bound))
    figures = {
        name: getattr(totals, name) for name in ("rows", "counts", "relabel", "review", "fill")
    }
    figures["estimated_noise"] = noise["estimate"]
    figures["confusions"] = [
        {"probably": classes[true], "given": classes[given], "rows": rows}
        for true, given, rows in totals.confusions
    ]
    figures |= {"no_evidence": totals.no_evidence, "agreement": totals.agreement}
    figures |= {"noise": noise, "noisier": totals.noisier, "next_finds": totals.next_finds}
    if totals.alone and sum(totals.alone):
        figures |= Paired(*totals.alone).figures() | {"adapted": totals.adapted}
    return {name: value for name, value in figures.items() if value is not None}


def _with_accuracies(site: dict[str, Any]) -> dict[str, Any]:
    return site | {key: site.get(key) for key in ("accuracy", "accuracy_alone")}


def _estimates(audited: Audits, data: DataSettings, has_truth: bool) -> dict[str, Any]:
    """Return the noise over all sites, what the test labels are worth, and any better score."""
    sites = audited.totals.values()
    noise = Estimate.total(Estimate(*site.wrong) for site in sites)
    true = has_truth or data.name or data.true_label
    figures: dict[str, Any] = {"noise": noise.share(audited.bound)}
    figures["test_labels"] = "true" if true else "given"
    right = Estimate.total(Estimate(*site.right) for site in sites if site.right)
    held_are_scored = not (data.test or data.limit or data.validation_fraction)
    if held_are_scored and not true and right.sampled >= _DECIDED_TEST_ROWS:
        interval = {name: right.share()[name] for name in ("estimate", "low", "high")}
        figures["accuracy_reviewed"] = interval | {"rows": int(right.sampled)}
    return figures


def _score_own_models(
    job: Job, sites: dict[str, dict[str, Any]]
) -> tuple[Tensors, dict[str, float]]:
    """Score each site's own model. Return the largest site's, and the mean of the scores."""
    largest: Tensors = {}
    scores = []
    for name in sorted(sites, key=lambda name: sites[name]["rows"]):
        if weights := strip_prefix("network", job.folder.site(name).load_state()):
            model = job.weights.whole(add_prefix("network", weights))
            scores.append(job.scorer.accuracy(model))
            sites[name] |= scores[-1]
            largest = model
    known = {key: [v for score in scores if (v := score[key]) is not None] for key in scores[0]}
    return largest, {key: statistics.fmean(values) for key, values in known.items() if values}


def _failure_notes(failures: list[Failure]) -> Iterator[str]:
    grouped: dict[tuple[str, str], list[Failure]] = {}
    for failure in failures:
        grouped.setdefault((failure.site, failure.task), []).append(failure)
    for (site, task), group in grouped.items():
        rounds = some(str(failure.round) for failure in group)
        yield f"{site} was left out of {task!r} in round {rounds}: {group[-1].reason}"
