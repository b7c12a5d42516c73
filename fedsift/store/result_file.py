"""Read result.json and metrics.jsonl. Light to import, so that it does not wait for torch."""

import json
import platform
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from fedsift.core.errors import InputError

FORMAT = 1  # of result.json, which also stands for metrics.jsonl and the audit files
_PACKAGES = (
    *("fedsift", "torch", "torchvision", "timm", "numpy"),
    *("scipy", "scikit-learn", "flwr", "ray"),
)


@cache
def versions() -> dict[str, str]:
    """Return those of the software that a result depends on."""
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # a Flower bundle is not installed
            found[name] = metadata.version(name)
    return found


def read_result(folder: Path, named: object) -> dict[str, Any]:
    """``named`` is the folder as the user gave it, for messages."""
    try:
        result: dict[str, Any] = json.loads((folder / "result.json").read_bytes())
    except OSError:
        raise InputError(f"{named} holds no finished run: it has no result.json.") from None
    except ValueError as error:
        raise InputError(f"{folder / 'result.json'} is damaged ({error}).") from None
    if (found := result.get("format") if isinstance(result, dict) else None) != FORMAT:
        raise InputError(f"{named} has format {found!r}; this fedsift reads format {FORMAT}.")
    return result


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Return the lines of a finished run's metrics.jsonl."""
    path = folder / "metrics.jsonl"
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged ({error}).") from None
