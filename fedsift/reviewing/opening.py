"""Find the audits in the folder that a user names, and read them."""

from collections.abc import Iterable
from pathlib import Path

from fedsift.core.errors import InputError, nearest, some
from fedsift.data.decisions.audit_cells import saved_copies
from fedsift.data.decisions.journal import review_home
from fedsift.reviewing.site_review import SiteReview
from fedsift.store.journal_file import JournalFile
from fedsift.store.site_folder import SiteFolder


def open_for_review(folder: Path, name: str | None) -> list[SiteReview]:
    """Open the site of this name, or all the folder's sites. They share one journal."""
    sites = open_sites(audited_folders(folder))
    names = [site.name for site in sites]
    if name is None:
        if len({site.journal for site in sites}) > 1:
            raise InputError(f"Each deployed site reviews its own rows. Add --site: {some(names)}.")
        return sites
    if name not in names:
        raise InputError(f"--site: {folder} has no site {name!r}. {nearest(name, names)}")
    return [sites[names.index(name)]]


def open_sites(folders: Iterable[SiteFolder]) -> list[SiteReview]:
    """Open each site's stored audit. Its decisions are read by `SiteReview.refresh`."""
    journals: dict[Path, JournalFile] = {}
    sites = []
    for folder in folders:
        home = review_home(folder.path)
        sites.append(SiteReview(folder, journals.setdefault(home, JournalFile(home))))
    return sites


def read_sites(folders: Iterable[SiteFolder]) -> list[SiteReview]:
    """Open the sites, with their decisions as they stand. Nothing is written."""
    sites = open_sites(folders)
    for site in sites:
        site.refresh()
    return sites


def audited_folders(folder: Path) -> list[SiteFolder]:
    """Return the audit in a folder itself, and those under its sites/.

    Raises:
        InputError: There is none, or one cannot be reviewed.
    """
    site_folders = []
    for candidate in [folder, *sorted(folder.glob("sites/*"))]:
        audited = candidate if _has_audit(candidate) else _latest_audited_run(candidate)
        if audited:
            site_folders.append(SiteFolder(audited.resolve()))
    if not site_folders:
        raise InputError(
            f"{folder} holds no audit: name a finished run. In a deployment, each site reviews its "
            "own, as the server has none."
        )
    if not all(site_folder.review_path.exists() for site_folder in site_folders):
        raise InputError(
            f"{folder} has no review.safetensors, which an audit of your own tables or images "
            "leaves. If it was one, by an earlier fedsift, run it again; data.decisions takes "
            "along what was decided."
        )
    return site_folders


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
