"""Audit new rows with a finished run's model, which has never seen their labels."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from fedsift.auditing.stages.assessment import smoothed_shares
from fedsift.auditing.stages.beliefs import Beliefs
from fedsift.auditing.stages.copies import conflicting_copies, equal_rows
from fedsift.auditing.stages.judged_site import JudgedSite, assess_alone
from fedsift.auditing.stages.scores import Scores
from fedsift.auditing.stages.verdicts import make_verdicts
from fedsift.config.schema import DataSettings
from fedsift.config.sources import gather
from fedsift.core.arrays import FloatArray
from fedsift.core.errors import InputError, some
from fedsift.core.evidence import Evidence, single_labels
from fedsift.data.cells import folded
from fedsift.data.dataset import TableSource
from fedsift.data.identity import row_ids
from fedsift.data.labels.coding import class_numbers, read_evidence
from fedsift.data.labels.label_cells import names_no_class
from fedsift.data.labels.label_marks import marks_note
from fedsift.data.pipeline.from_tables import site_names_in, table_source
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Table
from fedsift.models.inference.frozen import Progress
from fedsift.models.inference.predictor import Predictor
from fedsift.store.audit_table import audit_table

_LABEL_KEYS = "missing", "candidates", "label-kind"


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
    _, features, scores = predictor.scores(table, progress, notes, set(cells.roles.values()))
    inputs = np.asarray(features) if features.ndim == 2 else scores.numpy()
    beliefs = believe_new(inputs, scores.numpy(), evidence, bool(result.get("model_learned")))
    beliefs = replace(beliefs, kept=beliefs.kept | strange)
    verdicts = make_verdicts(beliefs, evidence, None, int(stored["seed"]), "check")

    sites = site_names_in(table, cells.roles["data.site"], notes) if cells.site_in_id else None
    files = table.files if len(table.parts) > 1 else None
    named: Any = {"ids": row_ids(cells, sites), "sheet": cells.sheet(np.arange(len(table)))}
    site = SiteData("", scores.numpy(), evidence, table.rows, files, **named)
    listed = audit_table(site, classes, verdicts)
    for name in ("given", "original"):
        listed.loc[np.flatnonzero(strange), name] = cells.labels.to_numpy()[strange]
    if sites is not None:
        listed["site"] = sites[listed.index]
    return listed.reset_index(drop=True), verdicts.noise_figures()


def believe_new(
    inputs: FloatArray, logits: FloatArray, evidence: Evidence, model_has_learned: bool
) -> Beliefs:
    """Audit rows as one site, by n × C logits from a model that has never seen them.

    Args:
        inputs: n × d, by which equal rows are known.
        model_has_learned: The run's word, as a few new rows could not show that by themselves.
    """
    class_shares = smoothed_shares(softmax(logits, axis=1).sum(0))
    labels = single_labels(evidence)
    scores = Scores.from_calibrated(logits, class_shares)
    site = JudgedSite(scores, labels, len(labels), equal_rows(inputs))
    assessment = assess_alone(site, class_shares)
    if model_has_learned:
        assessment = replace(assessment, summary=replace(assessment.summary, learned=True))
    return replace(
        Beliefs.of(site, assessment, evidence),
        kept=np.full(len(labels), not assessment.summary.learned),
        conflicting=conflicting_copies(inputs, labels),
    )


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
