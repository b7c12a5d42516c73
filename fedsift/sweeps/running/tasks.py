"""What a worker does with a cell: check it, or run it.

Each task takes ``frames``, the data that was passed from Python, and then the cell. The imports
that load PyTorch are inside the functions, so that the sweep's own process starts fast.
"""

import shutil
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from fedsift.config.parse import parse
from fedsift.core.downloads import DownloadSkippedError, without_downloads
from fedsift.core.errors import InputError, RunError
from fedsift.reports.commands import IN_TRANSIT
from fedsift.sweeps.cells import Cell

# These are imported before a cell is timed, or each worker's first cell would seem slower.
_LIBRARIES = ("fedsift.engines.launch", "sklearn.mixture")


@dataclass(frozen=True)
class CellOutcome:
    """What a task reports of a cell.

    Attributes:
        error: A line that says why the cell has failed, and then any traceback.
        files: The run folder's files, from a node that cannot see the sweep's disk.
        skipped_download: What a dry run would have had to fetch.
    """

    error: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    skipped_download: str | None = None


def import_libraries() -> None:
    """Import what running a cell needs."""
    for name in _LIBRARIES:
        import_module(name)


def check_cell(frames: dict[str, Any], cell: Cell) -> CellOutcome:
    """Do all that a run does before it trains, and write nothing."""
    from fedsift.models.device import repeatable
    from fedsift.models.networks.pretrained import starting_weights
    from fedsift.sim.simulation import simulate

    try:
        with repeatable():
            simulation = simulate(parse(cell.settings | {"seed": cell.seed}), frames)
            starting_weights(simulation.spec.architecture, simulation.config)
    except InputError as error:
        return CellOutcome(str(error))
    return CellOutcome()


def check_cell_offline(frames: dict[str, Any], cell: Cell) -> CellOutcome:
    """Check a cell as far as that is possible without a download."""
    try:
        with without_downloads():
            return check_cell(frames, cell)
    except DownloadSkippedError as skipped:
        return CellOutcome(skipped_download=str(skipped))


def run_cell(frames: dict[str, Any], cell: Cell, folder: Path, marker: Path) -> CellOutcome:
    """Run a cell in its folder.

    ``marker`` is a file that the sweep has just made. A node that cannot see it does not share the
    sweep's disk, so it runs the cell in a scratch folder and sends the files back.
    """
    if marker.exists():
        shutil.rmtree(folder, ignore_errors=True)  # what a killed or failed attempt has left
        return CellOutcome(_attempt(frames, cell, folder))
    with tempfile.TemporaryDirectory(prefix="fedsift-") as scratch:
        root = Path(scratch, IN_TRANSIT)  # under which the pages' commands omit this path
        error = _attempt(frames, cell, root)
        files = {}
        for path in root.rglob("*"):
            if path.is_file():
                files[path.relative_to(root).as_posix()] = path.read_bytes()
        return CellOutcome(error, files)


def _attempt(frames: dict[str, Any], cell: Cell, folder: Path) -> str | None:
    """Run a cell in this process. If it fails, return the text for its error.txt."""
    from fedsift.engines.launch import launch
    from fedsift.models.device import repeatable
    from fedsift.server.job import Watcher
    from fedsift.sim.simulation import simulate

    import_libraries()
    try:
        with repeatable():
            started = time.monotonic()
            config = parse(cell.settings | {"seed": cell.seed, "engine": "local"})
            launch(simulate(config, frames), folder, Watcher(), started)
    except Exception as error:
        message = " ".join(str(error).split())
        if not isinstance(error, InputError | RunError):
            message = f"{type(error).__name__}: {message}"
        return f"{message}\n\n{traceback.format_exc()}"
    return None
