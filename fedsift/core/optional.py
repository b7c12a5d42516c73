"""Packages that some installs lack: extras, and those without a wheel for every system."""

import sys
from importlib.util import find_spec

from fedsift.core.errors import InputError

_ADVICE = {
    "onnx": "Install fedsift's extra [onnx], or: pip install onnx onnxscript",
    "pymetis": "It has no wheel for ARM Linux or Windows. With a C++ compiler, `pip install "
    "pymetis` builds it. Else choose another sites.partition, such as iid.",
    "ray": "Flower installs none on Windows from Python 3.13, or anywhere from 3.15. Use "
    "engine=local, or Python 3.12.",
}
_ADVICE["onnxscript"] = _ADVICE["onnx"]


def is_installed(package: str) -> bool:
    return find_spec(package) is not None


def require(purpose: str, *packages: str) -> None:
    for package in packages:
        if not is_installed(package):
            raise InputError(f"{purpose} needs {package}, which is missing. {_ADVICE[package]}")


def callers_ray() -> bool:
    """Say whether this program has started a Ray, without importing it."""
    return bool((ray := sys.modules.get("ray")) and ray.is_initialized())
