"""The SuperLink's control and fleet APIs, which Flower documents only through its CLI.

The CLI needs a config file in the user's home, bundles the code of a folder, and exits with 0
when a run fails. A deployment's services must do without all three.
"""

import hashlib
from pathlib import Path
from typing import Any

import tomli_w
from flwr.cli.build import build_fab_from_files
from flwr.proto import control_pb2 as api
from flwr.proto.fab_pb2 import Fab
from flwr.proto.message_pb2 import PullObjectResponse
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.supercore.control import ControlHttpClient

FLEET_PATH = "/v1/fleet/"  # all that a SuperNode calls
PULL, PUSHES, HEARTBEAT = "pull-messages", ("push-messages", "push-object"), "send-node-heartbeat"
NODE_HEADER = FLEET_HTTP_PUBLIC_KEY_HEADER  # which each of a node's calls carries
FLEET_CALLS = {
    *("register-node", "activate-node", "deactivate-node", "unregister-node"),
    *(HEARTBEAT, PULL, *PUSHES, "confirm-message-received", "get-run", "get-fab", "pull-object"),
}


def is_empty_pull(call: str, content: bytes) -> bool:
    """Say whether the fleet's answer means that what was asked for is not there yet."""
    if call == "pull-object":
        piece = PullObjectResponse.FromString(content)
        return piece.object_found and not piece.object_available
    return call == PULL and not content


class Control:
    """The control API, which only the server's own services can reach. It raises httpx's errors."""

    def __init__(self, link: str, keys: Path | None) -> None:
        authority = (keys / "ca.pem").read_bytes() if keys else None
        self._client = ControlHttpClient.from_server_address(link, not keys, authority, [])

    def close(self) -> None:
        self._client.close()

    def online_nodes(self) -> list[str]:
        """Return their names, which are empty without keys."""
        nodes = self._client.ListNodes(api.ListNodesRequest()).nodes_info
        return sorted(node.name for node in nodes if node.status == "online")

    def register(self, names: dict[bytes, str]) -> None:
        """Register those of the sites' public keys that the SuperLink does not know."""
        nodes = self._client.ListNodes(api.ListNodesRequest()).nodes_info
        for key in names.keys() - {node.public_key for node in nodes}:
            self._client.RegisterNode(api.RegisterNodeRequest(public_key=key, name=names[key]))

    def stop_runs(self) -> None:
        for run_id, run in self._client.ListRuns(api.ListRunsRequest()).run_dict.items():
            if run.status.status != "finished":
                self._client.StopRun(api.StopRunRequest(run_id=run_id))

    def start_run(self, project: dict[str, Any]) -> int:
        """Start the app of a pyproject.toml, as a bundle with no other file."""
        content, _ = build_fab_from_files({"pyproject.toml": tomli_w.dumps(project).encode()})
        bundle = Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
        return int(self._client.StartRun(api.StartRunRequest(fab=bundle)).run_id)

    def ending(self, run_id: int) -> tuple[str, str] | None:
        """Return "completed", "stopped" or "failed" and the details, once the run has ended."""
        status = self._client.ListRuns(api.ListRunsRequest(run_id=run_id)).run_dict[run_id].status
        return (status.sub_status, status.details) if status.status == "finished" else None

    def log(self, run_id: int) -> str:
        pieces = self._client.StreamLogs(api.StreamLogsRequest(run_id=run_id))
        return next((piece.log_output for piece in pieces), "")
