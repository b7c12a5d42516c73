"""A site's own folder: its audit, and the state that it keeps between messages.

While a run lasts, a state is numbered by the exchange that made it, and the server says which to
go on from. So work whose reply was lost, late or refused leaves no trace, and can be done again.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedsift.core.tensors import Tensors
from fedsift.data.site_data import SiteData
from fedsift.methods.audit import Verdicts
from fedsift.methods.paired import Alone
from fedsift.store.audit_file import audit_text
from fedsift.store.corrected_file import as_file, corrected_rows
from fedsift.store.files import names_in, remove_drafts, write_atomically, write_durably
from fedsift.store.site_page import render_site_page
from fedsift.store.tensor_file import load_tensors, save_tensors

FORMAT = "1"  # of state.safetensors
_STATE = re.compile(r"state-(\d+)\.safetensors")


@dataclass(frozen=True)
class SiteFolder:
    path: Path

    @property
    def audit_path(self) -> Path:
        return self.path / "audit.csv"

    @property
    def review_path(self) -> Path:
        return self.path / "review.safetensors"

    def write_verdicts(
        self,
        site: SiteData,
        classes: list[str],
        verdicts: Verdicts,
        left: list[str],
        alone: Alone | None,
        added: pd.DataFrame | None = None,
    ) -> None:
        """``left`` is from `guarantee.what_left`. ``added`` are a reviewer's own columns."""
        write_durably(self.audit_path, audit_text(site, classes, verdicts, added))
        page = render_site_page(site, classes, verdicts, left, alone)
        write_atomically(self.path / "audit.html", page)
        if site.sheet:
            rows = corrected_rows(site, classes, verdicts.suggested, verdicts.action)
            name, content = as_file(rows, site.sheet.has_header)
            write_atomically(self.path / name, content)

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
        remove_drafts(self.path, names)

    def state_path(self, version: int) -> Path:
        return self.path / f"state-{version}.safetensors"


def _versions(names: list[str]) -> set[int]:
    return {int(found[1]) for found in map(_STATE.fullmatch, names) if found}
