"""Read result.json and metrics.jsonl. This module loads no PyTorch, so it is quick to import."""

import json
import platform
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from fedsift.core.errors import InputError

FORMAT = 1  # of result.json, which also covers metrics.jsonl and the audit files
_PACKAGES = (
    "fedsift",
    "torch",
    "torchvision",
    "timm",
    "numpy",
    "scipy",
    "scikit-learn",
    "flwr",
    "ray",
)


@cache
def software_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed packages that a result depends on."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # a Flower bundle is not installed
            versions[name] = metadata.version(name)
    return versions


def read_result(folder: Path, named: object) -> dict[str, Any]:
    """Return the content of a run's result.json.

    Args:
        folder: The run folder.
        named: The folder as the user wrote it, for messages.

    Raises:
        InputError: The file is missing or damaged, or has another format.
    """
    try:
        result: dict[str, Any] = json.loads((folder / "result.json").read_bytes())
    except OSError:
        raise InputError(f"{named} holds no finished run: it has no result.json.") from None
    except ValueError as error:
        raise InputError(f"{folder / 'result.json'} is damaged ({error}).") from None
    stored_format = result.get("format") if isinstance(result, dict) else None
    if stored_format != FORMAT:
        raise InputError(
            f"{named} has format {stored_format!r}; this fedsift reads format {FORMAT}."
        )
    return result


def read_result_or_blank(folder: Path, named: object) -> dict[str, Any]:
    """Act as `read_result`, but give a result without figures for a site's folder that has none.

    Those are the folders of adapted models, and deployed sites' folders from earlier releases.
    """
    if (folder / "result.json").exists():
        return read_result(folder, named)
    has_audit = (folder / "audit.csv").exists()
    if has_audit and (folder / "start.json").exists():
        site = folder.parent.parent.name  # SITE/runs/NAME
        return {"site": site, "sites": [{"name": site, "folder": "."}]}
    if (folder / "model.json").exists() and (has_audit or (folder.parent / "audit.csv").exists()):
        return {"sites": []}
    return read_result(folder, named)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Return the lines of a finished run's metrics.jsonl."""
    path = folder / "metrics.jsonl"
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged ({error}).") from None
