"""The server's side of a deployed run: opening it, and scoring it from the sites' counts."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from flwr.serverapp import Grid

from fedsift.config.pairs import possible_trainers
from fedsift.config.schema import Config
from fedsift.core.errors import InputError, RunError, some
from fedsift.core.stats import SiteStats
from fedsift.core.tensors import Tensors
from fedsift.data.columns.comparison import new_row_notes
from fedsift.data.columns.encoders import MatrixEncoder, TableEncoder
from fedsift.data.dataset import DataSchema, scorable_rows
from fedsift.data.digests import data_digests
from fedsift.data.labels.coding import in_order
from fedsift.data.pipeline.from_tables import read_test
from fedsift.deploy.protocol import (
    REFUSED,
    CurvesRequest,
    EvalRequest,
    EvalResult,
    RunSpec,
    join,
    score,
    score_curves,
)
from fedsift.evaluation.metrics.curves import class_figures
from fedsift.evaluation.metrics.model_figures import SiteScores, has_learned
from fedsift.evaluation.metrics.paired import Paired, PairedBrier
from fedsift.evaluation.outcomes import Measured
from fedsift.evaluation.scoring import FolderOf, Scorer
from fedsift.models.device import with_local_device
from fedsift.models.inference.frozen import Frozen
from fedsift.models.inference.site_offsets import SiteOffsets, sites_of_rows
from fedsift.models.spec import ModelSpec
from fedsift.models.training.trial import run_trial
from fedsift.runtime.federation import GridFederation
from fedsift.runtime.internals.flower import shorten_waits
from fedsift.runtime.transport import Transport
from fedsift.server.job import Job, Watcher
from fedsift.server.opening import Opening, ask_all
from fedsift.store.claim import read_start
from fedsift.store.start_file import Start

_GRACE_SECONDS = 60  # for sites to come back, before a run resumes without them
_LABELS = ("wrong_before", "wrong_after", "missing", "ambiguous", "filled_right")


class _Sites(GridFederation):
    """The sites before and after training. These exchanges are not counted in result.json."""

    def raise_refusals(self) -> None:
        for _, _, site, reason in self.ledger.failures:
            if reason.startswith(REFUSED):
                raise InputError(f"{site} refuses: {reason.removeprefix(REFUSED)}")

    def fail(self, purpose: str) -> NoReturn:
        self.raise_refusals()
        causes = some(f"{failure.site}: {failure.reason}" for failure in self.ledger.failures)
        raise RunError(f"A run needs every site to {purpose}. {causes}.")


@contextmanager
def open_deployed(
    grid: Grid, config: Config, out: Path, watcher: Watcher, started: float, resume: bool
) -> Iterator[tuple[Job, Transport]]:
    """opening.json keeps the `RunSpec` and the sites' totals, so resuming needs only a quorum."""
    shorten_waits()
    names, placed = in_order(config.sites.names or ()), with_local_device(config)
    transport = Transport(grid, deployed=names, timeout=config.sites.timeout)
    frozen = Frozen.of(placed)
    if not (start := (earlier := read_start(out))):
        start = Start()
        run = RunSpec(name=out.name, id=start.id, given=config.flat())
        config, start.opening = _open(transport, config, run, frozen, start.notes)
    run = RunSpec.model_validate(start.opening["terms"])
    stats = {name: SiteStats.model_validate(own) for name, own in start.opening["members"].items()}
    transport.run = run.model_dump_json()
    assert run.model
    own = _own_scorer(placed, run.model, frozen, start.notes)
    sites = _Sites.before_stats(transport, names, 0, config.privacy)
    scorer = _DeployedScorer(sites, config, len(run.model.classes), own)
    start.digests = data_digests(config.data.model_copy(update={"path": None, "edges": None}), {})
    job = Job(config, run.model, stats, scorer, start, out, watcher, started)
    with job.hold(resume):
        if earlier and not job.finished:
            transport.hosts(names, len(names), _GRACE_SECONDS)
            sites.gather(join, None)
            sites.raise_refusals()
        job.config = config.model_copy(update={"device": placed.device})  # not in config.toml
        yield job, transport


def _open(
    transport: Transport, config: Config, run: RunSpec, frozen: Frozen | None, notes: list[str]
) -> tuple[Config, dict[str, Any]]:
    transport.run = run.model_dump_json()
    sites = _Sites.before_stats(transport, transport.deployed, 1, config.privacy)
    schema, stats = (opening := Opening(config, lambda schema: sites, frozen, notes)).agree()
    for site, own in stats.items():
        known = own.trainer in possible_trainers(config) and not own.boundary
        if not (known and own.rows and len(own.counts) == len(schema.classes)):
            raise RunError(f"{site}'s totals are invalid.")
    if not any(own.labelled for own in stats.values()):
        raise InputError("No training row has a label.")
    config, run.model, stats = opening.resolve(schema, stats, {})
    run.model.architecture = run_trial(run.model.architecture, config, notes)
    run.settings = config.flat()
    transport.run = run.model_dump_json()
    ask_all(sites, join, None)
    stored = {site: own.model_dump() for site, own in stats.items()}
    return config, {"terms": run.model_dump(mode="json"), "members": stored}


