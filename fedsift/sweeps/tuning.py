"""Choose each method's settings on validation rows, with the same budget for every method.

A *trial* runs one point of a method's grid with `VALIDATION_KEY` set, so that it is scored on some
of its training rows and never on test rows. A *search* is the trials that compete for one choice.
Only its winner then runs on the test rows.

One seed's validation rows may be another's test rows. So by default each seed has its own search.
One search serves all seeds only where they have the same test rows.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean
from typing import Literal

import pandas as pd
from pydantic import Field

from fedsift.config.schema import Section
from fedsift.core.errors import InputError, nearest, some
from fedsift.sweeps.cells import (
    Cell,
    Settings,
    SettingsGrid,
    SweepLayout,
    Trial,
    Tuning,
    format_setting,
    grid_points,
    is_reference_strategy,
    point_name,
)

VALIDATION_KEY = "data.validation-fraction"
PENDING = "pending-"  # starts the id of a cell whose settings have not been chosen

# These keys say what the task is. A search over them would choose the easiest task.
_TASK_PREFIXES = ("data.", "noise.", "sites.", "privacy.")
_TUNABLE_EXCEPTIONS = ("data.scale", "data.words", "sites.trainers")

Search = list[Trial]

Score = Callable[[Cell], float | None]
"""Gives a trial's score. That is None if it has failed or has no score, or has not ended."""


class TuneSettings(Section):
    """The keys of a sweep's part ``tune``, other than its grid."""

    metric: Literal["accuracy", "balanced_accuracy", "accuracy_last_five", "roc_auc"] = "accuracy"
    """The score on the validation rows that decides. Metrics that need true labels cannot, and
    those include ``worst_site_accuracy``, which weighs the classes by each site's true mix.
    """
    validation_fraction: float = Field(0.2, gt=0, lt=1)
    """The share of the training rows that a trial holds out."""
    trials: int | None = Field(None, ge=1)
    """How many points of its grid each method tries. By default, all."""
    seeds: tuple[int, ...] = ()
    """The seeds of trials that choose once for all seeds. By default each seed chooses."""
    untuned: tuple[str, ...] = ()
    """The variants or methods that are knowingly left without tuning."""

    def leaves_untuned(self, cell: Cell) -> bool:
        """Say whether ``untuned`` names a cell's variant or its method."""
        return cell.variant in self.untuned or cell.method in self.untuned


def points_to_try(grid: SettingsGrid, budget: int | None) -> list[Settings]:
    """Return a grid's points in their order, or a pseudo-random ``budget`` of them.

    The draw depends on the points alone, so a larger budget keeps the points of a smaller one.
    """
    if not grid:
        return []
    for key in grid:
        if key.startswith(_TASK_PREFIXES) and key not in _TUNABLE_EXCEPTIONS:
            raise InputError(
                f"{key} cannot be tuned, as it changes the task. Vary it under [grid] instead."
            )
    points = list(grid_points(grid))

    def point_hash(position: int) -> bytes:
        return hashlib.sha256(json.dumps(points[position], sort_keys=True).encode()).digest()

    drawn = sorted(range(len(points)), key=point_hash)[:budget]
    return [points[position] for position in sorted(drawn)]


def refuse_unknown_untuned(cells: list[Cell], tune: TuneSettings) -> None:
    """Refuse a name in ``tune.untuned`` that none of these cells' variants or methods has."""
    names = dict.fromkeys(name for cell in cells for name in (cell.variant, cell.method) if name)
    for name in tune.untuned:
        if name not in names:
            raise InputError(f"tune.untuned: no method is called {name!r}. {nearest(name, names)}")


def refuse_unequal_budgets(cells: list[Cell], budgets: dict[str, int], tune: TuneSettings) -> None:
    """Refuse a sweep in which one method gets more trials than another that it competes with.

    Args:
        cells: At least one cell of each method.
        budgets: The number of points that each method tries.
        tune: The sweep's settings.
    """
    tuned = {method: budget for method, budget in budgets.items() if budget}
    if not tuned:
        return
    tuned_strategies = {cell.strategy for cell in cells if cell.method in tuned}
    for cell in cells:
        # A reference strategy, such as training on clean labels, needs no tuning unless a tuned
        # method uses the same strategy.
        is_exempt = is_reference_strategy(cell.strategy) and cell.strategy not in tuned_strategies
        if cell.method not in tuned and not is_exempt and not tune.leaves_untuned(cell):
            raise InputError(
                f"tune: {cell.method} has no grid, while {next(iter(tuned))} is tuned. Give it "
                "one, or give all methods [tune.grid]. To compare with it untuned, set "
                f'tune.untuned = ["{cell.variant or cell.method}"].'
            )
    smallest = min(tuned.values())
    if smallest < max(tuned.values()):
        sizes = some(f"{method} has {budget}" for method, budget in tuned.items())
        raise InputError(
            f"tune: every method must try equally many points, but {sizes}. "
            f"Enlarge the smaller grids, or set tune.trials = {smallest}."
        )


