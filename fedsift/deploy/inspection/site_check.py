"""``fedsift deploy check``: are a site's data and keys right, and can it reach the server?"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsift.config.sources import gather
from fedsift.core.errors import InputError, counted
from fedsift.deploy.folder.arguments import AnyPath, absolute
from fedsift.deploy.folder.certificates import days_until_expiry
from fedsift.deploy.folder.keys import NEXT_SITE_KEY, masking_keys, read_site_key
from fedsift.deploy.folder.manifest import Manifest, SiteEntry
from fedsift.deploy.inspection.check_report import CheckReport
from fedsift.deploy.inspection.connectivity import ROSTER_REMEDY, Connectivity, expiry_warning
from fedsift.deploy.inspection.start_check import require_data


@dataclass(frozen=True)
class CheckResult:
    """The result of `check`. Its text is what the command prints.

    Attributes:
        reports: One for each site of the folder, and a last one on the server.
    """

    reports: list[CheckReport]

    @property
    def problems(self) -> list[str]:
        """All that is surely wrong."""
        return [problem for report in self.reports for problem in report.problems]

    @property
    def doubts(self) -> list[str]:
        """All that is worth a look, though it may be right."""
        return [doubt for report in self.reports for doubt in report.doubts]

    def __str__(self) -> str:
        if self.problems:
            verdict = f"Mend {counted(len(self.problems), 'problem')}, and then check again."
        elif self.doubts:
            verdict = f"Nothing is surely wrong, but look at {counted(len(self.doubts), 'point')}."
        elif len(self.reports) == 1:  # That one is on the server.
            verdict = "No site is on this machine. Each runs this check in its own folder."
        else:
            verdict = "Nothing is wrong. A run will also compare the files with the other sites'."
        return "\n\n".join([*map(str, self.reports), verdict])


def check(folder: AnyPath) -> CheckResult:
    """Check the data and the keys of a folder's sites, and whether the server answers.

    Nothing is changed, and nothing of the data is sent.

    Args:
        folder: A site's folder. The server's checks the sites on its machine, by its run.toml.

    Raises:
        InputError: The folder has no valid deployment.toml, or the server's run.toml is invalid.
    """
    root = absolute(folder)
    manifest = Manifest.read(root)
    settings = gather(root / manifest.server.folder / "run.toml") if manifest.server else {}
    reports = [_check_site(root, site, settings) for site in manifest.sites]
    return CheckResult([*reports, _check_server(root, manifest)])


def _check_site(root: Path, site: SiteEntry, settings: dict[str, Any]) -> CheckReport:
    data = root / site.data
    try:
        require_data(data)
    except InputError as error:
        report = CheckReport(problems=[str(error)])
    else:
        from fedsift.deploy.inspection.data_check import check_data  # which loads PyTorch

        report = check_data(data, gather(settings, site.require))
    report.subject = f"Site {site.name}"
    try:
        _check_keys(root / site.folder, site, report)
    except InputError as error:
        report.problems.append(str(error))
    return report


def _check_keys(home: Path, site: SiteEntry, report: CheckReport) -> None:
    """Add the state of a site's keys to its report. Raise `InputError` if one is unreadable."""
    read_site_key(home / "keys")
    days = days_until_expiry(home / "keys")
    if days < 0:
        report.problems.append(expiry_warning(days))
    elif expiry_warning(days):
        report.doubts.append(expiry_warning(days))

    if (home / "keys" / NEXT_SITE_KEY).exists():
        report.doubts.append(
            f"The new key is not in use yet. Send the operator its .pub file. {ROSTER_REMEDY}"
        )
    if not (home / "keys/roster").exists():
        report.problems.append(f"keys/roster is missing, and masked runs need it. {ROSTER_REMEDY}")
        return
    key, roster = masking_keys(home)
    assert roster is not None
    if roster.get(site.name) == key.public_key():
        report.facts.append(
            f"The keys are in order. The roster has {counted(len(roster), 'site')}."
        )
    else:
        report.problems.append(f"keys/roster lacks this site's own key. {ROSTER_REMEDY}")


def _check_server(root: Path, manifest: Manifest) -> CheckReport:
    report = CheckReport("The server")
    connectivity = Connectivity.ask(root, manifest)
    if connectivity.connected is not None:
        report.facts.append(f"It answers at {connectivity.address}.")
        report.doubts += connectivity.roster_warnings()
    elif not connectivity.server_is_down:
        report.problems.append(connectivity.problem)
    elif manifest.server:
        report.facts.append("It is not running.")
    else:
        report.doubts.append(f"{connectivity.problem} A site that is started waits for it.")
    return report
