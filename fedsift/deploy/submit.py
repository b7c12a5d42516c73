"""Submit the run, follow it, resume it when the server dies, and end with its true status."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import tomli_w
from flwr.cli.build import build_fab_from_files
from flwr.proto.control_pb2 import (
    ListNodesRequest,
    ListRunsRequest,
    StartRunRequest,
    StopRunRequest,
    StreamLogsRequest,
)
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.control import ControlHttpClient

from fedsift.errors import InputError, RunError, raise_if_tagged, some
from fedsift.store.result_file import read_metrics, read_result
from fedsift.store.summary import headline, round_line

MOST_DEATHS = 5  # of the server in a row, without a round between them
_LINK_SECONDS = 300


def submit(control: ControlHttpClient, settings: dict[str, Any], out: Path, resume: bool) -> None:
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


def _await_link(control: ControlHttpClient) -> None:
    deadline = time.monotonic() + _LINK_SECONDS
    while True:
        try:
            control.ListNodes(ListNodesRequest())
            return
        except httpx.HTTPError as error:
            if time.monotonic() > deadline:
                raise RunError(f"The SuperLink cannot be reached: {error}") from None
            time.sleep(0.5)


def _start(control: ControlHttpClient, settings: dict[str, Any]) -> int:
    """The bundle holds no code. It names the apps of the fedsift that is installed."""
    for run_id, run in control.ListRuns(ListRunsRequest()).run_dict.items():
        if run.status.status != "finished":  # its submitter has died
            control.StopRun(StopRunRequest(run_id=run_id))
    components = {"serverapp": "fedsift.apps:server_app", "clientapp": "fedsift.apps:client_app"}
    app = {"publisher": "fedsift", "components": components, "config": settings}
    project = {"project": {"name": "fedsift", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    content, _ = build_fab_from_files({"pyproject.toml": tomli_w.dumps(project).encode()})
    bundle = Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
    return int(control.StartRun(StartRunRequest(fab=bundle)).run_id)


class _Follower:
    """Prints the rounds as the run folder gets them, and the sites as they come and go."""

    def __init__(self, control: ControlHttpClient, out: Path) -> None:
        self._control, self._out = control, out
        self._nodes = ""
        self.rounds = len(self._lines())

    def follow(self, run_id: int) -> str:
        """Wait for the run's end. If the server died, return how."""
        while True:
            status = self._control.ListRuns(ListRunsRequest(run_id=run_id)).run_dict[run_id].status
            self._show()
            if status.status == "finished":
                break
            time.sleep(0.5)
        if status.sub_status == "completed":
            return ""
        raise_if_tagged(status.details)
        if status.sub_status == "stopped":
            raise RunError("The run was stopped.")
        if "exception" not in status.details:
            return f"the ServerApp has gone ({status.details})"
        for logs in self._control.StreamLogs(StreamLogsRequest(run_id=run_id)):
            print(logs.log_output)
            break
        raise RunError(status.details)

    def _show(self) -> None:
        nodes = self._control.ListNodes(ListNodesRequest()).nodes_info
        online = sorted(node.name for node in nodes if node.status == "online")
        told = f"Connected: {some(online, 20) if all(online) else len(online)}"
        if online and told != self._nodes:
            print(told)
        self._nodes, lines = told, self._lines()
        for line in lines[self.rounds :]:
            print(
                round_line(line), *(f"\n  {s}: {why}" for s, why in line.get("failed", {}).items())
            )
        self.rounds = len(lines)

    def _lines(self) -> list[dict[str, Any]]:
        with suppress(InputError):
            return read_metrics(self._out)
        return []
