"""A site's own folder: its audit, and the state that it keeps between messages.

While a run lasts, a state is numbered by the exchange that made it, and the server says which to
go on from. So work whose reply was lost, late or refused leaves no trace, and can be done again.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.auditing.stages.verdicts import Verdicts
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import Labels
from fedsift.core.tensors import Tensors
from fedsift.data.decisions.audit_cells import AUDIT_FILE, saved_copies
from fedsift.data.paths import CHANGES_FILE
from fedsift.data.site_data import SiteData
from fedsift.evaluation.metrics.paired import Alone
from fedsift.reports.site_page import render_site_page
from fedsift.store.audit_file import LOCK_FILE, AuditContents, AuditFile
from fedsift.store.audit_table import audit_table, audit_text
from fedsift.store.changes_file import changes_text
from fedsift.store.corrected_file import as_file, find_changes, is_applied
from fedsift.store.files import names_in, remove_drafts, write_atomically, write_durably
from fedsift.store.tensor_file import load_tensors, save_tensors

FORMAT = "1"  # of state.safetensors
_STATE = re.compile(r"state-(\d+)\.safetensors")


@dataclass(frozen=True)
class SiteFolder:
    path: Path

    @property
    def audit_path(self) -> Path:
        return self.path / AUDIT_FILE

    @property
    def review_path(self) -> Path:
        return self.path / "review.safetensors"

    def saved_audits(self) -> dict[str, bytes]:
        """Return audit.csv and its copies by name."""
        return {copy.name: copy.read_bytes() for copy in saved_copies(self.audit_path)}

    def write_audit(
        self,
        site: SiteData,
        classes: list[str],
        verdicts: Verdicts,
        left: list[str],
        alone: Alone | None,
        last_digest: bytes | None = None,
    ) -> bytes | None:
        """Write a run's verdicts as audit.csv, audit.html, the corrected table and changes.csv.

        A run that was stopped may have left an audit, which a person may have worked on since.
        Then that audit stands, and the corrected table follows it.

        Args:
            left: What left the site, from `guarantee.what_left`.
            last_digest: What the last call for this site returned, if the run audits twice.

        Returns:
            A digest of audit.csv, if it is new. While the file has that, it holds nobody's work.

        Raises:
            InputError: A decision in such an audit cannot be applied. Nothing has been written.
        """
        suggested, actions, decided_site = verdicts.suggested, verdicts.action, site
        saved = self.saved_audits() if site.sheet else {}
        digest = None
        if all(sha256(content).digest() == last_digest for content in saved.values()):
            content = audit_text(site, classes, verdicts).encode()
            write_durably(self.audit_path, content)
            digest = sha256(content).digest()
        else:
            audit = self._renew_audit(site, classes, verdicts)
            suggested = pd.Index(classes).get_indexer(audit.cells["suggested"])
            actions = audit.cells["action"].to_numpy()
            decided_site = replace(site, decisions=audit.decisions)
        self.write_page(site, classes, verdicts, left, alone)
        self.write_corrected(decided_site, classes, suggested, actions)
        return digest

    def _renew_audit(self, site: SiteData, classes: list[str], verdicts: Verdicts) -> AuditContents:
        """Replace an audit that nobody has worked on, and keep any other. Return what stands."""
        file = AuditFile(self.audit_path, site, classes)
        fresh = audit_table(site, classes, verdicts).sort_index()
        carried = site.decisions or Decisions.none(site.evidence)
        with file.locked():
            audit = file.read(fresh)
            has_new_decisions = (audit.decisions.answers != carried.answers).any()
            if not has_new_decisions and audit.added_columns.empty:
                audit = replace(audit, cells=fresh)
            file.replace(audit.cells)
        return audit

    def write_page(
        self,
        site: SiteData,
        classes: list[str],
        verdicts: Verdicts,
        left: list[str],
        alone: Alone | None,
    ) -> None:
        page = render_site_page(site, classes, verdicts, left, alone)
        write_atomically(self.path / "audit.html", page)

    def write_corrected(
        self, site: SiteData, classes: list[str], suggested: Labels, actions: NDArray[np.str_]
    ) -> None:
        """Write the user's own rows, if they are, as corrected, and the list of the changes."""
        if not site.sheet:
            return
        changes = find_changes(site, classes, suggested, is_applied(actions))
        rows = changes.applied((batch for _, batch in site.sheet.batches()), site.sheet.label)
        name, content = as_file(rows, site.sheet.has_header)
        write_atomically(self.path / name, content)
        write_atomically(self.path / CHANGES_FILE, changes_text(site, changes))

    def load_state(self, version: int | None = None) -> Tensors:
        """Return what the site has stored, by default last. Version 0 is empty."""
        if version is None:
            version = max(_versions(names_in(self.path)), default=0)
        return load_tensors(self.state_path(version), FORMAT)[0] if version else {}

    def save_state(self, state: Tensors, version: int, needed: Collection[int]) -> None:
        """Also remove the other versions that are not ``needed``."""
        save_tensors(self.state_path(version), FORMAT, state)
        self.keep_only({version, *needed})

    def keep_only(self, versions: set[int]) -> None:
        for other in _versions(names_in(self.path)) - versions:
            self.state_path(other).unlink(missing_ok=True)

    def settle(self, version: int) -> None:
        """Keep only this version, as state.safetensors."""
        for found in _versions(names := names_in(self.path)):
            if found == version:
                self.state_path(found).replace(self.path / "state.safetensors")
            else:
                self.state_path(found).unlink(missing_ok=True)
        if LOCK_FILE in names:
            (self.path / LOCK_FILE).unlink(missing_ok=True)
        remove_drafts(self.path, names)

    def state_path(self, version: int) -> Path:
        return self.path / f"state-{version}.safetensors"


def _versions(names: list[str]) -> set[int]:
    return {int(found[1]) for found in map(_STATE.fullmatch, names) if found}
