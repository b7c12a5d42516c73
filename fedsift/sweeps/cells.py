"""A sweep's cells, and how they are named."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fedsift.config.registry import STRATEGIES
from fedsift.config.schema import IN_MEMORY

Settings = dict[str, Any]
SettingsGrid = dict[str, list[Any]]

Condition = dict[str, Any]
"""A case's name under ``case``, and the grid's values for keys that are not a method's."""

_SYMBOLS = {"noise.sites": "ρ", "noise.rate": "τ", "sites.count": "sites"}


@dataclass(frozen=True)
class Cell:
    """One run of a sweep.

    Attributes:
        id: A hash of all that decides the result. It names the run folder.
        method: The cell's row in a table.
        condition: The cell's column in a table.
        seed: The run's seed.
        settings: The run's other settings, by dotted key.
        variant: The name of its variant, if it has one.
        point: The values from grids that are part of ``method``. Tuned ones are not.
        trial: If the cell is a trial, the `point_name` of the values that it tries.
    """

    id: str
    method: str
    condition: Condition
    seed: int
    settings: dict[str, Any]
    variant: str = ""
    point: dict[str, Any] = field(default_factory=dict)
    trial: str = ""

    @property
    def name(self) -> str:
        """The cell's name in messages, as in ``fedavg · τ=0.4 · seed 0``."""
        parts = [self.method, point_name(self.condition), f"seed {self.seed}"]
        if self.trial:
            parts.append(f"trial {self.trial}")
        return " · ".join(part for part in parts if part)

    @property
    def strategy(self) -> str:
        """The strategy that its settings name. It is empty if they leave that to the default."""
        return str(self.settings.get("strategy.name", ""))


@dataclass(frozen=True)
class Trial:
    """A run that tries one point of a method's grid, and is scored on validation rows.

    Attributes:
        cell: The run. It has the method and the condition of the cells that it chooses for.
        point: The values that it tries, by dotted key.
        score: Its value of the tuning's metric. None if it has failed or has not run.
        chosen: Whether its point has won.
        test_ids: By seed, the ids of the cells that run on the test rows if its point wins.
    """

    cell: Cell
    point: dict[str, Any]
    score: float | None = None
    chosen: bool = False
    test_ids: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Tuning:
    """What a sweep has tried on validation rows, and chosen. A method without trials is untuned.

    Attributes:
        metric: The score that decides.
        validation_fraction: The share of the training rows that the trials are scored on.
        per_seed: Whether each seed chooses by its own trials. Otherwise the mean over the trials'
            seeds chooses one point for each method and condition.
        trials: Every trial, finished or not.
    """

    metric: str
    validation_fraction: float
    per_seed: bool
    trials: list[Trial]


@dataclass(frozen=True)
class SweepLayout:
    """The content of sweep.json: all that the outputs need, beside the runs themselves.

    Attributes:
        cells: Every cell, finished or not. A tuned one is a placeholder until its trials end.
        varied: The keys that the grid, a variant or a case sets.
        baseline: The method that the others are compared with, seed by seed.
        metric: The metric of the main tables.
        presentation: The parts ``names``, ``tables`` and ``figures`` that the sweep file has.
        repetition: ``seed``, or ``split`` if a cell's seed also numbers its data file's own split.
        tuning: The trials that choose the cells' settings, if the sweep tunes.
    """

    cells: list[Cell]
    varied: list[str]
    baseline: str
    metric: str = "accuracy"
    presentation: dict[str, Any] = field(default_factory=dict)
    repetition: str = "seed"
    tuning: Tuning | None = None

    def runs(self) -> list[Cell]:
        """Return the cells, and then those of the trials."""
        trials = self.tuning.trials if self.tuning else []
        return self.cells + [trial.cell for trial in trials]


def method_name(settings: Settings) -> str:
    """Name a method that no variant or grid names, by its strategy and its trainer."""
    names = [str(settings.get(key, "auto")) for key in ("strategy.name", "trainer.name")]
    chosen = [name for name in names if name != "auto"]
    if chosen:
        return ", ".join(chosen)
    if "privacy.epsilon" in settings and settings.get("privacy.unit") == "row":
        return "sift"  # the default under that privacy
    return str(settings.get("strategy.name", "fedcova"))


def is_reference_strategy(strategy: str) -> bool:
    """Say whether a strategy, such as ``clean``, is there to be compared with and not to win."""
    return strategy in STRATEGIES.built_in and STRATEGIES.built_in[strategy].reference


def grid_points(grid: SettingsGrid) -> Iterator[Settings]:
    """Yield every combination of a grid's values. An empty grid has one point, which is empty."""
    for values in itertools.product(*grid.values()):
        yield dict(zip(grid, values, strict=True))


def format_setting(value: Any) -> str:
    """Return a setting's value as it appears in names and tables."""
    if isinstance(value, list):
        return "+".join(map(format_setting, value))
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) or "default"


def point_name(values: dict[str, Any]) -> str:
    """Name a point of the grid briefly, as in ``dirichlet, τ=0.4``. A string needs no key."""
    parts = []
    for key, value in values.items():
        if isinstance(value, str) and value:
            parts.append(value.removeprefix(IN_MEMORY))
        else:
            parts.append(f"{short_key(key)}={format_setting(value)}")
    return ", ".join(parts)


def short_key(key: str) -> str:
    """Return a key's usual symbol, such as τ, or else the key without its section."""
    return _SYMBOLS.get(key, key.rpartition(".")[2])
