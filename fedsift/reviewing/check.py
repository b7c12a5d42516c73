"""Audit new rows with a finished run's model, which has never seen their labels."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from fedsift.config.schema import DataSettings
from fedsift.config.sources import gather
from fedsift.core.errors import InputError, some
from fedsift.core.evidence import NO_LABEL, Evidence, single_labels
from fedsift.data.cells import folded
from fedsift.data.dataset import TableSource
from fedsift.data.from_tables import site_names_in, table_source
from fedsift.data.identity import row_ids
from fedsift.data.label_cells import names_no_class
from fedsift.data.label_marks import marks_note
from fedsift.data.labels import class_numbers, read_evidence
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Table
from fedsift.methods.audit import Beliefs, decide, narrowed, only_ranking
from fedsift.methods.calibration import even_confusion
from fedsift.methods.mistakes import NoiseParameters, fit_site, normalised
from fedsift.methods.neighbours import Array
from fedsift.models.frozen import Progress
from fedsift.models.predictor import Predictor
from fedsift.store.audit_table import audit_table
from fedsift.store.summary import what_was_marked

_RATES = 0.01, 0.9  # the bounds of the run's noise as a prior
_LABEL_KEYS = "missing", "candidates", "label-kind"
_UNKNOWN = (
    "The run estimated no noise, so the model's probabilities cannot be trusted, and only rank "
    "the labels."
)


def check(
    folder: Path,
    result: dict[str, Any],
    predictor: Predictor,
    table: Table,
    label: str | None,
    progress: Progress,
    notes: list[str],
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return audit.csv's cells, and the noise as result.json has it."""
    stored, classes = gather(folder / "config.toml"), predictor.spec.classes
    cells = _with_roles(table.named_like(predictor.spec.layout, []), stored, label, notes)
    table, evidence = cells.table, read_evidence(cells.labels, classes)
    numbers = class_numbers(cells.labels, known := list(classes))
    strange = numbers >= len(classes)
    if evidence.all():
        raise InputError(
            f"--label: no cell of {cells.roles['data.label']!r} names one of the run's classes, "
            f"which are {some(classes)}."
        )
    negative = names_no_class(cells.labels, evidence) & ~strange
    notes += marks_note(cells.marks + Counter(cells.labels[negative]), cells.roles["data.label"])
    if known[len(classes) :]:
        notes.append(
            f"The run has no class {some(map(repr, known[len(classes) :]))}. The {strange.sum():,} "
            "rows with only such a label are marked for review, and are no part of the estimate."
        )
    _, scores = predictor.scores(table, progress, notes, set(cells.roles.values()))
    rate = _noise_of(result)
    beliefs = believe_new(scores.numpy(), evidence, rate)
    beliefs = replace(beliefs, kept=beliefs.kept | strange)
    verdicts = decide(beliefs, evidence, None, int(stored["seed"]), "check")
    if rate is None:
        notes.append(f"{_UNKNOWN} {what_was_marked([verdicts.totals()])}")

    sites = site_names_in(table, cells.roles["data.site"], notes) if cells.site_in_id else None
    files = table.files if len(table.parts) > 1 else None
    named: Any = {"ids": row_ids(cells, sites), "sheet": cells.sheet(np.arange(len(table)))}
    site = SiteData("", scores.numpy(), evidence, table.rows, files, **named)
    listed = audit_table(site, classes, verdicts)
    for name in ("given", "original"):
        listed.loc[np.flatnonzero(strange), name] = cells.labels.to_numpy()[strange]
    if sites is not None:
        listed["site"] = sites[listed.index]
    return listed.reset_index(drop=True), verdicts.noise.share(verdicts.learned)


def believe_new(scores: Array, evidence: Evidence, rate: float | None) -> Beliefs:
    """Fit the rows' own noise to n × C log probabilities, starting from the run's ``rate``."""
    labels, classes = single_labels(evidence), evidence.shape[1]
    single, mix = labels != NO_LABEL, normalised(softmax(scores, axis=1).sum(0) + 1)
    confusion = even_confusion(float(np.clip(rate or 0, *_RATES)), classes)
    prior = NoiseParameters(1, np.zeros(classes), mix, confusion)
    noise = fit_site(prior, scores[single], labels[single])
    allowed = narrowed(torch.from_numpy(scores), torch.tensor(evidence))[0].numpy()
    posterior, kept = noise.posterior(allowed, labels), np.full(len(labels), rate is None)
    if rate is None:
        return Beliefs(only_ranking(posterior, evidence), posterior, kept, learned=False)
    return Beliefs(posterior, noise.assured(allowed, labels), kept)


def _noise_of(result: dict[str, Any]) -> float | None:
    """Every release has written the sites' figures."""
    sites = [site for site in result["sites"] if any(site.get("counts", ()))]
    if not sites or any("estimated_noise" not in site for site in sites):
        return None
    rates, rows = zip(*((s["estimated_noise"], sum(s["counts"])) for s in sites), strict=True)
    return float(np.average(rates, weights=rows))


def _with_roles(
    table: Table, stored: dict[str, Any], label: str | None, notes: list[str]
) -> TableSource:
    """Give the columns the roles that they had in the run, so that rows get the same ids."""
    present = set(map(folded, table.columns))

    def has(name: object) -> bool:
        return folded(str(name)) in present

    keys = {key: stored.get(f"data.{key}") for key in ("true-label", "site", "id", "group")}
    roles = {key: name for key, name in keys.items() if name and has(name)}
    if not table.parts[0].is_folder:
        roles["label"] = table.column(str(label or stored.get("data.label", "label")), "--label")
    chosen = {key: list(filter(has, stored.get(f"data.{key}", ()))) for key in ("drop", "keep")}
    labels = {key: stored[f"data.{key}"] for key in _LABEL_KEYS if f"data.{key}" in stored}
    return table_source(table, DataSettings.model_validate(roles | chosen | labels), notes)
