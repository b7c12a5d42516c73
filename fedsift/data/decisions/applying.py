"""``data.decisions``: the decisions of an earlier audit, on the rows of this run's table."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.config.schema import Config
from fedsift.core.decisions import Decisions
from fedsift.core.errors import InputError, some
from fedsift.data.arrays import ArrayData
from fedsift.data.cells import Mask
from fedsift.data.dataset import TableSource
from fedsift.data.decisions.audit_cells import (
    AUDIT_FILE,
    TABLE_SUFFIXES,
    SavedAudit,
    read_copies,
    saved_copies,
)
from fedsift.data.decisions.decision_reader import DecisionReader
from fedsift.data.decisions.row_matching import files_tell_rows_apart
from fedsift.data.identity import Names
from fedsift.data.paths import CHANGES_FILE, is_list_of_changes, matching

_NEW_ROWS = 0.05  # the share of a site's rows for which a sample of the others may still stand
_OTHER_TABLES = ("corrected", "changes")  # the stems of those that a run writes beside audit.csv


def table_decisions(
    cells: TableSource,
    ids: Names,
    sites: Names | None,
    file: ArrayData,
    config: Config,
    notes: list[str],
    required: bool,
) -> Decisions:
    """Return the decisions on each of a table's n rows.

    Args:
        cells: The table.
        ids: n, as `identity.row_ids` gives them.
        sites: n, if a column or its file names each row's site.
        file: The rows' classes, and their labels before any decision.
        required: Whether files without any decision are refused.

    Raises:
        InputError: A decision cannot be applied to its row.
    """
    source = str(config.data.decisions)
    paths = _audit_paths(source, notes)
    audits = [read_copies(path, config.data.encoding) for path in paths]
    keys = _row_keys(cells, ids, sites, [saved for copies in audits for saved in copies])
    labels_as_listed = config.noise.kind == "none"
    reader = DecisionReader(audits, keys, file.evidence, file.classes, labels_as_listed)

    decisions = reader.decisions
    if required and not reader.lines["decided"].any():
        raise InputError(
            f"data.decisions: {source} holds no decision. Write keep, accept or a class into the "
            "column called decision, or use fedsift review."
        )
    fixed = int(decisions.fixed.sum())
    changed = int((decisions.answers != file.given)[decisions.fixed].sum())
    notes.append(f"Decisions fix {fixed:,} labels, and change {changed:,} of them.")
    if dropped := int(decisions.dropped.sum()):
        notes.append(f"Decisions drop {dropped:,} rows, from training, scores and corrected files.")
    if deleted := int((reader.lines["decided"] & (reader.lines["place"] < 0)).sum()):
        notes.append(f"{deleted:,} decisions to drop a row, or unsure, are on rows that are gone.")
    if config.audit.all_rows:  # else an audit file need not list them all
        _discard_stale_samples(decisions, reader.listed, sites, notes)
    return decisions


def _audit_paths(source: str, notes: list[str]) -> list[Path]:
    """Return a file for each audit. ``source`` is a run's folder, a site's, a file or a glob."""
    paths = []
    for path in matching(source):
        if _is_written_beside_audit(path):
            continue
        if not path.is_dir():
            paths.append(path)
            continue
        folders = sorted(path.glob("sites/*")) or [path]
        paths += [folder / AUDIT_FILE for folder in folders]
        if unread := [file.name for folder in folders for file in _renamed_copies(folder)]:
            notes.append(f"Not read for decisions, unless data.decisions names it: {some(unread)}.")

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


def _discard_stale_samples(
    decisions: Decisions, listed: Mask, sites: Names | None, notes: list[str]
) -> None:
    """Set the sample's weights to 0 at each site that has many rows which no audit has listed."""
    by_site = pd.Series(~listed).groupby(np.zeros(len(listed)) if sites is None else sites)
    stale = by_site.transform("mean").to_numpy() > _NEW_ROWS
    if decisions.weights[stale].any():
        decisions.weights[stale] = 0
        notes.append(
            f"{(stale & ~listed).sum():,} rows are in no audit file, so the decisions "
            "are no sample of their sites' rows. They teach, but measure no noise."
        )
