"""``fedsift deploy status``: who is connected, and how far the latest run is.

The gate says who is connected, and the `progress_file` says the rest. This module loads no PyTorch.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedsift.core.errors import InputError, counted, some
from fedsift.deploy.folder.arguments import AnyPath, absolute
from fedsift.deploy.folder.certificates import days_until_expiry
from fedsift.deploy.folder.manifest import Manifest
from fedsift.deploy.folder.progress_file import RunProgress, Stage
from fedsift.deploy.inspection.connectivity import Connectivity, expiry_warning, home_of
from fedsift.deploy.inspection.start_check import require_data

_MAX_NAMES = 20
_SECONDS_IN = {"day": 86_400, "hour": 3600, "minute": 60}


@dataclass(frozen=True)
class Status:
    """The result of `status`. Its text is what the command prints.

    Attributes:
        site: The name of the site that asked, or None at the server.
        connectivity: Who is connected, or why that is not known.
        progress: How far the latest run is, or None if there has been none.
        warnings: What needs attention, each with its remedy.
    """

    site: str | None
    connectivity: Connectivity
    progress: RunProgress | None
    warnings: list[str]

    def __str__(self) -> str:
        lines = [*self._connection_lines(), self._run_line()]
        lines += [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join(lines)

    def _connection_lines(self) -> list[str]:
        connectivity = self.connectivity
        connected = connectivity.connected
        if connected is None:
            lines = [connectivity.problem]
            if connectivity.members:
                lines.append(f"Sites: {some(connectivity.members, _MAX_NAMES)}.")
            return lines

        lines = [f"The server answers at {connectivity.address}."]
        if self.site in connected:
            lines.append(f"This site, {self.site}, is connected.")
        elif self.site:
            lines.append(f"This site, {self.site}, is not connected. Start it, or read its log.")
        lines.append(f"Connected ({len(connected)}): {some(connected, _MAX_NAMES) or 'no site'}.")
        absent = connectivity.absent
        if absent:
            lines.append(f"Not connected ({len(absent)}): {some(absent, _MAX_NAMES)}.")
        return lines

    def _run_line(self) -> str:
        progress = self.progress
        if not progress:
            return "No run has reached this site yet." if self.site else "No run has started yet."
        start = f"Run {progress.run}:"
        time = _time_and_age(progress.since)
        position = f" in {_round_of(progress)}" if progress.round else ""
        if progress.stage == "finished":
            return f"{start} finished at {time}."
        if progress.stage == "stopped":
            return f"{start} stopped{position} at {time}. The server can resume it."
        if progress.stage == "failed":
            place = " at this site" if self.site else ""
            return f"{start} failed{place}{position} at {time}: {progress.reason}"

        activity = self._activity(progress)
        if self.site:  # A site is not told when a run fails elsewhere.
            return (
                f"{start} {activity}, as of its last message at {_time_and_age(progress.updated)}."
            )
        line = f"{start} {activity}, since {time}."
        if progress.awaited:
            return f"{line} {progress.describe_wait()}"
        if progress.stage != "opening" and self._absent_from(progress):
            return f"{line} It waits up to two minutes for the reply of a site that has vanished."
        return line

    def _absent_from(self, progress: RunProgress) -> list[str]:
        """Return the run's sites that are known not to be connected."""
        connected = self.connectivity.connected
        if connected is None:
            return []
        return [name for name in progress.sites if name not in connected]

    def _activity(self, progress: RunProgress) -> str:
        absent = self._absent_from(progress)
        if progress.stage == "opening":
            return f"waiting for {some(absent, _MAX_NAMES)}" if absent else "opening"
        is_in_round = progress.stage == "training" and progress.round
        activity = _round_of(progress) if is_in_round else progress.stage
        return f"{activity}, without {some(absent, _MAX_NAMES)}" if absent else activity


def status(folder: AnyPath) -> Status:
    """Say who is connected, and how far the latest run is. A server that is down is no error.

    Args:
        folder: The deployment's folder at the server, or a site's folder.

    Raises:
        InputError: The folder has no valid deployment.toml.
    """
    root = absolute(folder)
    manifest = Manifest.read(root)
    home = home_of(root, manifest)
    connectivity = Connectivity.ask(root, manifest)
    progress = RunProgress.read(home / "runs") or _progress_of_newest_folder(home / "runs")
    warnings = _file_warnings(root, manifest)
    if not manifest.server:
        warnings += connectivity.roster_warnings()
        return Status(manifest.sites[0].name, connectivity, progress, warnings)

    if progress and not progress.has_ended:
        was_killed = not progress.is_alive or connectivity.server_is_down  # and could not say so
        if was_killed:
            progress = progress.model_copy(update={"stage": "stopped", "since": progress.updated})
    return Status(None, connectivity, progress, warnings)


def _progress_of_newest_folder(runs: Path) -> RunProgress | None:
    """Tell how a run without a progress file has ended, such as one of an earlier release."""
    starts = list(runs.glob("*/start.json"))
    if not starts:
        return None
    run = max(starts, key=lambda start: start.stat().st_mtime).parent
    is_finished = (run / "result.json").exists() or (run / "audit.csv").exists()
    stage: Stage = "finished" if is_finished else "stopped"
    changed = datetime.fromtimestamp(run.stat().st_mtime, UTC)
    return RunProgress(run=run.name, stage=stage, since=changed)


def _file_warnings(root: Path, manifest: Manifest) -> list[str]:
    """Return warnings on the certificate, and on sites that cannot start for lack of data."""
    warnings = []
    try:
        warnings.append(expiry_warning(days_until_expiry(home_of(root, manifest) / "keys")))
    except InputError as error:
        warnings.append(str(error))
    for site in manifest.sites:
        try:
            require_data(root / site.data)
        except InputError as error:
            warnings.append(f"{site.name} cannot start: {error}")
    return [warning for warning in warnings if warning]


def _round_of(progress: RunProgress) -> str:
    total = f" of {progress.rounds}" if progress.rounds else ""
    return f"round {progress.round}{total}"


def _time_and_age(time: datetime) -> str:
    """Return a time as in "2027-01-04 14:05 CET (3 minutes ago)"."""
    local_time = f"{time.astimezone():%Y-%m-%d %H:%M %Z}"
    seconds = max(0, int((datetime.now(UTC) - time).total_seconds()))
    for unit, length in _SECONDS_IN.items():
        if seconds >= 2 * length:
            return f"{local_time} ({counted(seconds // length, unit)} ago)"
    return f"{local_time} ({counted(seconds, 'second')} ago)"
