"""Divide a sweep among several commands that fill one folder, such as the tasks of a SLURM array.

The division depends on the sweep file alone, and not on what has finished. So the shards agree on
it whenever each of them starts, and none waits for another.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from fedsift.core.errors import InputError
from fedsift.sweeps.cells import Cell, SweepLayout, point_name
from fedsift.sweeps.tuning import PENDING, Search, cells_on_test_rows, searches


class Shard(NamedTuple):
    """Shard ``number`` of ``total``, counted from 1. The default is the whole sweep."""

    number: int = 1
    total: int = 1

    @classmethod
    def parse(cls, shard: str | tuple[int, int] | None) -> Self:
        """Read ``"I/N"`` or ``(I, N)``. None is the whole sweep."""
        if shard is None:
            return cls()
        text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
        match = re.fullmatch(r"\s*([0-9]{1,9})/([0-9]{1,9})\s*", text)
        if not match:
            raise InputError(f"shard: expected I/N, such as 2/8, not {text!r}.")
        number, total = map(int, match.groups())
        if not 1 <= number <= total:
            raise InputError(
                f"shard {text}: shards count from 1, so I must be between 1 and N. "
                "Under SLURM, use --array=1-N."
            )
        return cls(number, total)


@dataclass
class Work:
    """A part of a sweep.

    Attributes:
        cells: The cells of untuned methods.
        searches: The trials of tuned ones. Whoever runs a search also runs its winner's cells.
    """

    cells: list[Cell] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)

    def add(self, other: "Work") -> None:
        """Take on further work."""
        self.cells += other.cells
        self.searches += other.searches

    def known_cells(self) -> list[Cell]:
        """Return the trials and the untuned cells, which can run before anything is chosen."""
        return [trial.cell for search in self.searches for trial in search] + self.cells

    def possible_cells(self) -> list[Cell]:
        """Return every cell that may run, whichever points win."""
        trials = [trial for search in self.searches for trial in search]
        return self.known_cells() + [cell for trial in trials for cell in cells_on_test_rows(trial)]

    def size(self) -> int:
        """Return the number of runs."""
        return len(self.known_cells()) + sum(len(search[0].test_ids) for search in self.searches)


def work_of(shard: Shard, layout: SweepLayout) -> Work:
    """Return a shard's part of a sweep.

    Each piece goes to the shard with the fewest runs. As methods and conditions differ in cost, a
    tie goes to the shard with the fewest runs of the piece's method, and then of its condition.
    """
    cells = [cell for cell in layout.cells if not cell.id.startswith(PENDING)]
    whole = Work(cells, searches(layout.tuning))
    if shard.total == 1:
        return whole

    pieces = sorted(_independent_pieces(whole), key=Work.size, reverse=True)
    # Each shard's number of runs: in all, by method and by condition.
    loads: list[Counter[tuple[str, ...]]] = [Counter() for _ in pieces[: shard.total]]
    work = Work()
    for piece in pieces:
        cell = piece.known_cells()[0]
        keys = [("all",), ("method", cell.method), ("condition", point_name(cell.condition))]
        run_counts = [[load[key] for key in keys] for load in loads]
        least_loaded = run_counts.index(min(run_counts))
        loads[least_loaded].update(dict.fromkeys(keys, piece.size()))
        if least_loaded == shard.number - 1:
            work.add(piece)
    return work


def _independent_pieces(whole: Work) -> list[Work]:
    """Split work so that no two pieces write to the same run folder.

    Cells with the same settings share a folder, even under different names.
    """
    from scipy.cluster.hierarchy import DisjointSet  # which is slow to import

    pieces = [Work(searches=[search]) for search in whole.searches]
    pieces += [Work(cells=[cell]) for cell in whole.cells]
    groups = DisjointSet(range(len(pieces)))
    first_piece_by_id: dict[str, int] = {}
    for position, piece in enumerate(pieces):
        for cell in piece.possible_cells():
            groups.merge(first_piece_by_id.setdefault(cell.id, position), position)
    merged: dict[int, Work] = {}
    for position, piece in enumerate(pieces):
        merged.setdefault(groups[position], Work()).add(piece)
    return list(merged.values())
