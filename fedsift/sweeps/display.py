"""A sweep's progress on the terminal, with the time that is left."""

import time
from collections import Counter, defaultdict
from datetime import timedelta
from statistics import fmean

from rich import box
from rich.progress import ProgressColumn, Task
from rich.table import Table
from rich.text import Text

from fedsift.console.bar import progress_bar
from fedsift.sweeps.cells import Cell
from fedsift.sweeps.tables import ResultTable


def seconds_left(waiting: Counter[str], took: dict[str, list[float]], workers: int) -> float | None:
    """Expect each waiting cell to take as long as its method's others, or as the usual method."""
    if not (means := {method: fmean(seconds) for method, seconds in took.items()}):
        return None
    usual = fmean(means.values())
    work = sum(count * means.get(method, usual) for method, count in waiting.items())
    return work / max(min(workers, waiting.total()), 1)


class Display(ProgressColumn):
    def __init__(self, wanted: bool) -> None:
        super().__init__()
        self.progress = progress_bar(self, wanted)
        self._task = self.progress.add_task("Checking the cells", total=None)
        self._waiting: Counter[str] = Counter()
        self._took: dict[str, list[float]] = defaultdict(list)
        self._total = 0
        self._end: float | None = None

    def render(self, task: Task | None = None) -> Text:
        if self._end is None or not self._waiting.total():
            return Text()
        return Text(f"about {timedelta(seconds=max(round(self._end - time.monotonic()), 1))} left")

    def say(self, line: str, style: str = "") -> None:
        self.progress.console.print(line, style=style, soft_wrap=True)

    def start(self, waiting: list[Cell], earlier: list[tuple[Cell, float]], workers: int) -> None:
        """``earlier`` has the seconds of the cells that are finished already."""
        self._waiting, self._total = Counter(cell.method for cell in waiting), len(waiting)
        for cell, seconds in earlier:
            self._took[cell.method].append(seconds)
        self.say(f"Running {len(waiting):,} cells, {workers} at a time; {len(earlier):,} are done.")
        self._update(workers)

    def cell_ended(self, cell: Cell, words: str, seconds: float | None, workers: int) -> None:
        """A cell that failed has no ``seconds``."""
        self._waiting[cell.method] -= 1
        if seconds is not None:
            self._took[cell.method].append(seconds)
        ended, left = self._update(workers), self.render().plain
        line = f"[{ended}/{self._total}] {cell.name}: {words}" + (f" ({left})" if left else "")
        self.say(line, "red" if seconds is None else "")

    def show(self, table: ResultTable) -> None:
        self.say(f"\n{table.title}")
        drawn = Table(box=box.SIMPLE_HEAD)
        for place, name in enumerate(table.header):
            drawn.add_column(name, justify="right" if place else "left", overflow="fold")
        for row in table.rows:
            drawn.add_row(*row)
        console = self.progress.console
        console.width = console.width if console.is_terminal else 200
        console.print(drawn)

    def _update(self, workers: int) -> int:
        left = seconds_left(self._waiting, self._took, workers)
        self._end = None if left is None else time.monotonic() + left
        ended = self._total - self._waiting.total()
        line = f"{ended:,}/{self._total:,} cells" if ended < self._total else "Writing the report"
        self.progress.update(self._task, completed=ended, total=self._total, description=line)
        return ended
