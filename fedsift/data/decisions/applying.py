"""``data.decisions``: the decisions of an earlier audit, on the rows of this run's table."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.config.schema import Config, DataSettings
from fedsift.core.arrays import Mask
from fedsift.core.decisions import Decisions
from fedsift.core.errors import InputError, some
from fedsift.core.evidence import Labels
from fedsift.core.notes import add_note
from fedsift.data.array_types import Names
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

# If a larger share of a site's rows is new, the review's sample no longer stands for the site.
_MAX_NEW_SHARE = 0.05
_OTHER_TABLES = ("corrected", "changes")  # the stems of those that a run writes beside audit.csv


def table_decisions(rows: LabelledRows, config: Config, required: bool) -> Decisions:
    """Return the decisions on each of a table's rows.

    Args:
        rows: The table, with its ids, its sites, and its labels before any decision.
        config: For ``data.decisions``, and how the earlier audit was made.
        required: Whether it is an error to find no decision. A deployed site may have none yet.

    Raises:
        InputError: A decision cannot be applied to its row.
    """
    assert rows.cells
    assert rows.ids is not None
    source = str(config.data.decisions)
    audits = read_audits(config.data)
    if not audits:
        if required:
            raise InputError(f"data.decisions: found no audit file at {source}.")
        add_note(f"There is no audit file at {source}, so this site trains without decisions.")
        return Decisions.none(rows.evidence.copy())

    files = [saved for copies in audits for saved in copies]
    keys = _row_keys(rows.cells, rows.ids, rows.sites, files)
    labels_as_listed = not config.noise.changes_labels()
    reader = DecisionReader(audits, keys, rows.evidence, rows.classes, labels_as_listed)

    if required and not reader.lines["decided"].any():
        raise InputError(
            f"data.decisions: {source} holds no decision. Write keep, accept or a class into the "
            "column called decision, or use fedsift review."
        )
    _add_notes(reader, rows.given)
    if config.audit.all_rows:  # else an audit file need not list them all
        _discard_stale_samples(reader.decisions, reader.listed, rows.sites)
    return reader.decisions


def read_audits(data: DataSettings) -> list[list[SavedAudit]]:
    """Return the saved copies of each audit at ``data.decisions``. There may be none."""
    return [read_copies(path, data.encoding) for path in _audit_paths(str(data.decisions))]


def _add_notes(reader: DecisionReader, given: Labels) -> None:
    """Tell the user what the decisions do to the data."""
    decisions = reader.decisions
    fixed = int(decisions.fixed.sum())
    changed = int((decisions.answers != given)[decisions.fixed].sum())
    add_note(f"Decisions fix {fixed:,} of the labels, and change {changed:,} of those.")

    dropped = int(decisions.dropped.sum())
    if dropped:
        add_note(
            f"Decisions drop {dropped:,} of the rows, from training, scores and corrected files."
        )

    deleted = int((reader.lines["decided"] & (reader.lines["place"] < 0)).sum())
    if deleted:
        add_note(f"{deleted:,} decisions to drop a row, or unsure, are on rows that are gone.")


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
        unread = [file.name for folder in folders for file in _renamed_copies(folder)]
        if unread:
            add_note(f"Not read for decisions, unless data.decisions names it: {some(unread)}.")

    first_copies = [copies[0] for copies in map(saved_copies, paths) if copies]
    return list(dict.fromkeys(first_copies))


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
    is_new = ~listed
    site_of_row = np.zeros(len(listed)) if sites is None else sites
    new_share = pd.Series(is_new).groupby(site_of_row).transform("mean").to_numpy()
    is_stale = new_share > _MAX_NEW_SHARE
    if decisions.weights[is_stale].any():
        decisions.weights[is_stale] = 0
        add_note(
            f"{(is_stale & is_new).sum():,} rows are in no audit file, so the decisions "
            "are no sample of their sites' rows. They teach, but measure no noise."
        )
