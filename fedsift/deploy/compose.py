"""The services as a Docker Compose file, and the image that they run in."""

import os
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

import tomli_w
import yaml

from fedsift.deploy.manifest import LOOPBACK, PORT, Manifest
from fedsift.deploy.services import ENVIRONMENT, Mount, Service, services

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

_RUN = "--run=${FEDSIFT_RUN:-main}"
_HEADER = """\
# Written by fedsift, from the definition that `fedsift deploy up` runs.
#   docker compose run --build --rm submit    # starts all, and ends with the run's status
#   docker compose down
"""
_SITE_HEADER = "# Written by fedsift. Start the site with: docker compose up --build --detach\n"


class _Containers:
    def path(self, mount: Mount) -> str:
        return mount.target

    def port(self, service: str) -> int:
        return {"superlink": 8000, "gate": PORT}.get(service, 9094)

    def host(self, service: str) -> str:
        return service

    def interface(self, service: str) -> str:
        return "0.0.0.0"


def compose_file(manifest: Manifest) -> str:
    # A run that the folder holds goes on, so that `up` can follow any crash.
    listed = services(manifest, _Containers(), [_RUN, "--resume"])
    content: dict[str, Any] = {"services": {s.name: _entry(s, manifest) for s in listed}}
    if submit := content["services"].get("submit"):  # so that `run submit` starts them
        others = {s.name: {"condition": "service_started"} for s in listed if s.port}
        submit["depends_on"] = others | submit["depends_on"]
    content["networks"] = {name: {} for service in listed for name in service.networks}
    if manifest.demo:
        content["volumes"] = {_volume(m): {} for service in listed for m in service.mounts}
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=1000)
    return (_HEADER if manifest.server else _SITE_HEADER) + str(text)


def _entry(service: Service, manifest: Manifest) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "build": "." if manifest.demo else "./image",
        "command": [word if word == _RUN else _literal(word) for word in service.command],
        "environment": dict(ENVIRONMENT),  # a shared one would be written as an alias
        "init": True,
        "cap_drop": ["ALL"],
        "networks": service.networks,
        "restart": "unless-stopped" if service.port else "no",
    }
    if not manifest.demo:
        entry["user"] = f"${{FEDSIFT_USER:-{':'.join(map(str, owner()))}}}"
    if service.mounts:
        entry["volumes"] = [_mounted(mount, manifest.demo) for mount in service.mounts]
    if service.after:
        entry["depends_on"] = {name: {"condition": "service_healthy"} for name in service.after}
    if service.port:
        # Podman would split it at any space.
        probe = f"__import__('socket').create_connection(('127.0.0.1',{service.port}),3)"
        times = {"interval": "5s", "timeout": "5s", "retries": 3, "start_period": "120s"}
        entry["healthcheck"] = {"test": ["CMD", "python", "-c", probe]} | times
    if service.name == "gate" and not manifest.demo:
        interface = "127.0.0.1:" if manifest.host in LOOPBACK else ""
        entry["ports"] = [f"{interface}{manifest.port}:{service.port}"]
    return entry


def _mounted(mount: Mount, demo: bool) -> dict[str, Any] | str:
    if demo:
        return f"{_volume(mount)}:{mount.target}{'' if mount.writable else ':ro'}"
    source = mount.source if Path(mount.source).is_absolute() else f"./{mount.source}"
    paths = {"source": _literal(source), "target": _literal(mount.target)}
    return {"type": "bind", **paths, "read_only": not mount.writable}


def _volume(mount: Mount) -> str:
    kind, _, name = mount.source.partition("/")
    return f"{name}-{'state' if kind == 'sites' else kind}" if kind != "server" else name


def _literal(text: str) -> str:
    return text.replace("$", "$$")


def owner() -> tuple[int, int]:
    """Return the user and group that containers run as: this one, unless it is root."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    return (user, os.getgid()) if user else (IMAGE_USER, IMAGE_USER)


def write_image(folder: Path) -> None:
    """Write what `docker build` or `pip install` needs to make this very fedsift elsewhere."""
    package, unwanted = Path(__file__).parents[1], shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, folder / "fedsift", ignore=unwanted, copy_function=shutil.copyfile)
    installed = metadata.distribution("fedsift")
    project = {
        "name": "fedsift",
        "version": installed.version,
        "requires-python": installed.metadata["Requires-Python"],
        "dependencies": [need for need in installed.requires or () if "extra ==" not in need],
        "scripts": {point.name: point.value for point in installed.entry_points},
    }
    build = {"requires": ["hatchling"], "build-backend": "hatchling.build"}
    files = {
        "pyproject.toml": tomli_w.dumps({"build-system": build, "project": project}),
        "README.md": f"fedsift {installed.version}, as it was installed at the server.\n",
        "Dockerfile": DOCKERFILE,
    }
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")
