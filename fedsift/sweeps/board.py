"""A sweep's learning curves, for TensorBoard."""

import shutil

from fedsift.store.board import open_board
from fedsift.store.files import folder_names
from fedsift.store.result_file import read_metrics
from fedsift.sweeps.cells import Cell, Layout, label
from fedsift.sweeps.folder import SweepFolder


def log_to_board(folder: SweepFolder, layout: Layout, only: Cell | None = None) -> None:
    """Log the finished cells under tensorboard/METHOD/CONDITION/, and drop those that changed."""
    names = {name for cell in layout.cells for name in (cell.method, _slug(cell))}
    safe, root = folder_names(sorted(names)), folder.path / "tensorboard"
    cells = {
        root / safe[c.method] / safe[_slug(c)] / f"seed-{c.seed}-{c.id}": c for c in layout.cells
    }
    for stale in () if only else set(root.glob("*/*/seed-*")) - cells.keys():
        shutil.rmtree(stale)
    for path, cell in cells.items():
        if only in (None, cell) and not path.exists() and folder.result(cell):
            with open_board(path) as board:
                for line in read_metrics(folder.cell(cell)):
                    board(line)


def _slug(cell: Cell) -> str:
    return label(cell.condition).replace("=", "-").replace(",", "") or "all"
