"""The SuperLink's control API, which only the server's own services can reach."""

from pathlib import Path

from flwr.supercore.control import ControlHttpClient


def control_client(link: str, keys: Path | None) -> ControlHttpClient:
    authority = (keys / "ca.pem").read_bytes() if keys else None
    return ControlHttpClient.from_server_address(link, not keys, authority, [])
