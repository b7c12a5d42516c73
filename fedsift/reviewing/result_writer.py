"""Bring a run's result.json and report.html into line with its sites' files.

A deployed site's folder has a result.json of that site alone, and no report.html.
"""

from collections.abc import Collection, Sequence
from copy import deepcopy
from pathlib import Path

from fedsift.auditing.stages.beliefs import Grounds
from fedsift.auditing.stages.bounds import NoiseBound
from fedsift.reports.run_page.page import render_report
from fedsift.reviewing.site_review import SiteReview
from fedsift.reviewing.site_state import SiteState
from fedsift.store.audit_figures import (
    OPTIONAL_FIGURES,
    Figures,
    Totals,
    overall_figures,
    site_figures,
)
from fedsift.store.migrations import migrate_result
from fedsift.store.result_file import read_metrics, read_result
from fedsift.store.review_file import load_review
from fedsift.store.run_folder import RunFolder
from fedsift.store.site_folder import SiteFolder
from fedsift.store.site_run import write_site_result
from fedsift.store.written_file import load_written


class ResultWriter:
    """Rewrites a run's result from the totals that stand in each site's folder.

    So reviews of different sites, in different processes, all arrive at the same result.

    Args:
        home: The folder of the sites' journal. Unless it is a finished run's, nothing is written.
        sites: The sites under review.
    """

    def __init__(self, home: Path, sites: Sequence[SiteReview]) -> None:
        self._home = home
        self._sites = {site.name: site for site in sites}
        self._grounds = sites[0].stored.grounds
        self._totals_by_run: dict[str, Totals] = {}

    def is_current(self) -> bool:
        """Say whether result.json shows the sites' totals. The report is written before it."""
        return self._new_result() is None

    def write(self) -> None:
        """Write both files, if they are outdated. Call it under the lock on updates."""
        result = self._new_result()
        if result is None:
            return
        if "site" in result:
            write_site_result(self._home, result)
        else:
            report = render_report(result, read_metrics(self._home), self._home)
            RunFolder(self._home, []).write_result(result, report)

    def _new_result(self) -> Figures | None:
        """Return what result.json must hold, or None if it needs no change."""
        if not (self._home / "result.json").exists():
            return None
        stored = read_result(self._home, self._home)
        result = migrate_result(deepcopy(stored))
        # A site has no figures if it missed the audit, or if differential privacy forbids them.
        audited = [entry for entry in result["sites"] if "folder" in entry and "relabel" in entry]
        folders = {entry["name"]: SiteFolder(self._home / entry["folder"]) for entry in audited}
        records = {name: load_written(folder.written_path) for name, folder in folders.items()}
        if not any(records.values()):
            return None

        all_totals = []
        for entry in audited:
            name = entry["name"]
            record = records[name]
            totals = record.totals if record else None
            totals = totals or self._totals_of_run(name, folders[name])
            all_totals.append(totals)
            _update(entry, site_figures(totals, result["classes"]))
        _update(result, figures_over(all_totals, self._grounds))
        return None if result == stored else result

    def _totals_of_run(self, name: str, folder: SiteFolder) -> Totals:
        """Return the totals of a site whose files are still the run's."""
        if name in self._sites:
            return self._sites[name].run_state.totals
        if name not in self._totals_by_run:
            self._totals_by_run[name] = SiteState.of_run(load_review(folder.review_path)).totals
        return self._totals_by_run[name]


def figures_over(sites: Collection[Totals], grounds: Grounds) -> Figures:
    """Return `overall_figures` of some of a run's sites, given any one site's grounds."""
    are_all_sites = len(sites) == grounds.site_count
    return overall_figures(sites, grounds.overall if are_all_sites else NoiseBound())


def _update(entry: Figures, figures: Figures) -> None:
    for name in OPTIONAL_FIGURES:
        if name not in figures:
            entry.pop(name, None)
    entry.update(figures)
