"""Check for packages that an install may lack: extras, and those without a wheel everywhere."""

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
    """Say whether a package can be imported, without importing it."""
    return find_spec(package) is not None


def require(purpose: str, *packages: str) -> None:
    """Raise `InputError`, with advice on installing, if one of the packages is missing.

    Args:
        purpose: What needs them. The message starts with it.
        *packages: Their import names, each of which needs an entry in ``_ADVICE``.
    """
    for package in packages:
        if not is_installed(package):
            raise InputError(f"{purpose} needs {package}, which is missing. {_ADVICE[package]}")
