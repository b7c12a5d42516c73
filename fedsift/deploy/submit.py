"""Submit the run, follow it, resume it when the server dies, and end with its true status."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from fedsift.core.errors import InputError, RunError, raise_if_tagged, some
from fedsift.reports.summary import headline, round_line
from fedsift.runtime.internals.superlink import Control
from fedsift.store.result_file import read_metrics, read_result

MOST_DEATHS = 5  # of the server in a row, without a round between them
_LINK_SECONDS = 300


def submit(control: Control, settings: dict[str, Any], out: Path, resume: bool) -> None:
    follower, deaths = _Follower(control, out), 0
    while True:
        rounds = follower.rounds
        _await_link(control)
        try:
            death = follower.follow(_start(control, settings | {"out": str(out), "resume": resume}))
        except httpx.HTTPError:  # it is down, or has restarted and forgotten the run
            death = "the SuperLink has gone"
        if not death:
            break
        resume, deaths = True, 1 if follower.rounds > rounds else deaths + 1
        if deaths == MOST_DEATHS:
            raise RunError(f"The server died {deaths} times in a row: {death}")
        print(f"Resuming, as {death}.")
    result = read_result(out, out)
    for note in result["notes"]:
        print(f"Note: {note}")
    for name, value in headline(result):
        print(f"{name:16}{value}")
    print(f"{'Report':16}{out / 'report.html'}")
    print(f"{'Audits':16}runs/{out.name}/audit.csv, in each site's folder")


def _await_link(control: Control) -> None:
    deadline = time.monotonic() + _LINK_SECONDS
    while True:
        try:
            control.online_nodes()
            return
        except httpx.HTTPError as error:
            if time.monotonic() > deadline:
                raise RunError(f"The SuperLink cannot be reached: {error}") from None
            time.sleep(0.5)


def _start(control: Control, settings: dict[str, Any]) -> int:
    """The bundle holds no code. It names the apps of the fedsift that is installed."""
    control.stop_runs()  # whose submitter has died
    components = {"serverapp": "fedsift.apps:server_app", "clientapp": "fedsift.apps:client_app"}
    app = {"publisher": "fedsift", "components": components, "config": settings}
    project = {"project": {"name": "fedsift", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    return control.start_run(project)


class _Follower:
    """Prints the rounds as the run folder gets them, and the sites as they come and go."""

    def __init__(self, control: Control, out: Path) -> None:
        self._control, self._out = control, out
        self._nodes = ""
        self.rounds = len(self._lines())

    def follow(self, run_id: int) -> str:
        """Wait for the run's end. If the server died, return how."""
        while not (ending := self._control.ending(run_id)):
            self._show()
            time.sleep(0.5)
        self._show()
        status, details = ending
        if status == "completed":
            return ""
        raise_if_tagged(details)
        if status == "stopped":
            raise RunError("The run was stopped.")
        if "exception" not in details:
            return f"the ServerApp has gone ({details})"
        print(self._control.log(run_id))
        raise RunError(details)

    def _show(self) -> None:
        online = self._control.online_nodes()
        shown = f"Connected: {some(online, 20) if all(online) else len(online)}"
        if online and shown != self._nodes:
            print(shown)
        self._nodes, lines = shown, self._lines()
        for line in lines[self.rounds :]:
            print(round_line(line))
            for site, reason in line.get("failed", {}).items():
                print(f"  {site}: {reason}")
        self.rounds = len(lines)

    def _lines(self) -> list[dict[str, Any]]:
        with suppress(InputError):
            return read_metrics(self._out)
        return []
