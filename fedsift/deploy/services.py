"""The services of a deployment. Docker Compose and ``fedsift deploy up`` both run these."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Protocol

from fedsift.deploy import demo
from fedsift.deploy.manifest import Manifest, ServerEntry, SiteEntry

ENVIRONMENT = {
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_LOG_LEVEL": "WARNING",  # else the SuperLink logs every poll
    "FLWR_TELEMETRY_ENABLED": "0",
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class Mount:
    source: str  # from the manifest's folder
    target: str  # in a container
    writable: bool = False


@dataclass(frozen=True)
class Service:
    name: str
    command: list[str]
    networks: list[str]
    mounts: list[Mount]
    port: int | None = None  # it is healthy once this is open; the one without a port ends
    after: Sequence[str] = ()  # the services that must be healthy first


class Place(Protocol):
    """What differs between containers and local processes."""

    def path(self, mount: Mount) -> str: ...

    def port(self, service: str) -> int: ...

    def host(self, service: str) -> str:
        """Return the name by which other services reach it."""

    def interface(self, service: str) -> str:
        """Return the address on which it listens."""


def services(manifest: Manifest, place: Place, words: Sequence[str]) -> list[Service]:
    """``words`` are more arguments for the service that submits the run."""
    sites = [_site(manifest, place, number, site) for number, site in enumerate(manifest.sites)]
    if not manifest.server:
        return sites
    link, gate, submit = _server(manifest, manifest.server, place, words)
    return [link, gate, *sites, submit]


def _server(
    manifest: Manifest, server: ServerEntry, place: Place, words: Sequence[str]
) -> tuple[Service, Service, Service]:
    runs = Mount(f"{server.folder}/runs", "/server/runs", writable=True)
    keys = Mount(f"{server.folder}/keys", "/server/keys")
    config = Mount(f"{server.folder}/run.toml", "/server/run.toml")
    files = {k: Mount(p, f"/files/{k}/{PurePath(p).name}") for k, p in server.files.items()}
    key_folder, port = place.path(keys), place.port("superlink")
    if manifest.demo:
        secrets, read, security, tls = [], [], ["--insecure"], ["--insecure"]
        settings = list(demo.SETTINGS)
    else:
        secrets, read, security = [keys], [config, *files.values()], [f"--keys={key_folder}"]
        tls = [
            f"--ssl-ca-certfile={key_folder}/ca.pem",
            f"--ssl-certfile={key_folder}/server.pem",
            f"--ssl-keyfile={key_folder}/server.key",
            "--enable-supernode-auth",
        ]
        settings = [f"config={place.path(config)}"]
        settings += [f"{key}={place.path(mount)}" for key, mount in files.items()]
    link = [f"--link={place.host('superlink')}:{port}", *security]
    listen = [f"--host={place.interface('superlink')}", f"--port={port}"]
    superlink = ["flower-superlink", *listen, *tls, "--disable-runtime-dependency-installation"]
    public = [f"--host={place.interface('gate')}", f"--port={place.port('gate')}"]
    gate = ["fedsift", "deploy", "gate", *public, *link]
    submit = ["fedsift", "deploy", "submit", *link, f"--runs={place.path(runs)}", *settings, *words]
    read_only_runs = Mount(runs.source, runs.target)
    return (
        Service("superlink", superlink, ["control"], [runs, *secrets, *read], port),
        Service("gate", gate, ["control", "sites"], secrets, place.port("gate"), ["superlink"]),
        Service("submit", submit, ["control"], [read_only_runs, *secrets], after=["superlink"]),
    )


def _site(manifest: Manifest, place: Place, number: int, site: SiteEntry) -> Service:
    name = f"site-{number}"
    if site.name != name and (slug := re.sub("[^a-z0-9]+", "-", site.name.lower())[:30].strip("-")):
        name += f"-{slug}"
    folder = Mount(site.folder, "/site", writable=True)
    target = "/data" if manifest.demo else f"/data/{PurePath(site.data).name}"
    data = Mount(site.data, target, writable=manifest.demo)
    gate = f"{manifest.host}:{manifest.port}"
    if manifest.server:
        gate = f"{place.host('gate')}:{place.port('gate')}"
    command = [
        *("fedsift", "deploy", "site", f"--name={site.name}", f"--gate={gate}"),
        *(f"--data={place.path(data)}", f"--folder={place.path(folder)}"),
        f"--port={place.port(name)}",
        *(f"--require={key}={_word(value)}" for key, value in site.require.items()),
        *(f"--allow={name}" for name in site.allow),
        *(["--insecure", "--demo"] if manifest.demo else [f"--keys={place.path(folder)}/keys"]),
    ]
    after = ["gate"] if manifest.server else []
    return Service(name, command, ["sites"], [data, folder], place.port(name), after)


def _word(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
