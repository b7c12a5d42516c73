"""A sweep's cells, and how they are named."""

from dataclasses import dataclass
from typing import Any

from fedsift.config.schema import IN_MEMORY

Condition = dict[str, Any]
"""A case's name under ``case``, and the grid's values for keys that are not a method's."""

_SYMBOLS = {"noise.sites": "ρ", "noise.rate": "τ", "sites.count": "sites"}


@dataclass(frozen=True)
class Cell:
    """One run. Methods are a table's rows, and conditions its columns."""

    id: str  # follows from all that decides the result, and names the run folder
    method: str
    condition: Condition
    seed: int
    settings: dict[str, Any]  # without the seed

    @property
    def name(self) -> str:
        return " · ".join(filter(None, [self.method, label(self.condition), f"seed {self.seed}"]))


@dataclass(frozen=True)
class Layout:
    """All that the outputs need, beside the runs themselves."""

    cells: list[Cell]
    varied: list[str]  # the keys that the grid, a variant or a case sets
    baseline: str  # the method that the others are paired with
    metric: str = "accuracy"  # of the main tables


def shown(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(shown, value))
    return str(value).lower() if isinstance(value, bool) else str(value) or "default"


def label(values: dict[str, Any]) -> str:
    """Name a point of the grid briefly, as in ``dirichlet, τ=0.4``. A word stands for itself."""
    return ", ".join(
        value.removeprefix(IN_MEMORY)
        if isinstance(value, str) and value
        else f"{_SYMBOLS.get(key, key.rpartition('.')[2])}={shown(value)}"
        for key, value in values.items()
    )
