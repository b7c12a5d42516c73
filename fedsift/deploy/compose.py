"""Write a deployment's services as a Docker Compose file, and the image that they run in."""

import os
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

import tomli_w
import yaml
from typing_extensions import override

from fedsift.deploy.manifest import LOOPBACK, PORT, Manifest
from fedsift.deploy.services import ENVIRONMENT, Mount, Platform, Service, define_services

IMAGE_USER = 1000

DOCKERFILE = f"""\
ARG BASE_IMAGE=python:3.11-slim
FROM $BASE_IMAGE
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch torchvision
# For a mirror of PyPI. pip reads it from the environment.
ARG PIP_INDEX_URL
COPY pyproject.toml README.md /src/
COPY fedsift /src/fedsift
RUN pip install --no-cache-dir /src && rm -r /src
RUN useradd --uid {IMAGE_USER} fedsift && install -d -o fedsift /data /site /server/runs
# Compose may run it as the owner of the mounted folders, who has no home or name here.
ENV HOME=/tmp USER=fedsift
USER {IMAGE_USER}
CMD ["fedsift", "--help"]
"""

_RUN_OPTION = "--run=${FEDSIFT_RUN:-main}"  # Compose fills in the variable.
_SERVER_HEADER = """\
# Written by fedsift, from the definition that `fedsift deploy up` runs.
#   docker compose run --build --rm submit    # starts all, and ends with the run's status
#   docker compose down
"""
_SITE_HEADER = "# Written by fedsift. Start the site with: docker compose up --build --detach\n"
_SERVER_PORTS = {"superlink": 8000, "gate": PORT}
_SITE_PORT = 9094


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


def compose_file(manifest: Manifest) -> str:
    """Return the text of the docker-compose.yml that starts a manifest's services."""
    # The run is always resumed if the folder holds one, so that `up` can follow any crash.
    services = define_services(manifest, _ContainerPlatform(), [_RUN_OPTION, "--resume"])
    entries = {service.name: _service_entry(service, manifest) for service in services}
    if "submit" in entries:
        # So that `docker compose run submit` starts every other service.
        others = [service.name for service in services if service.port]
        started = {name: {"condition": "service_started"} for name in others}
        entries["submit"]["depends_on"] = started | entries["submit"]["depends_on"]

    content: dict[str, Any] = {"services": entries}
    content["networks"] = {name: {} for service in services for name in service.networks}
    if manifest.demo:
        mounts = [mount for service in services for mount in service.mounts]
        content["volumes"] = {_volume_name(mount): {} for mount in mounts}

    header = _SERVER_HEADER if manifest.server else _SITE_HEADER
    return header + str(yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=1000))


def container_user() -> tuple[int, int]:
    """Return the user and group that containers run as: the current ones, unless that is root."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    if user == 0:
        return IMAGE_USER, IMAGE_USER
    return user, os.getgid()


def write_image(folder: Path) -> None:
    """Copy the installed fedsift into a folder that `docker build` or `pip install` can take.

    That gives every site the very version that the server has.
    """
    shutil.copytree(
        Path(__file__).parents[1],
        folder / "fedsift",
        ignore=shutil.ignore_patterns("__pycache__"),
        copy_function=shutil.copyfile,
    )
    installed = metadata.distribution("fedsift")
    requirements = installed.requires or ()
    project = {
        "name": "fedsift",
        "version": installed.version,
        "requires-python": installed.metadata["Requires-Python"],
        "dependencies": [line for line in requirements if "extra ==" not in line],
        "scripts": {point.name: point.value for point in installed.entry_points},
    }
    build_system = {"requires": ["hatchling"], "build-backend": "hatchling.build"}
    files = {
        "pyproject.toml": tomli_w.dumps({"build-system": build_system, "project": project}),
        "README.md": f"fedsift {installed.version}, as it was installed at the server.\n",
        "Dockerfile": DOCKERFILE,
    }
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")


def _service_entry(service: Service, manifest: Manifest) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "build": "." if manifest.demo else "./image",
        "command": [word if word == _RUN_OPTION else _escape(word) for word in service.command],
        "environment": dict(ENVIRONMENT),  # A shared dict would be written as a YAML alias.
        "init": True,
        "cap_drop": ["ALL"],
        "networks": service.networks,
        "restart": "unless-stopped" if service.port else "no",
    }
    if not manifest.demo:
        user, group = container_user()
        entry["user"] = f"${{FEDSIFT_USER:-{user}:{group}}}"
    if service.mounts:
        describe_mount = _named_volume if manifest.demo else _bind_mount
        entry["volumes"] = [describe_mount(mount) for mount in service.mounts]
    if service.depends_on:
        entry["depends_on"] = {
            name: {"condition": "service_healthy"} for name in service.depends_on
        }
    if service.port:
        entry["healthcheck"] = _health_check(service.port)
    if service.name == "gate" and not manifest.demo:
        interface = "127.0.0.1:" if manifest.host in LOOPBACK else ""
        entry["ports"] = [f"{interface}{manifest.port}:{service.port}"]
    return entry


def _health_check(port: int) -> dict[str, Any]:
    # The probe has no spaces, as Podman would split it at them.
    probe = f"__import__('socket').create_connection(('127.0.0.1',{port}),3)"
    return {
        "test": ["CMD", "python", "-c", probe],
        "interval": "5s",
        "timeout": "5s",
        "retries": 3,
        "start_period": "120s",
    }


def _bind_mount(mount: Mount) -> dict[str, Any]:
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
