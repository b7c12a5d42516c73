"""End a run: have the sites audit their labels, then write the model and the result."""

import statistics
import time
from dataclasses import replace
from typing import Any

from fedsift.errors import some
from fedsift.messages.courier import Failure
from fedsift.messages.records import Figures
from fedsift.methods.noise_model import is_proven
from fedsift.models.network import State, part, under
from fedsift.server.job import Job
from fedsift.server.report import render_report
from fedsift.store.result_file import FORMAT
from fedsift.strategies.base import Strategy, require_answers
from fedsift.strategies.judge import Judge, Unfit
from fedsift.strategies.relay import relay


def conclude(job: Job, strategy: Strategy, weights: State, history: list[dict[str, Any]]) -> None:
    courier = strategy.courier
    courier.link.hosts(courier.members, len(courier.members))  # else some would miss their audits
    audits, audit_notes = _audit(strategy, weights)
    temperatures = [audit.pop("temperature") for audit in audits.values() if "temperature" in audit]
    for audit in audits.values():
        if "confusions" in audit:
            audit["confusions"] = _confusions(audit["confusions"], job.card.classes)
    folders = {
        name: {"folder": job.folder.site(name).path.relative_to(job.folder.path).as_posix()}
        for name in job.folder.sites
    }
    sites = {
        name: {"name": name, "rows": member.rows or None, "trainer": member.trainer}
        | folders.get(name, {})
        | audits.get(name, {})
        for name, member in courier.members.items()
    }
    model, own_scores = strategy.model(weights), dict[str, float]()
    if model is None:
        model, own_scores = _score_own_models(job, sites)
    scores, by_site = job.scorer.final(model, job.folder.site)
    card = job.card.model_copy(update={"temperature": statistics.median(temperatures or [1.0])})
    notes = job.notes + strategy.notes() + audit_notes + scores.pop("notes", [])
    earlier = sum(line["seconds"] for line in history[: job.rounds_done])
    result = {
        "format": FORMAT,
        "strategy": job.config.strategy.name,
        **scores | own_scores,
        "scored_on": "validation" if job.config.data.validation_fraction else "test",
        "classes": job.card.classes,
        "rounds": len(history),
        "model_sha256": job.folder.write_model(model, card),
        "seconds": {
            "total": time.monotonic() - job.started + earlier,
            "rounds": sum(line["seconds"] for line in history),
        },
        "exchanges": courier.exchanges,
        "bytes": courier.bytes,
        **strategy.guarantee(),
        "notes": notes + _failure_notes(courier.failures),
        "sites": [site | by_site.get(name, {}) for name, site in sites.items()],
    }
    job.folder.write_result(result, render_report(result, history))


def _audit(strategy: Strategy, weights: State) -> tuple[dict[str, Figures], list[str]]:
    """Have the sites write their audits. Return each site's totals, and any note for the user."""
    request = strategy.audit_request(weights)
    relay(strategy.courier, "scores", request, len(strategy.card.classes))
    if not strategy.config.privacy.epsilon:
        request = replace(request, tells=("relabel", "review", "fill", "confusions"))
    notes = []
    if strategy.config.audit.judge == "kernel":
        judge = Judge(strategy.config, strategy.courier, strategy.card, strategy.config.rounds)
        try:
            judge.fit()
            request = judge.attached_to(request)
        except Unfit as reason:
            notes.append(f"The model judged the labels, as the kernel judge cannot: {reason}.")
    audits = require_answers(strategy.courier, request, "audit").figures
    proven = "judge" in request.options or is_proven(a.get("agreement", 0) for a in audits.values())
    if proven or not any(audit.get("relabel") for audit in audits.values()):
        return audits, notes
    # This is rare, so asking again here is cheaper than asking twice in every run.
    request = replace(request, options=request.options | {"proven": False})
    return require_answers(strategy.courier, request, "audit").figures, [
        *notes,
        "No site agrees well with the model, so its suggestions are marked review, not relabel, "
        "and the noise is probably overestimated. More rounds or another model may help.",
    ]


def _confusions(triples: list[int], classes: list[str]) -> list[dict[str, Any]]:
    return [
        {"probably": classes[true], "given": classes[given], "rows": rows}
        for true, given, rows in zip(triples[::3], triples[1::3], triples[2::3], strict=True)
        if rows
    ]


def _score_own_models(job: Job, sites: dict[str, dict[str, Any]]) -> tuple[State, dict[str, float]]:
    """Score each site's own model. Return the largest site's, and the mean of the scores."""
    largest: State = {}
    scores = []
    for name in sorted(sites, key=lambda name: sites[name]["rows"]):
        if weights := part("network", job.folder.site(name).load_state()):
            model = under("network", weights)
            scores.append(job.scorer.accuracy(model))
            sites[name] |= scores[-1]
            largest = model
    known = {key: [v for score in scores if (v := score[key]) is not None] for key in scores[0]}
    return largest, {key: statistics.fmean(values) for key, values in known.items() if values}


def _failure_notes(failures: list[Failure]) -> list[str]:
    grouped: dict[tuple[str, str], list[Failure]] = {}
    for failure in failures:
        grouped.setdefault((failure.site, failure.task), []).append(failure)
    return [
        f"{site} was left out of {task!r} in round {some(str(f.round) for f in group)}: "
        + group[-1].reason
        for (site, task), group in grouped.items()
    ]
