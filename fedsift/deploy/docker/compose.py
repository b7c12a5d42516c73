"""Write a deployment's services as a Docker Compose file.

Beside the services of `deploy.services.definition`, the file has two kinds of container of its own:

- A copier for each single file that a service reads, so that edits arrive. See `file_copy`.
- In a site's own file, ``fedsift`` and ``review``, which run commands for a user without Python.
"""

import os
import posixpath
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from typing_extensions import override

from fedsift.deploy.docker.entrypoint import OWNER_VARIABLE
from fedsift.deploy.docker.image import ENTRYPOINT
from fedsift.deploy.folder.manifest import LOOPBACK, PORT, Manifest
from fedsift.deploy.services.definition import (
    ENVIRONMENT,
    SITE_FOLDER_TARGET,
    Mount,
    Platform,
    Service,
    define_services,
)

_RUN_OPTION = "--run=${FEDSIFT_RUN:-main}"  # Compose fills in the variables.
_REVIEW_PORT = "${FEDSIFT_REVIEW_PORT:-8765}"
_CUDA_TORCH_INDEX = "${TORCH_INDEX:-${PIP_INDEX_URL:-https://pypi.org/simple}}"
_SERVER_HEADER = """\
# Written by fedsift, from the definition that `fedsift deploy up` runs.
#   docker compose run --build --rm submit    # starts all, and ends with the run's status
#   docker compose down
"""
_SITE_HEADER = """\
# Written by fedsift. Start the site with: docker compose up --build --detach
#   docker compose run --rm fedsift deploy status .    # or any other command of fedsift's
#   docker compose run --rm --service-ports review runs/main
"""
_SERVER_PORTS = {"superlink": 8000, "gate": PORT}
_SITE_PORT = 9094

Entry = dict[str, Any]  # a service or a mount, as the compose file has it


class _ContainerPlatform(Platform):
    """Each service has a container of its own, so ports are fixed and its name is its host."""

    @override
    def path(self, mount: Mount) -> str:
        return mount.target

    @override
    def port(self, service: str) -> int:
        return _SERVER_PORTS.get(service, _SITE_PORT)

    @override
    def host(self, service: str) -> str:
        return service

    @override
    def interface(self, service: str) -> str:
        return "0.0.0.0"


def compose_file(manifest: Manifest, folder: Path = Path()) -> str:
    """Return the text of the docker-compose.yml that starts a manifest's services.

    Args:
        manifest: That of a whole deployment, or of one site's folder.
        folder: Where its relative paths start. They are looked up to tell files from folders.
    """
    # The run is always resumed if the folder holds one, so that `up` can follow any crash.
    services = define_services(manifest, _ContainerPlatform(), [_RUN_OPTION, "--resume"])
    entries: dict[str, Entry] = {}
    volumes: dict[str, Entry] = {}
    for service in services:
        entry = _service_entry(service, manifest)
        entries[service.name] = entry
        for mount in service.mounts:
            if manifest.demo:
                entry["volumes"].append(_named_volume(mount))
                volumes[_volume_name(mount)] = {}
            elif _is_single_file(folder / mount.source):
                name = _copier_name(service, mount)
                entries[name] = _copier_entry(name, mount, service.gpu)
                volumes[name] = _copy_volume()
                entry["volumes"].append(_copy_mount(name, mount))
                entry["depends_on"].append(name)
            else:
                entry["volumes"].append(_bind_mount(mount))

    networks: dict[str, Entry] = {name: {} for service in services for name in service.networks}
    if manifest.server:
        # So that `docker compose run submit` starts every other service.
        entries["submit"]["depends_on"] = [name for name in entries if name != "submit"]
    elif len(services) == 1:
        # The commands share the site's image, so that they are never of another version.
        (site,) = services
        image = {"image": f"${{COMPOSE_PROJECT_NAME}}-{site.name}", "pull_policy": "never"}
        entries[site.name] |= image
        entries["fedsift"] = _command_entry(site) | image
        entries["review"] = _review_entry(site) | image
        networks["review"] = {}

    entries = {name: _without_empty_values(entry) for name, entry in entries.items()}
    content = _without_empty_values({"services": entries, "networks": networks, "volumes": volumes})
    header = _SERVER_HEADER if manifest.server else _SITE_HEADER
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=1000)
    return header + str(text)


def _container_entry(owned: Mount | None, gpu: bool) -> Entry:
    """Return what all containers have in common.

    Args:
        owned: The mount whose owner the container runs as. The demo has none, as its volumes
            belong to the image's user.
        gpu: Whether the image needs a PyTorch with CUDA.
    """
    # An argument without a value is taken from the environment, or else from the Dockerfile.
    torch_index = _CUDA_TORCH_INDEX if gpu else None
    arguments = {"BASE_IMAGE": None, "TORCH_INDEX": torch_index, "PIP_INDEX_URL": None}
    entry: Entry = {
        "build": {"context": "./image" if owned else ".", "args": arguments},
        "environment": dict(ENVIRONMENT),
        "init": True,
        "cap_drop": ["ALL"],
    }
    if owned:
        entry["environment"][OWNER_VARIABLE] = _escape(owned.target)
        entry["user"] = "${FEDSIFT_USER:-0:0}"
        entry["userns_mode"] = "${FEDSIFT_USERNS:-}"
        # The entry point needs two to change its user, and init needs KILL to pass on signals.
        entry["cap_add"] = ["SETUID", "SETGID", "KILL"]
    return entry


