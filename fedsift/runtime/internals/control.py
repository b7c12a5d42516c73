"""The SuperLink's control API, which starts runs and registers nodes.

Flower documents it only through its CLI. That needs a config file in the user's home, bundles the
code of a folder, and exits with 0 when a run fails. A deployment must do without all three.
"""

import hashlib
from pathlib import Path
from typing import Any

import tomli_w
from flwr.cli.build import build_fab_from_files
from flwr.proto import control_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.control import ControlHttpClient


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

    def node_of(self, public_key: bytes) -> int | None:
        """Return the id of the node that has this key, or None if the key is not registered."""
        nodes = self._client.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        return next((node.node_id for node in nodes if node.public_key == public_key), None)

    def register(self, public_key: bytes, name: str) -> None:
        """Register a node under its key, which must be new to the SuperLink."""
        self._client.RegisterNode(control_pb2.RegisterNodeRequest(public_key=public_key, name=name))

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
