"""Submit a run, follow it, resume it when the server dies, and end with its true status."""

import time
from pathlib import Path
from typing import Any

import httpx

from fedsift.console.bar import plain_console
from fedsift.console.closing import print_summary
from fedsift.core.errors import InputError, RunError, raise_if_tagged, some
from fedsift.deploy.folder.progress_file import RunProgress
from fedsift.reports.summary import round_line
from fedsift.runtime.internals.control import ControlClient
from fedsift.store.migrations import migrate_result
from fedsift.store.result_file import read_metrics, read_result

MAX_CRASHES = 5  # of the server in a row, without a round between them

_SUPERLINK_TIMEOUT_SECONDS = 300
_POLL_SECONDS = 0.2
_MAX_SITES_NAMED = 20


def submit(control: ControlClient, settings: dict[str, Any], out: Path, resume: bool) -> None:
    """Run on a SuperLink to the end, printing the progress and then a summary.

    Args:
        control: The connection to the SuperLink.
        settings: The run's settings, by their dotted keys.
        out: The run's folder. The ServerApp writes it, and this process reads it.
        resume: Whether to go on from a checkpoint in that folder. After a crash, it always does.

    Raises:
        InputError: If the run refuses its settings or its data.
        RunError: If the run fails or is stopped, or the server keeps crashing.
    """
    monitor = _RunMonitor(control, out)
    crashes = 0
    while True:
        rounds_before = monitor.rounds_shown
        _wait_for_superlink(control)
        try:
            run_id = _start_run(control, settings | {"out": str(out), "resume": resume})
            crash = monitor.follow(run_id)
        except httpx.HTTPError:  # It is down, or has restarted and forgotten the run.
            crash = "the SuperLink has gone"
        if crash is None:
            break

        if monitor.rounds_shown > rounds_before:
            crashes = 0
        crashes += 1
        if crashes == MAX_CRASHES:
            raise RunError(f"The server died {crashes} times in a row: {crash}")
        print(f"Resuming, as {crash}.")
        resume = True
    _print_summary(out)


def _wait_for_superlink(control: ControlClient) -> None:
    deadline = time.monotonic() + _SUPERLINK_TIMEOUT_SECONDS
    while True:
        try:
            control.online_nodes()
            return
        except httpx.HTTPError as error:
            if time.monotonic() > deadline:
                raise RunError(f"The SuperLink cannot be reached: {error}") from None
            time.sleep(_POLL_SECONDS)


def _start_run(control: ControlClient, settings: dict[str, Any]) -> int:
    """Start a run and return its id. Its bundle holds no code, and names the installed apps."""
    control.stop_runs()  # Any that is still going has lost its submitter.
    app = {
        "publisher": "fedsift",
        "components": {
            "serverapp": "fedsift.apps:server_app",
            "clientapp": "fedsift.apps:client_app",
        },
        "config": settings,
    }
    project = {"project": {"name": "fedsift", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    return control.start_run(project)


def _print_summary(out: Path) -> None:
    result = migrate_result(read_result(out, out))
    for note in result["notes"]:
        print(f"Note: {note}")
    print_summary(plain_console(), result, out)


class _RunMonitor:
    """Prints the rounds as the run folder gets them, and the sites as they come and go."""

    def __init__(self, control: ControlClient, out: Path) -> None:
        self._control = control
        self._out = out
        self._seen_nodes_line = ""
        self._shown_nodes_line = ""
        self._shown_wait = ""
        self._earlier_progress = RunProgress.read(out.parent)
        self.rounds_shown = len(self._read_rounds())  # A resumed run's are not printed again.

    def follow(self, run_id: int) -> str | None:
        """Wait for a run's end. Return None if it completed, or how the server crashed.

        An error of the run itself is raised, as resuming would only repeat it.
        """
        while True:
            outcome = self._control.run_outcome(run_id)
            progress = self._read_progress()
            self._print_connected_sites(progress.sites if progress else [])
            self._print_new_rounds()
            self._print_wait(progress.describe_wait() if progress else "")
            if outcome:
                break
            time.sleep(_POLL_SECONDS)

        status, details = outcome
        if status == "completed":
            return None
        raise_if_tagged(details)
        if status == "stopped":
            raise RunError("The run was stopped.")
        if "exception" not in details:
            return f"the ServerApp has gone ({details})"
        print(self._control.run_log(run_id))
        raise RunError(details)

    def _read_progress(self) -> RunProgress | None:
        """Return the ServerApp's record of the run. Only it reads run.toml, and knows the sites."""
        progress = RunProgress.read(self._out.parent)
        return None if progress == self._earlier_progress else progress

    def _print_wait(self, wait: str) -> None:
        if wait and wait != self._shown_wait:
            print(wait)
        self._shown_wait = wait

    def _print_connected_sites(self, run_sites: list[str]) -> None:
        line = self._connected_line(run_sites)
        is_settled = line == self._seen_nodes_line  # Many sites take a while to connect.
        self._seen_nodes_line = line
        if line and is_settled and line != self._shown_nodes_line:
            print(line)
            self._shown_nodes_line = line

    def _connected_line(self, run_sites: list[str]) -> str:
        """Return who is connected and which of the run's sites is not, or "" if there is nobody."""
        names = self._control.online_nodes()
        if not all(names):  # Nodes without keys have no names, and are only counted.
            return f"Connected: {len(names)}"
        absent = [site for site in run_sites if site not in names]
        groups = {"Connected": names, "Not connected": absent}
        return ". ".join(
            f"{title}: {some(sites, _MAX_SITES_NAMED)}" for title, sites in groups.items() if sites
        )

    def _print_new_rounds(self) -> None:
        rounds = self._read_rounds()
        for metrics in rounds[self.rounds_shown :]:
            print(round_line(metrics))
            for site, reason in metrics.get("failed", {}).items():
                print(f"  {site}: {reason}")
        self.rounds_shown = len(rounds)

    def _read_rounds(self) -> list[dict[str, Any]]:
        try:
            return read_metrics(self._out)
        except InputError:  # There is no metrics.jsonl before the first round.
            return []
