"""The image that all containers of a deployment run in, and the folder that it is built from."""

import json
import os
import re
import shutil
from importlib import metadata
from pathlib import Path

import tomli_w

IMAGE_USER = 1000
ENTRYPOINT = ["python", "-I", "-m", "fedsift.deploy.docker.entrypoint"]

DOCKERFILE = f"""\
ARG BASE_IMAGE=python:3.11-slim

# The dependencies are listed apart from the source, so that a changed fedsift keeps their layers.
FROM $BASE_IMAGE AS requirements
COPY pyproject.toml /
RUN python -c "import tomllib; \\
project = tomllib.load(open('/pyproject.toml', 'rb'))['project']; \\
onnx = project['optional-dependencies']['onnx']; \\
print(*project['dependencies'], *onnx, sep='\\n')" > /requirements.txt

FROM $BASE_IMAGE
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch torchvision
# For a mirror of PyPI. pip reads it from the environment.
ARG PIP_INDEX_URL
COPY --from=requirements /requirements.txt /
RUN pip install --no-cache-dir --requirement /requirements.txt hatchling
RUN useradd --uid {IMAGE_USER} fedsift && install -d -o fedsift /data /site /server/runs
RUN install -d --mode=777 /copy
COPY pyproject.toml README.md /src/
COPY fedsift /src/fedsift
RUN pip install --no-cache-dir --no-deps --no-build-isolation /src && rm -r /src
# Compose may run it as the owner of the mounted folders, who has no home or name here.
ENV HOME=/tmp USER=fedsift
USER {IMAGE_USER}
ENTRYPOINT {json.dumps(ENTRYPOINT)}
CMD ["fedsift", "--help"]
"""

_ONNX_MARKER = re.compile("extra == ['\"]onnx['\"]")


def container_user() -> tuple[int, int]:
    """Return the user and group for a deployment's files: the current ones, unless root."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    if user == 0:
        return IMAGE_USER, IMAGE_USER
    return user, os.getgid()


def write_image(folder: Path) -> None:
    """Copy the installed fedsift into a folder that `docker build` or `pip install` can take.

    That gives every site the very version that the server has.
    """
    shutil.copytree(
        Path(__file__).parents[2],
        folder / "fedsift",
        ignore=shutil.ignore_patterns("__pycache__"),
        copy_function=shutil.copyfile,
    )
    installed = metadata.distribution("fedsift")
    requirements = installed.requires or ()
    for_onnx = [line.partition(";")[0] for line in requirements if _ONNX_MARKER.search(line)]
    project = {
        "name": "fedsift",
        "version": installed.version,
        "requires-python": installed.metadata["Requires-Python"],
        "dependencies": [line for line in requirements if "extra ==" not in line],
        "optional-dependencies": {"onnx": for_onnx},  # for `fedsift export`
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
