"""Log the curves of a sweep's finished cells for TensorBoard."""

import shutil

from fedsift.store.board import open_board
from fedsift.store.files import folder_names
from fedsift.store.result_file import read_metrics
from fedsift.sweeps.cells import Cell, SweepLayout, point_name
from fedsift.sweeps.folder import SweepFolder


def log_to_board(folder: SweepFolder, layout: SweepLayout, only: Cell | None = None) -> None:
    """Log the finished cells' curves under tensorboard/METHOD/CONDITION/.

    If ``only`` is given, just that cell is logged. Otherwise the logs of cells that have left the
    sweep are removed too.
    """
    root = folder.path / "tensorboard"
    names = {name for cell in layout.cells for name in (cell.method, _condition_slug(cell))}
    safe_names = folder_names(sorted(names))
    cells = {}
    for cell in layout.cells:
        parent = root / safe_names[cell.method] / safe_names[_condition_slug(cell)]
        cells[parent / f"seed-{cell.seed}-{cell.id}"] = cell
    if only is None:
        for stale in set(root.glob("*/*/seed-*")) - cells.keys():
            shutil.rmtree(stale)
    for path, cell in cells.items():
        if only in (None, cell) and not path.exists() and folder.result(cell):
            with open_board(path) as board:
                for line in read_metrics(folder.cell(cell)):
                    board(line)


def _condition_slug(cell: Cell) -> str:
    return point_name(cell.condition).replace("=", "-").replace(",", "") or "all"
