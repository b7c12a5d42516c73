"""The axes of a sweep, and their expansion into cells and trials."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fedsift.config.parse import parse_general
from fedsift.config.registry import STRATEGIES, TRAINERS
from fedsift.config.sources import gather
from fedsift.core.errors import InputError
from fedsift.sweeps.cell_ids import CellHasher
from fedsift.sweeps.cells import (
    Cell,
    Settings,
    SettingsGrid,
    Trial,
    Tuning,
    grid_points,
    method_name,
    point_name,
)
from fedsift.sweeps.tuning import (
    PENDING,
    VALIDATION_KEY,
    TuneSettings,
    points_to_try,
    refuse_moving_test_rows,
    refuse_unequal_budgets,
    refuse_unknown_untuned,
)

MAX_CELLS = 10_000

_METHOD_PREFIXES = ("strategy.", "trainer.", "model.")  # of the keys that make a table's row


@dataclass(frozen=True)
class Variant:
    """A method's fixed settings, and the grid that is its alone."""

    settings: Settings = field(default_factory=dict)
    grid: SettingsGrid = field(default_factory=dict)


@dataclass(frozen=True)
class Design:
    """The parts of a sweep file that decide which runs there are.

    Attributes:
        base: The settings of every cell.
        grid: The grid that all variants share.
        variants: The variants by name. A sweep without any has an empty one, named "".
        cases: The cases by name, likewise.
        seeds: The seeds.
        on_splits: Whether a cell's seed also numbers the split of its data file.
        tune: The part ``tune``, if the sweep has it.
        tune_grid: The grid that every tuned variant searches, beside its own.
    """

    base: Settings
    grid: SettingsGrid
    variants: dict[str, Variant]
    cases: dict[str, Settings]
    seeds: list[int]
    on_splits: bool
    tune: TuneSettings | None
    tune_grid: SettingsGrid


@dataclass(frozen=True)
class _Entry:
    """An entry of a table: one method under one condition.

    Attributes:
        template: Its cell, without an id or a seed, and with settings that are not yet checked.
        candidates: The points that tuning chooses among. An untuned entry has none.
    """

    template: Cell
    candidates: list[Settings]


def expand(design: Design, hasher: CellHasher) -> tuple[list[Cell], Tuning | None]:
    """Return a cell for each case, variant, point of the grids and seed, and the trials.

    A tuned method's cells are pending: they lack the tuned keys until `tuning.with_choices` puts
    the winners in their place.

    Raises:
        InputError: There are too many runs, a run's settings are invalid, or the tuning is unfair.
    """
    tune = design.tune
    entries = _limited_entries(design)
    if tune:
        budgets = {entry.template.method: len(entry.candidates) for entry in entries}
        templates = [entry.template for entry in entries]
        refuse_unknown_untuned(templates, tune)
        refuse_unequal_budgets(templates, budgets, tune)

    cells: list[Cell] = []
    trials: list[Trial] = []
    for entry in entries:
        if tune and entry.candidates:
            cells += _pending_cells(entry, design, hasher)
            trials += _trials(entry, design, tune, hasher)
        else:
            cells += _cells(entry.template, design.seeds, design, hasher)
    if len({cell.name for cell in cells}) < len(cells):
        raise InputError("Two cells have the same name. Rename a variant or a case.")
    if not (tune and trials):
        return cells, None
    return cells, Tuning(tune.metric, tune.validation_fraction, not tune.seeds, trials)


def _limited_entries(design: Design) -> list[_Entry]:
    """Return the entries. Refuse a sweep with too many runs, before it is expanded."""
    own_grids = [design.tune_grid | variant.grid for variant in design.variants.values()]
    for grid in [design.grid, *own_grids]:
        size = math.prod(map(len, grid.values()))
        if size > MAX_CELLS:
            raise InputError(f"A grid has {size:,} points; the limit is {MAX_CELLS:,}.")

    trial_seeds = _trial_seeds(design)
    entries = []
    runs = 0
    for entry in _entries(design):
        entries.append(entry)
        runs += len(design.seeds) + len(entry.candidates) * len(trial_seeds)
        if runs > MAX_CELLS:
            raise InputError(f"The sweep has too many runs; the limit is {MAX_CELLS:,}.")
    return entries


def _trial_seeds(design: Design) -> list[int]:
    """Return the seeds with which each point is tried: ``tune.seeds``, or else the sweep's."""
    if design.tune and design.tune.seeds:
        return list(design.tune.seeds)
    return design.seeds


