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
from fedsift.core.arrays import FloatArray, Mask
from fedsift.core.errors import InputError, some
from fedsift.core.evidence import Evidence, single_labels
from fedsift.core.notes import add_note, add_notes
from fedsift.data.cells import folded
from fedsift.data.dataset import TableSource
from fedsift.data.identity import row_ids
from fedsift.data.labels.coding import number_labels, read_evidence
from fedsift.data.labels.label_cells import names_no_class
from fedsift.data.labels.label_marks import marks_note
from fedsift.data.roles import assign_roles, site_names_in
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
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Audit new labelled rows as one site.

    Args:
        folder: The finished run, whose config.toml says how labels are read.
        result: The content of its result.json.
        predictor: The run's model.
        table: The new rows.
        label: The label's column. By default, the run's.
        progress: Receives the progress of a frozen encoder.

    Returns:
        The cells of an audit.csv, and the noise figures as result.json has them.
    """
    settings = gather(folder / "config.toml")
    classes = predictor.spec.classes
    source = _with_roles(table.named_like(predictor.spec.layout, []), settings, label)
    table = source.table
    evidence, has_unknown_class = _read_labels(source, classes)

    _, features, scores = predictor.scores(table, progress, set(source.roles.values()))
    logits = scores.numpy()
    inputs = np.asarray(features) if features.ndim == 2 else logits
    beliefs = assess_new_rows(inputs, logits, evidence, bool(result.get("model_learned")))
    beliefs = replace(beliefs, kept=beliefs.kept | has_unknown_class)
    verdicts = make_verdicts(beliefs, evidence, None, int(settings["seed"]), "check")

    site_names = site_names_in(table, source.roles["data.site"]) if source.site_in_id else None
    files = table.files if len(table.parts) > 1 else None
    ids = row_ids(source, site_names)
    sheet = source.sheet(np.arange(len(table)))
    site = SiteData("", logits, evidence, table.rows, files, ids=ids, sheet=sheet)
    audit = audit_table(site, classes, verdicts)
    unknown_labels = source.labels.to_numpy()[has_unknown_class]
    for column in ("given", "original"):
        audit.loc[np.flatnonzero(has_unknown_class), column] = unknown_labels
    if site_names is not None:
        audit["site"] = site_names[audit.index]
    return audit.reset_index(drop=True), verdicts.noise_figures()


def _read_labels(source: TableSource, classes: list[str]) -> tuple[Evidence, Mask]:
    """Return the n × C evidence, and mark the rows whose label is none of the run's classes."""
    label_column = source.roles["data.label"]
    evidence = read_evidence(source.labels, classes)
    numbers, all_classes = number_labels(source.labels, classes)
    new_classes = all_classes[len(classes) :]
    has_unknown_class = numbers >= len(classes)
    if evidence.all():
        raise InputError(
            f"--label: no cell of {label_column!r} names one of the run's classes, "
            f"which are {some(classes)}."
        )

    is_mark = names_no_class(source.labels, evidence) & ~has_unknown_class  # such as -1
    add_notes(marks_note(source.marks + Counter(source.labels[is_mark]), label_column))
    if new_classes:
        add_note(
            f"The run has no class {some(map(repr, new_classes))}. The {has_unknown_class.sum():,} "
            "rows with only such a label are marked for review, and are no part of the estimate."
        )
    return evidence, has_unknown_class


def assess_new_rows(
    inputs: FloatArray, logits: FloatArray, evidence: Evidence, model_has_learned: bool
) -> Beliefs:
    """Judge the labels of n rows, by a model that has never seen them.

    Args:
        inputs: n × d, by which equal rows are recognised.
        logits: n × C, the model's calibrated scores.
        evidence: n × C, the given labels.
        model_has_learned: As the run found it, since a few new rows could not show that.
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


def _with_roles(table: Table, settings: dict[str, Any], label: str | None) -> TableSource:
    """Give the columns the roles that they had in the run, so that rows get the same ids."""
    present = set(map(folded, table.columns))

    def is_present(column: object) -> bool:
        return folded(str(column)) in present

    data: dict[str, Any] = {}
    for key in ("true-label", "site", "id", "group"):
        column = settings.get(f"data.{key}")
        if column and is_present(column):
            data[key] = column
    if not table.parts[0].is_folder:
        label_column = label or settings.get("data.label", "label")
        data["label"] = table.column(str(label_column), "--label")
    for key in ("drop", "keep"):
        data[key] = [column for column in settings.get(f"data.{key}", ()) if is_present(column)]
    for key in _LABEL_KEYS:
        if f"data.{key}" in settings:
            data[key] = settings[f"data.{key}"]
    return assign_roles(table, DataSettings.model_validate(data))
