"""What a worker does with a cell. The imports that load torch wait until it has one."""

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
from fedsift.sweeps.cells import Cell

# A run imports these late. They would count towards the seconds of each worker's first cell.
_LATE_IMPORTS = ("sklearn.mixture",)


@dataclass(frozen=True)
class Outcome:
    error: str | None = None  # a line, then any traceback
    files: dict[str, bytes] = field(default_factory=dict)  # from a node without the sweep's disk
    skipped_download: str | None = None  # what a dry run would have had to fetch


def check_cell(frames: dict[str, Any], cell: Cell) -> Outcome:
    """Do all that a run does before it trains, and write nothing."""
    from fedsift.models.device import repeatable
    from fedsift.models.networks.pretrained import starting_weights
    from fedsift.sim.simulation import simulate

    try:
        with repeatable():
            simulation = simulate(parse(cell.settings | {"seed": cell.seed}), frames)
            starting_weights(simulation.spec.architecture, simulation.config)
    except InputError as error:
        return Outcome(str(error))
    return Outcome()


def check_cell_offline(frames: dict[str, Any], cell: Cell) -> Outcome:
    """Check a cell as far as that is possible without a download."""
    try:
        with without_downloads():
            return check_cell(frames, cell)
    except DownloadSkippedError as skipped:
        return Outcome(skipped_download=str(skipped))


def run_cell(frames: dict[str, Any], cell: Cell, folder: Path, mark: Path) -> Outcome:
    """Run a cell in its folder. A node that cannot see ``mark`` there sends the files back."""
    if mark.exists():
        shutil.rmtree(folder, ignore_errors=True)  # what a killed or failed attempt has left
        return Outcome(_attempt(frames, cell, folder))
    with tempfile.TemporaryDirectory(prefix="fedsift-") as scratch:
        error = _attempt(frames, cell, root := Path(scratch))
        paths = filter(Path.is_file, root.rglob("*"))
        return Outcome(error, {p.relative_to(root).as_posix(): p.read_bytes() for p in paths})


def _attempt(frames: dict[str, Any], cell: Cell, folder: Path) -> str | None:
    from fedsift.engines.launch import launch
    from fedsift.models.device import repeatable
    from fedsift.server.job import Watcher
    from fedsift.sim.simulation import simulate

    for name in _LATE_IMPORTS:
        import_module(name)
    try:
        with repeatable():
            started = time.monotonic()
            config = parse(cell.settings | {"seed": cell.seed, "engine": "local"})
            launch(simulate(config, frames), folder, Watcher(), started)
    except Exception as error:
        kind = "" if isinstance(error, InputError | RunError) else f"{type(error).__name__}: "
        return f"{kind}{' '.join(str(error).split())}\n\n{traceback.format_exc()}"
    return None