def _entries(design: Design) -> Iterator[_Entry]:
    """Yield the entries. A variant's own grid gives a tuned one its candidates, or else rows."""
    tune = design.tune
    axes = itertools.product(design.cases, design.variants, grid_points(design.grid))
    for case, name, point in axes:
        variant = design.variants[name]
        template = _template(design, case, name, point, own_point={})
        if tune and not tune.leaves_untuned(template):
            shared = design.tune_grid
            grid = {key: shared[key] for key in shared if key not in variant.settings}
            yield _Entry(template, points_to_try(grid | variant.grid, tune.trials))
        else:
            for own_point in grid_points(variant.grid):
                yield _Entry(_template(design, case, name, point, own_point), candidates=[])


def _template(
    design: Design, case: str, variant: str, point: Settings, own_point: Settings
) -> Cell:
    """Return a cell without an id, with its settings, its method and its condition.

    Args:
        design: The sweep's axes.
        case: The name of a case.
        variant: The name of a variant.
        point: A point of the common grid. A key of a strategy, trainer or model is part of the
            method, and any other is part of the condition.
        own_point: A point of the variant's own grid, all of which is part of the method.
    """
    variant_settings = design.variants[variant].settings
    settings = gather(design.base, point, design.cases[case], variant_settings, own_point)
    of_method = {key: value for key, value in point.items() if key.startswith(_METHOD_PREFIXES)}
    of_method.update(own_point)
    method = ", ".join(filter(None, [variant, point_name(of_method)])) or method_name(settings)
    condition = {"case": case} if case else {}
    condition.update({key: value for key, value in point.items() if key not in of_method})
    return Cell("", method, condition, design.seeds[0], settings, variant, of_method)


def _cells(template: Cell, seeds: list[int], design: Design, hasher: CellHasher) -> list[Cell]:
    """Check a template's settings, and return its cell for each seed."""
    settings = dict(template.settings)
    # Under the kernel judge, every method would get the same audit.
    if settings.get("strategy.name") != "sift":
        settings.setdefault("audit.judge", "model")
    if not design.on_splits:
        return _hashed(replace(template, settings=settings), seeds, hasher)
    cells = []
    for split in seeds:
        on_split = replace(template, settings=settings | {"data.split": split})
        cells += _hashed(on_split, [split], hasher)
    return cells


def _hashed(template: Cell, seeds: list[int], hasher: CellHasher) -> list[Cell]:
    """Return a template's cell for each seed, with checked settings and an id."""
    try:
        settings = _validated(template.settings)
    except InputError as error:
        raise InputError(f"{replace(template, seed=seeds[0]).name}: {error}") from None
    ids = hasher.ids(settings, seeds)
    return [replace(template, id=ids[seed], seed=seed, settings=settings) for seed in seeds]


def _validated(settings: Settings) -> Settings:
    """Check what can be checked at once. Return the settings typed, and with absolute paths."""
    typed = parse_general(settings).flat()
    for registry in (STRATEGIES, TRAINERS):
        name = str(settings.get(registry.key, "auto"))
        if name != "auto":
            registry.target(name)  # which refuses an unknown name
    return {key: typed.get(key, value) for key, value in settings.items()}


def _at_point(template: Cell, point: Settings) -> Cell:
    return replace(template, settings=gather(template.settings, point))


def _pending_cells(entry: _Entry, design: Design, hasher: CellHasher) -> list[Cell]:
    """Return the cells that keep a tuned entry's place. They have no tuned key, and never run."""
    point = entry.candidates[0]
    pending = []
    for cell in _cells(_at_point(entry.template, point), design.seeds, design, hasher):
        settings = {key: value for key, value in cell.settings.items() if key not in point}
        pending.append(replace(cell, id=PENDING + cell.id, settings=settings))
    return pending


def _trials(entry: _Entry, design: Design, tune: TuneSettings, hasher: CellHasher) -> list[Trial]:
    """Return a trial for each of an entry's candidates, and each of the `_trial_seeds`."""
    if tune.seeds:
        refuse_moving_test_rows(entry.template, design.on_splits)
    trials = []
    for point in entry.candidates:
        tested = _at_point(entry.template, point)
        test_ids = {cell.seed: cell.id for cell in _cells(tested, design.seeds, design, hasher)}
        validated = _at_point(tested, {VALIDATION_KEY: tune.validation_fraction})
        validated = replace(validated, trial=point_name(point))
        for cell in _cells(validated, _trial_seeds(design), design, hasher):
            # Under tune.seeds a trial chooses for all seeds, and otherwise only for its own.
            served_seeds = design.seeds if tune.seeds else [cell.seed]
            served = {seed: test_ids[seed] for seed in served_seeds}
            trials.append(Trial(cell, point, test_ids=served))
    return trials
