"""handover.json, in a deployment's run folder: the sites that have the finished model."""

import json
from collections.abc import Iterable
from pathlib import Path

from fedsift.store.files import write_atomically

_FILE = "handover.json"
_FORMAT = 1


def read_handover(folder: Path) -> list[str]:
    """Return the sites that are known to have the model.

    Without a readable file there are none, which costs no more than sending the model again.
    """
    try:
        return list(json.loads((folder / _FILE).read_bytes())["sites"])
    except (OSError, ValueError, LookupError, TypeError):
        return []


def write_handover(folder: Path, sites: Iterable[str]) -> None:
    """Record that these sites have the model."""
    content = {"format": _FORMAT, "sites": sorted(sites)}
    write_atomically(folder / _FILE, json.dumps(content, indent=2) + "\n")
