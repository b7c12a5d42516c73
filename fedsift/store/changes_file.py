"""changes.csv: each label that a site's corrected table changes, and each row that it drops."""

import numpy as np

from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, single_labels
from fedsift.data.paths import CHANGES_COLUMNS
from fedsift.data.site_data import SiteData
from fedsift.store.corrected_file import Changes
from fedsift.store.csv_text import header_line, lines


def changes_text(site: SiteData, changes: Changes) -> str:
    """Return the file's text, in the order of the source.

    ``from`` and ``to`` are the cells of the source and of the corrected table. The file says where
    each row is as audit.csv does.
    """
    sheet = site.sheet
    assert sheet
    listed = np.flatnonzero(changes.relabelled | changes.dropped)
    places = sheet.order[listed]

    decisions = (site.decisions or Decisions.none(site.evidence))[places]
    had_label = single_labels(decisions.undone(site.evidence[places])) != NO_LABEL
    actions = np.where(decisions.dropped, "drop", np.where(had_label, "relabel", "fill"))
    deciders = np.where(decisions.answers == NO_LABEL, "audit", "person")

    rows = [str(row) for row in site.rows[places].tolist()]
    old_cells = sheet.texts(sheet.label, listed)
    new_cells = [cell or "" for cell in changes.new_labels[listed]]
    cells = rows, old_cells, new_cells, deciders.tolist(), actions.tolist()
    columns = dict(zip(CHANGES_COLUMNS, cells, strict=True))
    if site.files is not None:
        columns["file"] = site.files[places].tolist()
    if sheet.image and sheet.paths:
        columns["image"] = sheet.texts(sheet.image, listed)
    if site.ids is not None:
        columns["id"] = site.ids[places].tolist()
    return header_line(columns) + lines(columns.values(), are_source_cells=True)
