"""The definition of a deployment's services: their commands, folders, ports and order.

Docker Compose (`deploy.docker.compose`) and ``fedsift deploy up`` (`local`) both run what
`define_services` returns. They differ only in their `Platform`.

There are two networks. Sites are on ``sites``, the SuperLink and ``submit`` are on ``control``,
and only the gate is on both.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Protocol

from fedsift.deploy.folder.manifest import Manifest, ServerEntry, SiteEntry
from fedsift.deploy.services import demo

ENVIRONMENT = {
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_LOG_LEVEL": "WARNING",  # Otherwise the SuperLink logs every poll.
    "FLWR_TELEMETRY_ENABLED": "0",
    "PYTHONUNBUFFERED": "1",
}
SITE_FOLDER_TARGET = "/site"  # where a site's container finds the site's folder

_MAX_SLUG_LENGTH = 30


@dataclass(frozen=True)
class Mount:
    """A file or folder that a service needs.

    Attributes:
        source: Its path on the machine, absolute or relative to the manifest's folder.
        target: Its path in a container.
        writable: Whether the service may change it.
    """

    source: str
    target: str
    writable: bool = False


@dataclass(frozen=True)
class Service:
    """One process of a deployment.

    Attributes:
        name: Its name in the compose file, and in logs.
        command: The program and its arguments.
        networks: The compose networks that it is on.
        mounts: All that a container of it can see of the machine's files. The container runs as
            the owner of the first.
        port: The service counts as healthy once this is open. Only ``submit`` has none, and it
            is the only service that ends by itself.
        depends_on: The services that must be healthy before it starts.
        gpu: Whether a container of it asks for the machine's GPUs.
    """

    name: str
    command: list[str]
    networks: list[str]
    mounts: list[Mount]
    port: int | None = None
    depends_on: Sequence[str] = ()
    gpu: bool = False


class Platform(Protocol):
    """The paths and addresses, which differ between containers and local processes."""

    def path(self, mount: Mount) -> str:
        """Return the path at which a service finds a mounted file or folder."""

    def port(self, service: str) -> int:
        """Return the port on which a service listens. It is the same at every call."""

    def host(self, service: str) -> str:
        """Return the host name by which other services reach a service."""

    def interface(self, service: str) -> str:
        """Return the address on which a service listens."""


def define_services(
    manifest: Manifest, platform: Platform, submit_arguments: Sequence[str]
) -> list[Service]:
    """Return the services that a manifest starts: its sites, and the server's three if it has one.

    Args:
        manifest: That of a whole deployment, or of one site's folder.
        platform: Where the services will run.
        submit_arguments: More settings and options for ``fedsift deploy submit``.
    """
    sites = [_site(manifest, platform, number, site) for number, site in enumerate(manifest.sites)]
    if not manifest.server:
        return sites
    mounts = _ServerMounts(manifest.server, manifest.demo)
    return [
        _superlink(mounts, platform, manifest.server.gpu),
        _gate(mounts, platform),
        *sites,
        _submit(mounts, platform, submit_arguments),
    ]


class _ServerMounts:
    """The server's files. The demo has only runs/: no keys, no run.toml and no other files."""

    def __init__(self, server: ServerEntry, is_demo: bool) -> None:
        self.runs = Mount(f"{server.folder}/runs", "/server/runs", writable=True)
        self.keys: Mount | None = None
        self.folder: Mount | None = None  # which has run.toml
        self.by_setting: dict[str, Mount] = {}  # the files that settings name
        self.is_demo = is_demo
        if is_demo:
            return
        self.keys = Mount(f"{server.folder}/keys", "/server/keys")
        self.folder = Mount(server.folder, "/server")
        for key, path in server.files.items():
            self.by_setting[key] = Mount(path, f"/files/{key}/{PurePath(path).name}")

    @property
    def secrets(self) -> list[Mount]:
        return [self.keys] if self.keys else []


