"""The order in which a sweep's missing cells run, and when a search's winner joins them."""

from collections import defaultdict, deque
from collections.abc import Iterable

from fedsift.sweeps.cells import Cell
from fedsift.sweeps.folder import SweepFolder
from fedsift.sweeps.shards import Work
from fedsift.sweeps.tuning import Search, choose, pending_cells, winners


class Schedule:
    """The cells of some work that have no result yet.

    Attributes:
        queue: The cells that can start. Workers take from it, and `cell_ended` adds to it.
        undecided: The searches that have no winner, as none of their points got a score.
    """

    def __init__(self, work: Work, folder: SweepFolder, metric: str) -> None:
        """Find the missing cells. ``metric`` is the one that decides the searches."""
        self._folder = folder
        self._metric = metric
        self._queued: set[str] = set()  # the ids of all cells that have ever been queued
        self._unended: set[str] = set()  # and of those among them that wait or run
        self._searches_by_trial: dict[str, list[Search]] = defaultdict(list)
        self._open_searches: list[Search] = []
        self.queue: deque[Cell] = deque()
        self.undecided: list[Search] = []

        # Trials go first, so that no core idles at the end while the last search is decided.
        trials = [trial.cell for search in work.searches for trial in search]
        self._add(_seed_by_seed(trials))
        cells = list(work.cells)
        for search in work.searches:
            missing = self._missing_ids(search)
            for trial_id in missing:
                self._searches_by_trial[trial_id].append(search)
            if missing:
                self._open_searches.append(search)
            else:
                cells += self._decide(search)
        self._add(_seed_by_seed(cells))

    def expected(self) -> list[Cell]:
        """Return the cells that will run, with placeholders for the winners of open searches.

        Call it before any cell has run.
        """
        pending = [cell for search in self._open_searches for cell in pending_cells(search)]
        return [*self.queue, *pending]

    def cell_ended(self, cell: Cell) -> list[Cell]:
        """Queue the winner of any search whose last trial this was.

        Returns:
            The `expected` cells that will not run after all: winners that have a result already,
            and the pending cells of a search without a winner.
        """
        self._unended.discard(cell.id)
        skipped = []
        for search in self._searches_by_trial.pop(cell.id, []):
            if not self._missing_ids(search):
                winning_cells = self._decide(search)
                if winning_cells:
                    skipped += self._add(winning_cells)
                else:
                    skipped += pending_cells(search)
        return skipped

    def _missing_ids(self, search: Search) -> set[str]:
        return {trial.cell.id for trial in search} & self._unended

    def _decide(self, search: Search) -> list[Cell]:
        """Return the cells that test a search's best point. Without one, it is `undecided`."""
        cells = winners(choose(search, lambda cell: self._folder.score(cell, self._metric)))
        if not cells:
            self.undecided.append(search)
        return cells

    def _add(self, cells: Iterable[Cell]) -> list[Cell]:
        """Queue the cells that have no result, once each. Return the others."""
        skipped = []
        for cell in cells:
            if cell.id in self._queued or self._folder.result(cell):
                skipped.append(cell)
            else:
                self._queued.add(cell.id)
                self._unended.add(cell.id)
                self.queue.append(cell)
        return skipped


def _seed_by_seed(cells: list[Cell]) -> list[Cell]:
    """Order cells by seed, so that an unfinished sweep has every method and condition."""
    seeds = dict.fromkeys(cell.seed for cell in cells)
    positions = {seed: position for position, seed in enumerate(seeds)}
    return sorted(cells, key=lambda cell: positions[cell.seed])
