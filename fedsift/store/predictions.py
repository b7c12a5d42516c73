"""Where ``fedsift predict`` writes."""

import sys
from pathlib import Path

import pandas as pd

from fedsift.core.errors import InputError
from fedsift.data.paths import expand
from fedsift.store.csv_text import to_csv
from fedsift.store.files import write_atomically

_HEADER = b"row,predicted,confidence"


def check_target(out: str, source: str) -> Path:
    """Return the path to write to. Only earlier predictions are ever replaced."""
    path = Path(out).expanduser()
    if path.is_dir():
        raise InputError(f"--out: {out} is a folder. Name a file.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            replaceable = file.read(len(_HEADER)) == _HEADER
        if not replaceable or any(map(path.samefile, expand([source], "FILE"))):
            raise InputError(f"--out: {out} exists, and is not earlier predictions. Name another.")
    return path


def write_predictions(path: Path | None, predictions: pd.DataFrame) -> None:
    text = to_csv(predictions)
    if path is None:
        sys.stdout.write(text)
    elif path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_text(text, "utf-8")
    else:
        write_atomically(path, text)