def _own_scorer(config: Config, spec: ModelSpec, frozen: Frozen | None, notes: list[str]) -> Scorer:
    """Return one for the rows of ``data.test``, which are the server's. There may be none."""
    if not config.data.test or config.data.validation_fraction:
        return Scorer(spec, config, np.zeros(0), np.zeros(0, np.int64), np.zeros(0, object), [])
    encoder, schema = spec.encoder, DataSchema.model_validate(dict(spec))
    assert not isinstance(encoder, MatrixEncoder)
    if frozen:
        frozen.suit_images(encoder, config.model.resolution)
    image = getattr(encoder, "column", None)
    table, labels = read_test(config.data, schema, image, list(spec.classes), None, notes)
    rows = scorable_rows(labels, notes)
    notes += new_row_notes(table, encoder) if isinstance(encoder, TableEncoder) else []
    scored = table.take(rows)
    features = encoder.encode(scored, frozen)
    site_names = list(config.sites.names or ())
    return Scorer(spec, config, features, labels[rows], sites_of_rows(scored, spec), site_names)


@dataclass(frozen=True)
class _DeployedScorer:
    sites: _Sites
    config: Config
    classes: int
    own: Scorer

    def accuracy(self, state: Tensors) -> dict[str, float | None]:
        return self.own.accuracy(state)

    def relabel_precision(self, versions: dict[str, int], folder_of: FolderOf) -> None:
        """The new labels stay at their sites."""

    def wrong_in_training(self, versions: dict[str, int], folder_of: FolderOf) -> None:
        """Only the sites know that. They report it with their final scores."""

    def final(
        self, state: Tensors, temperature: float, site_offsets: SiteOffsets, folder_of: FolderOf
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        overall, by_site = self.own.final(state, temperature, site_offsets, folder_of)
        if self.config.privacy.epsilon:
            return overall, {}
        self.sites.start_round(self.config.rounds)
        notes = overall["notes"] = []
        answers = self.sites.gather(score, EvalRequest(state, temperature, dict(site_offsets)))
        size = self.classes + 1
        valid = {s: r for s, r in answers.items() if list(map(len, r.confusion)) == [size] * size}
        counts = sum((np.array(r.confusion) for r in valid.values()), np.zeros((size, size), int))
        if counts.any():
            right, rows = np.append(counts.diagonal()[:-1], 0), counts.sum(1)
            overall["accuracy"] = float(right.sum() / rows.sum())
            overall["balanced_accuracy"] = float((right[rows > 0] / rows[rows > 0]).mean())
            overall["confusion"] = counts[:-1, :-1].tolist()
            request = CurvesRequest(state, temperature, dict(site_offsets), self.classes)
            summed = self.sites.sum(score_curves, request, [*valid])
            curves = summed.total.counts.round().numpy() if summed else None
            overall["by class"] = class_figures(counts, curves, self.own.spec.classes)
            overall["model_learned"] = has_learned(counts, curves)
            if not summed:
                notes.append(f"ROC-AUC and calibration are unknown. {self.sites.last_failure()}")
        if known := {site: result for site, result in valid.items() if result.labels}:
            names = *_LABELS, "wrong_in_training"
            overall["labels"] = _weighted([r.labels for r in known.values()], names)
            audits = [result.audit for result in known.values()]
            overall["audit"] = _weighted(audits, ("auroc", "average_precision"))
        if unscored := [site for site in self.sites.sites if site not in valid]:
            notes.append(f"The scores lack {some(unscored)}, which sent none.")
        for site, result in valid.items():
            by_site[site] = by_site.get(site, {}) | self._site_figures(result, overall["confusion"])
        return overall, by_site

    def _site_figures(self, result: EvalResult, confusion: list[list[int]]) -> dict[str, Any]:
        """Return a site's figures in result.json. ``confusion`` is that of all sites."""
        figures = _weighted([result.labels], _LABELS) if result.labels else {}
        if result.alone and sum(result.alone):
            figures |= Paired(*result.alone).figures()
        if result.alone_brier:
            figures |= PairedBrier(*result.alone_brier).figures()
        if result.scores:
            scores = SiteScores(*result.scores)
            fits_its_counts = scores.observed_rows <= scores.rows == np.sum(result.confusion)
            if scores.rows and fits_its_counts:
                figures |= scores.figures(self.own.spec.classes, confusion)
        return figures


def _weighted(sites: list[dict[str, Measured]], names: Iterable[str]) -> dict[str, Any]:
    """Average each figure over the sites, by the rows that it was measured on."""
    means = {}
    for name in names:
        values, rows = np.array([figures.get(name, (0, 0)) for figures in sites]).T
        means[name] = float(np.average(values.clip(0, 1), weights=rows)) if rows.any() else None
    return means
