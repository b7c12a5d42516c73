"""Read result.json. Light to import, so that opening a run does not wait for torch."""

import json
from pathlib import Path
from typing import Any

from fedsift.errors import InputError

FORMAT = 1  # of result.json, which also stands for metrics.jsonl and the audit files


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