def _superlink(mounts: _ServerMounts, platform: Platform, gpu: bool) -> Service:
    """Define the SuperLink. It runs the ServerApp, so it needs the files that the run reads."""
    command = ["fedsift", "deploy", "superlink", *_listening_options("superlink", platform)]
    command.append(_security_option(mounts, platform))
    run_files = [mounts.folder, *mounts.by_setting.values()] if mounts.folder else []
    return Service(
        "superlink",
        command,
        networks=["control"],
        mounts=[*mounts.secrets, mounts.runs, *run_files],
        port=platform.port("superlink"),
        gpu=gpu,
    )


def _gate(mounts: _ServerMounts, platform: Platform) -> Service:
    command = ["fedsift", "deploy", "gate"]
    command += _listening_options("gate", platform)
    command += _link_options(mounts, platform)
    return Service(
        "gate",
        command,
        networks=["control", "sites"],
        mounts=mounts.secrets,
        port=platform.port("gate"),
        depends_on=["superlink"],
    )


def _submit(mounts: _ServerMounts, platform: Platform, arguments: Sequence[str]) -> Service:
    """Define the service that starts the run. It names the run's files, but does not read them."""
    command = ["fedsift", "deploy", "submit", *_link_options(mounts, platform)]
    command.append(f"--runs={platform.path(mounts.runs)}")
    if mounts.is_demo:
        command += demo.SETTINGS
    if mounts.folder:
        command.append(f"config={platform.path(mounts.folder)}/run.toml")
    command += [f"{key}={platform.path(mount)}" for key, mount in mounts.by_setting.items()]
    command += arguments
    read_only_runs = Mount(mounts.runs.source, mounts.runs.target)
    return Service(
        "submit",
        command,
        networks=["control"],
        mounts=[*mounts.secrets, read_only_runs],
        depends_on=["superlink"],
    )


def _listening_options(service: str, platform: Platform) -> list[str]:
    return [f"--host={platform.interface(service)}", f"--port={platform.port(service)}"]


def _link_options(mounts: _ServerMounts, platform: Platform) -> list[str]:
    """Return the options by which one of the server's services reaches the SuperLink."""
    return [f"--link={_address('superlink', platform)}", _security_option(mounts, platform)]


def _security_option(mounts: _ServerMounts, platform: Platform) -> str:
    return f"--keys={platform.path(mounts.keys)}" if mounts.keys else "--insecure"


def _address(service: str, platform: Platform) -> str:
    return f"{platform.host(service)}:{platform.port(service)}"


def _site(manifest: Manifest, platform: Platform, number: int, site: SiteEntry) -> Service:
    name = _site_service_name(number, site.name)
    folder = Mount(site.folder, SITE_FOLDER_TARGET, writable=True)
    if manifest.demo:  # whose sites write their own data
        data = Mount(site.data, "/data", writable=True)
        security = ["--insecure", "--demo"]
    else:
        data = Mount(site.data, f"/data/{PurePath(site.data).name}")
        security = [f"--keys={platform.path(folder)}/keys"]

    if manifest.server:
        gate_address = _address("gate", platform)
        depends_on = ["gate"]
    else:
        gate_address = f"{manifest.host}:{manifest.port}"
        depends_on = []

    command = ["fedsift", "deploy", "site"]
    command += [
        f"--name={site.name}",
        f"--gate={gate_address}",
        f"--data={platform.path(data)}",
        f"--folder={platform.path(folder)}",
        f"--port={platform.port(name)}",
    ]
    command += [f"--require={key}={_setting_text(value)}" for key, value in site.require.items()]
    command += [f"--allow={reference}" for reference in site.allow]
    command += security
    return Service(
        name,
        command,
        networks=["sites"],
        mounts=[folder, data],
        port=platform.port(name),
        depends_on=depends_on,
        gpu=site.gpu,
    )


def _site_service_name(number: int, site_name: str) -> str:
    """Return a name that Compose accepts, such as ``site-0-st-mary``. The number is unique."""
    numbered = f"site-{number}"
    slug = re.sub("[^a-z0-9]+", "-", site_name.lower())[:_MAX_SLUG_LENGTH].strip("-")
    if site_name == numbered or not slug:
        return numbered
    return f"{numbered}-{slug}"


def _setting_text(value: object) -> str:
    """Write a setting's value as the command line takes it."""
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
