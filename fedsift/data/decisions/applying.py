"""``data.decisions``: the decisions of an earlier audit, on the rows of this run's table."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.config.schema import Config
from fedsift.core.decisions import Decisions
from fedsift.core.errors import InputError, some
from fedsift.core.notes import add_note
from fedsift.data.array_types import Mask, Names
from fedsift.data.dataset import LabelledRows, TableSource
from fedsift.data.decisions.audit_cells import (
    AUDIT_FILE,
    TABLE_SUFFIXES,
    SavedAudit,
    read_copies,
    saved_copies,
)
from fedsift.data.decisions.decision_reader import DecisionReader
from fedsift.data.decisions.row_matching import files_tell_rows_apart
from fedsift.data.paths import CHANGES_FILE, is_list_of_changes, matching_paths

_NEW_ROWS = 0.05  # the share of a site's rows for which a sample of the others may still stand
_OTHER_TABLES = ("corrected", "changes")  # the stems of those that a run writes beside audit.csv


def table_decisions(rows: LabelledRows, config: Config, required: bool) -> Decisions:
    """Return the decisions on each of a table's rows.

    Args:
        rows: The table, with its ids, its sites, and its labels before any decision.
        config: For ``data.decisions``, and how the earlier audit was made.
        required: Whether files without any decision are refused.

    Raises:
        InputError: A decision cannot be applied to its row.
    """
    assert rows.cells
    assert rows.ids is not None
    source = str(config.data.decisions)
    paths = _audit_paths(source)
    audits = [read_copies(path, config.data.encoding) for path in paths]
    files = [saved for copies in audits for saved in copies]
    keys = _row_keys(rows.cells, rows.ids, rows.sites, files)
    labels_as_listed = config.noise.kind == "none"
    reader = DecisionReader(audits, keys, rows.evidence, rows.classes, labels_as_listed)

    decisions = reader.decisions
    if required and not reader.lines["decided"].any():
        raise InputError(
            f"data.decisions: {source} holds no decision. Write keep, accept or a class into the "
            "column called decision, or use fedsift review."
        )
    fixed = int(decisions.fixed.sum())
    changed = int((decisions.answers != rows.given)[decisions.fixed].sum())
    add_note(f"Decisions fix {fixed:,} labels, and change {changed:,} of them.")
    if dropped := int(decisions.dropped.sum()):
        add_note(f"Decisions drop {dropped:,} rows, from training, scores and corrected files.")
    if deleted := int((reader.lines["decided"] & (reader.lines["place"] < 0)).sum()):
        add_note(f"{deleted:,} decisions to drop a row, or unsure, are on rows that are gone.")
    if config.audit.all_rows:  # else an audit file need not list them all
        _discard_stale_samples(decisions, reader.listed, rows.sites)
    return decisions


def _audit_paths(source: str) -> list[Path]:
    """Return a file for each audit. ``source`` is a run's folder, a site's, a file or a glob."""
    paths = []
    for path in matching_paths(source):
        if _is_written_beside_audit(path):
            continue
        if not path.is_dir():
            paths.append(path)
            continue
        folders = sorted(path.glob("sites/*")) or [path]
        paths += [folder / AUDIT_FILE for folder in folders]
        if unread := [file.name for folder in folders for file in _renamed_copies(folder)]:
            add_note(f"Not read for decisions, unless data.decisions names it: {some(unread)}.")

    firsts = [copies[0] for copies in map(saved_copies, paths) if copies]
    if not firsts:
        raise InputError(f"data.decisions: found no audit file at {source}.")
    return list(dict.fromkeys(firsts))


def _is_written_beside_audit(path: Path) -> bool:
    """Say whether a file is a run's corrected table or its changes.csv, which hold no decision."""
    return path.stem in _OTHER_TABLES and is_list_of_changes(path.with_name(CHANGES_FILE))


def _renamed_copies(folder: Path) -> list[Path]:
    """Return the tables that a person has saved there, under a name such as "audit (1).csv"."""
    tables = [
        file
        for file in folder.glob("[!.~]*")
        if file.suffix.lower() in TABLE_SUFFIXES and file.stem not in _OTHER_TABLES
    ]
    return sorted(set(tables) - set(saved_copies(folder / AUDIT_FILE)))


def _row_keys(
    cells: TableSource, ids: Names, sites: Names | None, audits: list[SavedAudit]
) -> pd.DataFrame:
    """Return the keys of the table's rows, as `row_matching` takes them."""
    table = cells.table
    keys = pd.DataFrame({"row": table.rows, "id": ids})
    if len(table.parts) > 1 or files_tell_rows_apart(audits, table.parts[0].name):
        keys["file"] = table.files
    if cells.site_in_id:
        keys["site"] = sites
    if cells.image and table.names_images(cells.image) and table.cells(cells.image).is_unique:
        keys["image"] = table.cells(cells.image)
    return keys


def _discard_stale_samples(decisions: Decisions, listed: Mask, sites: Names | None) -> None:
    """Set the sample's weights to 0 at each site that has many rows which no audit has listed."""
    by_site = pd.Series(~listed).groupby(np.zeros(len(listed)) if sites is None else sites)
    stale = by_site.transform("mean").to_numpy() > _NEW_ROWS
    if decisions.weights[stale].any():
        decisions.weights[stale] = 0
        add_note(
            f"{(stale & ~listed).sum():,} rows are in no audit file, so the decisions "
            "are no sample of their sites' rows. They teach, but measure no noise."
        )