def refuse_moving_test_rows(cell: Cell, on_splits: bool) -> None:
    """Refuse ``tune.seeds`` if a cell's test rows differ from one seed to the next."""
    settings = cell.settings
    is_built_in = "data.name" in settings or "data.path" not in settings
    has_test_file = "data.test" in settings
    has_stored_split = "data.split" in settings and not settings.get("data.labels-per-class")
    has_data_seed = "data.seed" in settings
    has_fixed_test_rows = is_built_in or has_test_file or has_stored_split or has_data_seed
    if has_fixed_test_rows and not on_splits:
        return
    advice = "" if on_splits else ", or fix the test rows with data.test, data.split or data.seed"
    raise InputError(
        "tune.seeds: the test rows change from one repetition to the next, so a trial would be "
        f"scored on rows that test its winner. Remove tune.seeds, so that each chooses{advice}."
    )


def searches(tuning: Tuning | None) -> list[Search]:
    """Group a sweep's trials by the choice that they compete for."""
    if not tuning:
        return []
    groups: dict[tuple[str, str, int | None], Search] = defaultdict(list)
    for trial in tuning.trials:
        cell = trial.cell
        seed = cell.seed if tuning.per_seed else None
        groups[cell.method, point_name(cell.condition), seed].append(trial)
    return list(groups.values())


def choose(search: Search, score: Score) -> Search:
    """Return a search's trials with their scores, and with those of the best point marked.

    The best point has the highest mean, and the first in the grid wins a tie. A point with a trial
    that has failed cannot win.
    """
    scored = [replace(trial, score=score(trial.cell)) for trial in search]
    scores_by_point: dict[str, list[float]] = defaultdict(list)
    failed_points = set()
    for trial in scored:
        point = json.dumps(trial.point)
        if trial.score is None:
            failed_points.add(point)
        else:
            scores_by_point[point].append(trial.score)
    complete_points = [point for point in scores_by_point if point not in failed_points]
    best = max(complete_points, key=lambda point: fmean(scores_by_point[point]), default=None)
    return [replace(trial, chosen=json.dumps(trial.point) == best) for trial in scored]


def cells_on_test_rows(trial: Trial) -> list[Cell]:
    """Return the cells that run if a trial's point wins. They train on all the training rows."""
    settings = {key: value for key, value in trial.cell.settings.items() if key != VALIDATION_KEY}
    return [
        replace(trial.cell, id=id, seed=seed, settings=settings, trial="")
        for seed, id in trial.test_ids.items()
    ]


def pending_cells(search: Search) -> list[Cell]:
    """Return the placeholders that stand for a search's cells until it has a winner.

    Their ids and names are those in the layout. Their settings are the first trial's.
    """
    return [replace(cell, id=PENDING + cell.id) for cell in cells_on_test_rows(search[0])]


def winners(trials: Iterable[Trial]) -> list[Cell]:
    """Return the cells that test the chosen points."""
    by_name = {}  # drops duplicates, as the trials of one point may share their test cells
    for trial in trials:
        if trial.chosen:
            by_name.update({cell.name: cell for cell in cells_on_test_rows(trial)})
    return list(by_name.values())


def with_choices(
    layout: SweepLayout, score: Score, has_ended: Callable[[Cell], bool]
) -> SweepLayout:
    """Score a layout's trials, and put each finished search's winners in place of pending cells."""
    if not layout.tuning:
        return layout
    trials = []
    for search in searches(layout.tuning):
        is_over = all(has_ended(trial.cell) for trial in search)
        for trial in choose(search, score):
            trials.append(replace(trial, chosen=trial.chosen and is_over))
    by_name = {cell.name: cell for cell in winners(trials)}
    cells = [by_name.get(cell.name, cell) for cell in layout.cells]
    return replace(layout, cells=cells, tuning=replace(layout.tuning, trials=trials))


def trial_rows(tuning: Tuning, error: Callable[[Cell], str | None]) -> pd.DataFrame:
    """Return the rows of trials.csv. ``error`` gives the message of a trial that has failed."""
    keys = dict.fromkeys(key for trial in tuning.trials for key in trial.point)
    rows = []
    for trial in tuning.trials:
        cell = trial.cell
        row: Settings = {"method": cell.method, "condition": point_name(cell.condition)}
        row |= {key: format_setting(trial.point[key]) for key in keys if key in trial.point}
        row |= {"seed": cell.seed, "score": trial.score, "chosen": trial.chosen}
        row |= {"error": error(cell), "folder": f"cells/{cell.id}"}
        rows.append(row)
    columns = ["method", "condition", *keys, "seed", "score", "chosen", "error", "folder"]
    return pd.DataFrame(rows, columns=columns)
