"""The SuperLink's control and fleet APIs, which Flower documents only through its CLI.

The control API starts runs and registers nodes. The fleet API is all that a SuperNode calls.

The CLI needs a config file in the user's home, bundles the code of a folder, and exits with 0
when a run fails. A deployment's services must do without all three.
"""

import hashlib
from pathlib import Path
from typing import Any

import tomli_w
from flwr.cli.build import build_fab_from_files
from flwr.proto import control_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.proto.message_pb2 import PullObjectResponse
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.supercore.control import ControlHttpClient

FLEET_PATH = "/v1/fleet/"
NODE_HEADER = FLEET_HTTP_PUBLIC_KEY_HEADER  # Each of a node's calls has its public key here.

# The fleet's calls, by the last part of their paths. An "object" is one piece of a message.
ACTIVATE = "activate-node"
HEARTBEAT = "send-node-heartbeat"
PULL = "pull-messages"
PULL_OBJECT = "pull-object"
PUSHES = ("push-messages", "push-object")
FLEET_CALLS = {
    "register-node",
    ACTIVATE,
    "deactivate-node",
    "unregister-node",
    HEARTBEAT,
    PULL,
    PULL_OBJECT,
    *PUSHES,
    "confirm-message-received",
    "get-run",
    "get-fab",
}


def is_empty_pull(call: str, content: bytes) -> bool:
    """Say whether the response to a fleet call means that what it asks for is not there yet."""
    if call == PULL_OBJECT:
        piece = PullObjectResponse.FromString(content)
        return piece.object_found and not piece.object_available
    return call == PULL and not content


class ControlClient:
    """A client of the control API, which only the server's own services can reach.

    Its methods raise `httpx.HTTPError` if the SuperLink is down or refuses.

    Args:
        link: The SuperLink's address, as HOST:PORT.
        keys: The server's keys/ folder, or None to connect without TLS.
    """

    def __init__(self, link: str, keys: Path | None) -> None:
        authority = (keys / "ca.pem").read_bytes() if keys else None
        insecure = not keys
        self._client = ControlHttpClient.from_server_address(link, insecure, authority, [])

    def close(self) -> None:
        """Close the connection."""
        self._client.close()

    def online_nodes(self) -> list[str]:
        """Return the sorted names of the connected nodes. Without keys, each name is empty."""
        nodes = self._client.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        return sorted(node.name for node in nodes if node.status == "online")

    def register(self, names: dict[bytes, str]) -> None:
        """Register the sites that the SuperLink does not know, from their names by public key."""
        nodes = self._client.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        known_keys = {node.public_key for node in nodes}
        for key in names.keys() - known_keys:
            request = control_pb2.RegisterNodeRequest(public_key=key, name=names[key])
            self._client.RegisterNode(request)

    def stop_runs(self) -> None:
        """Stop every run that has not finished."""
        runs = self._client.ListRuns(control_pb2.ListRunsRequest()).run_dict
        for run_id, run in runs.items():
            if run.status.status != "finished":
                self._client.StopRun(control_pb2.StopRunRequest(run_id=run_id))

    def start_run(self, project: dict[str, Any]) -> int:
        """Start the app of a pyproject.toml, bundled with no other file. Return the run's id."""
        content, _ = build_fab_from_files({"pyproject.toml": tomli_w.dumps(project).encode()})
        bundle = Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
        response = self._client.StartRun(control_pb2.StartRunRequest(fab=bundle))
        return int(response.run_id)

    def run_outcome(self, run_id: int) -> tuple[str, str] | None:
        """Return "completed", "stopped" or "failed" with the details, or None while it runs."""
        runs = self._client.ListRuns(control_pb2.ListRunsRequest(run_id=run_id)).run_dict
        status = runs[run_id].status
        if status.status != "finished":
            return None
        return status.sub_status, status.details

    def run_log(self, run_id: int) -> str:
        """Return what the ServerApp of a finished run has logged."""
        chunks = self._client.StreamLogs(control_pb2.StreamLogsRequest(run_id=run_id))
        return next((chunk.log_output for chunk in chunks), "")
