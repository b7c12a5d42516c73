"""Write the output of ``fedsift predict``, ``check`` and ``export``, and overwrite nothing else."""

import os
import sys
from pathlib import Path

import pandas as pd

from fedsift.core.errors import InputError
from fedsift.data.decisions.audit_cells import read_cells
from fedsift.data.paths import expand_paths
from fedsift.store.csv_text import to_csv
from fedsift.store.files import write_atomically

# The kinds of table that a command may replace, as a message words them.
PREDICTIONS = "earlier predictions"
AUDIT = "an earlier check"

_HEADERS = {PREDICTIONS: b"row,predicted,confidence", AUDIT: b"row,given,suggested,confidence"}


def check_target(out: str, source: str, kind: str) -> Path:
    """Return the path that ``--out`` names, after checking that nothing of value would be lost.

    Args:
        out: The value of ``--out``.
        source: The path or glob of the command's input, which is never replaced.
        kind: `PREDICTIONS` or `AUDIT`. Only an empty file, or one of this kind, is replaced.

    Raises:
        InputError: The path is a folder, another kind of file, or a file that holds decisions.
    """
    path = Path(out).expanduser()
    if path.is_dir():
        raise InputError(f"--out: {out} is a folder. Name a file.")
    if path.is_file() and path.stat().st_size:
        if not _is_earlier_output(path, source, kind):
            raise InputError(f"--out: {out} exists, and is not {kind}. Name another.")
        if kind == AUDIT and _holds_decisions(path):
            raise InputError(f"--out: {out} holds decisions. Name another.")
    return path


def _is_earlier_output(path: Path, source: str, kind: str) -> bool:
    """Say whether the command wrote this file: it has that header, and is not the input."""
    header = _HEADERS[kind]
    with path.open("rb") as file:
        if file.read(len(header)) != header:
            return False
    # A run's own audit.csv has the header of a check too.
    if kind == AUDIT and path.name == "audit.csv" and path.with_suffix(".html").exists():
        return False
    return not any(map(path.samefile, expand_paths([source], "FILE")))


def _holds_decisions(path: Path) -> bool:
    cells = read_cells(path)
    return "decision" in cells and bool((cells["decision"] != "").any())


def write_onnx(out: str | os.PathLike[str], content: bytes) -> None:
    """Write an exported model. Only an earlier export, or an empty .onnx file, is replaced."""
    from fedsift.models.inference.export import is_our_export  # which needs the extra ``onnx``

    path = Path(out).expanduser()
    if path.exists():
        if not path.is_file() or path.suffix != ".onnx":
            raise InputError(f"--out: {out} exists, and is no .onnx file. Name another.")
        if path.stat().st_size and not is_our_export(path):
            raise InputError(f"--out: {out} exists, and fedsift did not export it. Name another.")
    write_atomically(path, content, shared=True)


def write_table(path: Path | None, table: pd.DataFrame) -> None:
    """Write a table as CSV. Without a path, it goes to standard output."""
    text = to_csv(table)
    if path is None:
        sys.stdout.write(text)
    elif path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_text(text, "utf-8")
    else:
        write_atomically(path, text)
