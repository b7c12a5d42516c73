"""A review of one or more sites: their queue, their noise, and learning from their decisions."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsift.auditing.stages.feedback import LocalTeachers, fit_correction
from fedsift.auditing.stages.sampling import Estimate, NoiseBound
from fedsift.core.errors import InputError, nearest, some
from fedsift.data.decisions.audit_cells import saved_copies
from fedsift.reviewing.corrected_table import CorrectedTable
from fedsift.reviewing.site_review import SiteReview
from fedsift.store.site_folder import SiteFolder


class Review:
    def __init__(self, folder: Path, site: str | None = None) -> None:
        """``folder`` is a run's, a deployment's or a site's."""
        self.sites = [SiteReview(SiteFolder(path)) for path in _site_folders(folder)]
        names = [each.name for each in self.sites]
        if site is not None and site not in names:
            raise InputError(f"--site: {folder} has no site {site!r}. {nearest(site, names)}")
        if site is None and len(names) > 1 and (folder / "deployment.toml").exists():
            raise InputError(f"Each deployed site reviews its own rows. Add --site: {some(names)}.")
        self.sites = [each for each in self.sites if site in (None, each.name)]
        self.names, self.classes = [each.name for each in self.sites], self.sites[0].classes
        self.refresh()
        self._fit()  # for the estimate; the files keep their verdicts until `learn`

    def refresh(self) -> None:
        for site in self.sites:
            site.refresh()

    def rows(self) -> pd.DataFrame:
        """Return all rows in the order in which they are asked, with ``at`` and ``place``.

        The sites take turns by their sizes, so that each row is about as likely to be sampled.
        """
        tables = []
        for at, site in enumerate(self.sites):
            asks = site.numbers["ask"]
            turns = np.where(asks > 0, (asks - 1) / max(asks.max(), 1), np.inf)
            tables.append(site.opinions().assign(at=at, turn=turns).reset_index(names="place"))
        return pd.concat(tables, ignore_index=True).sort_values("turn", kind="stable")

    def noise(self) -> dict[str, Any]:
        """Return it as result.json does."""
        grounds = self.sites[0].stored.grounds
        overall = NoiseBound()
        if len(self.sites) == grounds.site_count:
            overall = grounds.overall
        elif len(self.sites) == 1:
            overall = grounds.beliefs.bound
        bound = overall.with_sites(site.beliefs.bound for site in self.sites)
        return Estimate.total(site.noise() for site in self.sites).share(bound)

    def learn(self) -> int:
        """Give new verdicts and a new queue. Return how many decisions taught them."""
        with ExitStack() as stack:
            for site in self.sites:
                stack.enter_context(site.held())
            taught = self._fit()
            for site in self.sites:
                site.write_verdicts()
        return taught

    def corrected(self) -> tuple[str, bytes]:
        """Return the name and content of one table for all sites, in the order of the source."""
        return CorrectedTable(self.sites).file()

    def _fit(self) -> int:
        total = sum(len(site.table) for site in self.sites)
        lessons = [site.lesson(len(site.table) / total) for site in self.sites]
        correction = fit_correction(LocalTeachers(lessons))
        for site, lesson in zip(self.sites, lessons, strict=True):
            site.believe(lesson, correction)
        return correction.rows


def read_corrected(folder: Path, only_decisions: bool) -> CorrectedTable:
    """Read the audits of a run's or a site's folder as they stand. Nothing is fitted or written."""
    sites = [SiteReview(SiteFolder(path)) for path in _site_folders(folder)]
    for site in sites:
        site.refresh()
    return CorrectedTable(sites, only_decisions)


def _has_audit(folder: Path) -> bool:
    return bool(saved_copies(SiteFolder(folder).audit_path))


def _site_folders(folder: Path) -> list[Path]:
    """Of a deployed site's runs, the latest is reviewed."""
    found = []
    for home in [folder, *sorted(folder.glob("sites/*"))]:
        runs = [
            path.parent for path in home.glob("runs/*/start.json") if "~" not in path.parent.name
        ]
        runs = [run for run in runs if _has_audit(run) and not (run / "sites").exists()]
        if _has_audit(home):
            found.append(home)
        elif runs:
            found.append(max(runs, key=lambda run: (run / "start.json").stat().st_mtime_ns))
    if not found:
        raise InputError(
            f"{folder} holds no audit: name a finished run, or a deployed site's folder."
        )
    if not all(SiteFolder(path).review_path.exists() for path in found):
        raise InputError(
            f"{folder} has no review.safetensors, which an audit of your own tables or images "
            "leaves. If it was one, by an earlier fedsift, run it again; data.decisions takes "
            "along what was decided."
        )
    return found