def _service_entry(service: Service, manifest: Manifest) -> Entry:
    """Describe a service, without its mounts."""
    entry = _container_entry(None if manifest.demo else service.mounts[0], service.gpu)
    entry |= {
        "command": [word if word == _RUN_OPTION else _escape(word) for word in service.command],
        "networks": service.networks,
        "restart": "unless-stopped" if service.port else "no",
        "volumes": [],
        # This only orders the starts. Each service waits for its peers by itself, which is
        # quicker than waiting for their next health check.
        "depends_on": list(service.depends_on),
    }
    if service.port:
        entry["healthcheck"] = _health_check(service.port)
    if service.gpu:
        gpus = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
        entry["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}}
    if service.name == "gate" and not manifest.demo:
        interface = "127.0.0.1:" if manifest.host in LOOPBACK else ""
        entry["ports"] = [f"{interface}{manifest.port}:{service.port}"]
    return entry


def _health_check(port: int) -> Entry:
    # The probe has no spaces, as Podman would split it at them.
    probe = f"__import__('socket').create_connection(('127.0.0.1',{port}),3)"
    return {
        "test": ["CMD", "python", "-I", "-S", "-c", probe],
        "interval": "10s",
        "timeout": "5s",
        "retries": 3,
        "start_period": "120s",
    }


def _is_single_file(path: Path) -> bool:
    """Say whether a path names a file. If nothing is there yet, its suffix decides."""
    return path.is_file() if os.access(path, os.F_OK) else bool(path.suffix)


def _copier_name(reader: Service, file: Mount) -> str:
    """Name a copier and its volume, such as ``copy-superlink-data-test``."""
    purpose = PurePosixPath(file.target).parent.name
    return f"copy-{reader.name}-{purpose.replace('.', '-')}"


def _copier_entry(volume: str, file: Mount, gpu: bool) -> Entry:
    """Describe the container that keeps a copy of a file in a volume.

    It uses no GPU. But if its reader does, the same build saves a second PyTorch.
    """
    original = Mount(file.source, "/original")
    # Podman gives a volume the mode of the image's folder, so any user may write to /copy.
    copy = Mount(volume, f"/copy/{posixpath.basename(file.target)}", writable=True)
    command = [
        "python",
        "-m",
        "fedsift.deploy.docker.file_copy",
        original.target,
        _escape(copy.target),
    ]
    return _container_entry(original, gpu) | {
        "command": command,
        "network_mode": "none",
        "restart": "unless-stopped",
        "volumes": [_bind_mount(original), _copy_mount(volume, copy)],
    }


def _copy_volume() -> Entry:
    """Describe a volume in memory, so that no rows are left on Docker's disk."""
    return {"driver_opts": {"type": "tmpfs", "device": "tmpfs", "o": "mode=777"}}


def _copy_mount(volume: str, file: Mount) -> Entry:
    """Mount the volume that holds a file's copy, as the folder of the file's target."""
    return {
        "type": "volume",
        "source": volume,
        "target": _escape(posixpath.dirname(file.target)),
        "read_only": not file.writable,
        "volume": {"nocopy": True},  # Otherwise it would take the owner of the image's folder.
    }


def _command_entry(site: Service) -> Entry:
    """Describe the container that runs any command of fedsift's in a site's folder.

    It has the machine's network, so the gate's address means the same as outside.
    """
    entry = _on_demand_entry(site, ["fedsift"])
    folder, data = site.mounts
    # Commands seek the data where deployment.toml says. Each mounts it anew, so none is stale.
    data_path = posixpath.normpath(posixpath.join(folder.target, Path(data.source).as_posix()))
    if not PurePosixPath(data_path).is_relative_to(folder.target):
        entry["volumes"].append(_bind_mount(Mount(data.source, data_path)))
    return entry | {"network_mode": "host"}


def _review_entry(site: Service) -> Entry:
    """Describe the container that serves a site's review page on the machine's loopback."""
    entry = _on_demand_entry(site, ["fedsift", "review", f"--port={_REVIEW_PORT}"])
    entry["environment"]["FEDSIFT_REVIEW_INTERFACE"] = "0.0.0.0"
    return entry | {"networks": ["review"], "ports": [f"127.0.0.1:{_REVIEW_PORT}:{_REVIEW_PORT}"]}


def _on_demand_entry(site: Service, command: list[str]) -> Entry:
    """Describe a container that only ``docker compose run`` starts, with more arguments."""
    folder = site.mounts[0]
    return _container_entry(folder, site.gpu) | {
        "profiles": ["commands"],
        "entrypoint": [*ENTRYPOINT, *command],
        "working_dir": SITE_FOLDER_TARGET,
        "volumes": [_bind_mount(folder)],
    }


def _bind_mount(mount: Mount) -> Entry:
    source = mount.source if Path(mount.source).is_absolute() else f"./{mount.source}"
    return {
        "type": "bind",
        "source": _escape(source),
        "target": _escape(mount.target),
        "read_only": not mount.writable,
    }


def _named_volume(mount: Mount) -> str:
    """Mount one of the demo's volumes. The demo touches no folder of the machine."""
    mode = "" if mount.writable else ":ro"
    return f"{_volume_name(mount)}:{mount.target}{mode}"


def _volume_name(mount: Mount) -> str:
    """Name the demo's volume for ``server/runs``, ``sites/NAME`` or ``data/NAME``."""
    parent, _, name = mount.source.partition("/")
    if parent == "server":
        return name
    if parent == "sites":
        return f"{name}-state"
    return f"{name}-{parent}"


def _escape(text: str) -> str:
    """Keep Compose from reading a dollar sign as the start of a variable."""
    return text.replace("$", "$$")


def _without_empty_values(entry: Entry) -> Entry:
    return {key: value for key, value in entry.items() if value}
