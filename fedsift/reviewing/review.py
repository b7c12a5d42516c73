"""A review of one or more sites: their joint queue, their noise, and learning from decisions."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsift.auditing.stages.bounds import NoiseBound
from fedsift.auditing.stages.feedback import LocalTeachers, fit_correction
from fedsift.auditing.stages.sampling import Estimate
from fedsift.core.errors import InputError, nearest, some
from fedsift.data.decisions.audit_cells import saved_copies
from fedsift.reviewing.corrected_table import CorrectedTable
from fedsift.reviewing.site_review import SiteReview
from fedsift.store.site_folder import SiteFolder


class Review:
    """The audits in a folder, opened for review.

    Args:
        folder: That of a run, a deployment or a site.
        site: The only site to review. A deployment's folder with several sites needs one.

    Attributes:
        sites: The sites under review.
        names: Their names.
        classes: The names of the classes.
    """

    def __init__(self, folder: Path, site: str | None = None) -> None:
        self.sites = _select_sites(folder, site)
        self.names = [review.name for review in self.sites]
        self.classes = self.sites[0].classes
        self.refresh()
        self._fit()  # This is for the noise estimate. The files keep their verdicts until `learn`.

    def refresh(self) -> None:
        """Take up what another page or a spreadsheet has written."""
        for site in self.sites:
            site.refresh()

    def rows(self) -> pd.DataFrame:
        """Return all sites' rows, in the order in which the reviewer is asked about them.

        The sites take turns by their sizes, so that each row is about as likely to be sampled.

        Returns:
            The columns of `SiteReview.verdicts`, and three more. ``at`` is the index of the row's
            site in ``sites``, and ``place`` is the row's index at that site. ``turn`` is its
            position in its site's queue, from 0 to 1, or infinite if it is not in the queue.
        """
        tables = []
        for site_index, site in enumerate(self.sites):
            positions = site.numbers["ask"]  # from 1; 0 for a row that is not in the queue
            queue_length = max(positions.max(), 1)
            turns = np.where(positions > 0, (positions - 1) / queue_length, np.inf)
            table = site.verdicts().assign(at=site_index, turn=turns)
            tables.append(table.reset_index(names="place"))
        return pd.concat(tables, ignore_index=True).sort_values("turn", kind="stable")

    def noise(self) -> dict[str, Any]:
        """Return the estimated share of wrong labels at these sites, as result.json gives it."""
        grounds = self.sites[0].stored.grounds
        if len(self.sites) == grounds.site_count:
            bound = grounds.overall
        elif len(self.sites) == 1:
            bound = grounds.beliefs.bound
        else:  # The audit has stored no bound for just these sites.
            bound = NoiseBound()
        bound = bound.with_sites(site.beliefs.bound for site in self.sites)
        estimate = Estimate.total(site.noise() for site in self.sites)
        return estimate.share(bound)

    def learn(self) -> int:
        """Write new verdicts and a new queue. Return how many decisions they were learned from."""
        with ExitStack() as locks:
            for site in self.sites:
                locks.enter_context(site.locked())
            decision_count = self._fit()
            for site in self.sites:
                site.write_verdicts()
        return decision_count

    def corrected(self) -> tuple[str, bytes]:
        """Return the name and content of all sites' corrected rows, in the source's order."""
        return CorrectedTable(self.sites).file()

    def _fit(self) -> int:
        """Correct every site's probabilities by all sites' decisions. Return how many were used."""
        total_rows = sum(len(site.table) for site in self.sites)
        rows_by_site = [site.judged_rows(len(site.table) / total_rows) for site in self.sites]
        correction = fit_correction(LocalTeachers(rows_by_site))
        for site, rows in zip(self.sites, rows_by_site, strict=True):
            site.apply_correction(rows, correction)
        return correction.rows


def read_corrected(folder: Path, only_decisions: bool) -> CorrectedTable:
    """Read the audits of a run's or a site's folder as they stand. Nothing is fitted or written."""
    sites = _open_sites(folder)
    for site in sites:
        site.refresh()
    return CorrectedTable(sites, only_decisions)


def _select_sites(folder: Path, name: str | None) -> list[SiteReview]:
    """Open the site of this name, or all the folder's sites."""
    sites = _open_sites(folder)
    names = [site.name for site in sites]
    if name is None:
        if len(names) > 1 and (folder / "deployment.toml").exists():
            raise InputError(f"Each deployed site reviews its own rows. Add --site: {some(names)}.")
        return sites
    if name not in names:
        raise InputError(f"--site: {folder} has no site {name!r}. {nearest(name, names)}")
    return [site for site in sites if site.name == name]


def _open_sites(folder: Path) -> list[SiteReview]:
    """Open the audit in a folder itself, and those under its sites/."""
    site_folders = []
    for candidate in [folder, *sorted(folder.glob("sites/*"))]:
        audited = candidate if _has_audit(candidate) else _latest_audited_run(candidate)
        if audited:
            site_folders.append(SiteFolder(audited))
    if not site_folders:
        raise InputError(
            f"{folder} holds no audit: name a finished run, or a deployed site's folder."
        )
    if not all(site_folder.review_path.exists() for site_folder in site_folders):
        raise InputError(
            f"{folder} has no review.safetensors, which an audit of your own tables or images "
            "leaves. If it was one, by an earlier fedsift, run it again; data.decisions takes "
            "along what was decided."
        )
    return [SiteReview(site_folder) for site_folder in site_folders]


def _latest_audited_run(site_home: Path) -> Path | None:
    """Return the folder of a deployed site's latest run that has an audit, if there is one."""
    runs = []
    for start_file in site_home.glob("runs/*/start.json"):
        run = start_file.parent
        is_set_aside = "~" in run.name  # NAME~ID is not the run that holds the name.
        is_whole_run = (run / "sites").exists()  # It is not one site's part in a run.
        if not is_set_aside and not is_whole_run and _has_audit(run):
            runs.append(run)
    if not runs:
        return None
    return max(runs, key=lambda run: (run / "start.json").stat().st_mtime_ns)


def _has_audit(folder: Path) -> bool:
    return bool(saved_copies(SiteFolder(folder).audit_path))
