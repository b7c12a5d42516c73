"""Read a sweep file into a plan."""

import itertools
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsift.config.parse import parse_general, parse_section
from fedsift.config.registry import STRATEGIES
from fedsift.config.sources import Source, gather, gather_with_empty_values, read_toml
from fedsift.core.errors import InputError, nearest
from fedsift.data.readers.python_objects import Inputs
from fedsift.store.claim import choose_run_folder
from fedsift.sweeps.cell_ids import CellHasher
from fedsift.sweeps.cells import (
    Cell,
    Settings,
    SettingsGrid,
    SweepLayout,
    format_setting,
    method_name,
)
from fedsift.sweeps.design import MAX_CELLS, Design, Variant, expand
from fedsift.sweeps.metric_check import check_metrics
from fedsift.sweeps.output.presentation import check_presentation
from fedsift.sweeps.shards import Shard
from fedsift.sweeps.tuning import VALIDATION_KEY, TuneSettings

FORMAT = 1  # of a sweep file

_AXES = ("base", "grid", "variants", "cases", "seeds", "splits", "tune")
_PRESENTATION = ("names", "tables", "figures")  # the parts that say how results are shown
_PARTS = (*_AXES, "baseline", "metric", *_PRESENTATION)
_SWEEP_KEYS = ("engine", "workers", "ray.address", "tensorboard")  # which belong to no cell


@dataclass(frozen=True)
class Plan:
    """A sweep's cells, and where and how to run them.

    Attributes:
        layout: The cells, and how tables arrange them.
        out: The sweep's folder.
        frames: The data that was passed from Python, by its name in the cells' settings.
        engine: ``auto``, ``spawn``, ``ray`` or ``local``.
        workers: The maximum number of cells at a time, if the user has set one.
        tensorboard: Whether to log the cells' curves.
        address: A Ray cluster, if the settings name one.
        shard: The part of the sweep to run.
    """

    layout: SweepLayout
    out: Path
    frames: dict[str, Any]
    engine: str
    workers: int | None
    tensorboard: bool
    address: str | None
    shard: Shard

    def devices(self) -> set[str]:
        """Return the values of ``device`` among the cells and the trials."""
        return {cell.settings.get("device", "auto") for cell in self.layout.runs()}


def read_plan(
    source: Source,
    *overrides: Source,
    out: str | os.PathLike[str] | None,
    shard: str | tuple[int, int] | None = None,
) -> Plan:
    """Expand a sweep into a cell for each case, variant, point of the grid and seed.

    Args:
        source: A sweep file, or a mapping with the same parts.
        *overrides: Settings for every cell. They take their keys out of the grids, the variants and
            the cases.
        out: The sweep's folder. By default it is named in the settings, or after the file.
        shard: The part of the sweep to run, as ``"I/N"`` or ``(I, N)``.

    Raises:
        InputError: The sweep is malformed or too large, or a cell's settings are invalid.
    """
    part_to_run = Shard.parse(shard)
    parts = _read_parts(source)
    overridden = gather_with_empty_values(*overrides)
    _move_overrides_of_parts(overridden, parts)

    inputs = Inputs()
    base = gather(_table(parts.get("base", {}), "base"), overridden)
    out_in_settings = base.pop("out", None)
    folder = _output_folder(out or out_in_settings, source, part_to_run)
    sweep_config = parse_general({key: base.pop(key) for key in _SWEEP_KEYS if key in base})
    base = _as_json(inputs.taken_from(base), "base")

    design = _read_design(parts, base, overridden, inputs)
    varied = _varied_keys(design)
    cells, tuning = expand(design, CellHasher(inputs.frames, folder))
    if design.tune and not tuning and not overridden:
        raise InputError("tune has nothing to choose. Give the variants grids, or add [tune.grid].")
    layout = SweepLayout(
        cells,
        varied,
        baseline=_choose_baseline(parts.get("baseline"), cells, has_overrides=bool(overridden)),
        metric=str(parts.get("metric", "accuracy")),
        presentation={name: _as_json(parts[name], name) for name in _PRESENTATION if name in parts},
        repetition="split" if design.on_splits else "seed",
        tuning=tuning,
    )
    check_presentation(layout, has_overrides=bool(overridden))
    check_metrics(layout)
    return Plan(
        layout=layout,
        out=folder,
        frames=inputs.frames,
        # A sweep never forks, but a run's config.toml, given as an override, may say so.
        engine="auto" if sweep_config.engine == "fork" else sweep_config.engine,
        workers=sweep_config.workers,
        tensorboard=sweep_config.tensorboard,
        address=sweep_config.ray.cluster(),
        shard=part_to_run,
    )


def _read_parts(source: Source) -> dict[str, Any]:
    parts = dict(source) if isinstance(source, Mapping) else read_toml(Path(source), FORMAT)
    if not parts and not isinstance(source, Mapping):
        raise InputError(f"{source} is empty. A sweep has a grid, variants or seeds.")
    for name in parts:
        if name not in _PARTS:
            raise InputError(
                f"{name!r} is not a part of a sweep; a run's keys go under [base]. "
                + nearest(str(name), _PARTS)
            )
    return parts


def _move_overrides_of_parts(overridden: Settings, parts: dict[str, Any]) -> None:
    """Move the overrides that change a part of the sweep, and not a run's key, into ``parts``."""
    if "splits" in overridden:
        parts.pop("seeds", None)
    elif "splits" in parts and "seeds" in overridden:  # so that seeds=1 tries any sweep out
        overridden["splits"] = overridden.pop("seeds")
    for key in list(overridden):
        if key in ("seeds", "splits", "baseline", "metric"):
            parts[key] = overridden.pop(key)
        elif key.startswith("tune."):
            tune = _table(parts.get("tune", {}), "tune")
            parts["tune"] = tune | {key.removeprefix("tune."): overridden.pop(key)}


def _output_folder(out: Any, source: Source, shard: Shard) -> Path:
    if not out and isinstance(source, Mapping):
        if shard.total > 1:
            raise InputError("Shards must fill the same folder. Name it with out.")
        return choose_run_folder(None)
    folder = out or Path("runs", Path(str(source)).stem)
    return Path(folder).expanduser().absolute()


def _read_design(
    parts: dict[str, Any], base: Settings, overridden: Settings, inputs: Inputs
) -> Design:
    """Read the sweep's axes, without the keys that are ``overridden``."""
    grid = _read_grid(parts.get("grid", {}), "grid", overridden, inputs)
    grid_seeds = grid.pop("seed", None)
    base_seed = base.pop("seed", 0)
    seeds = _read_repetitions(parts, grid_seeds, base_seed, is_overridden="seed" in overridden)

    variants = {}
    for name, table in _named_tables(parts, "variants").items():
        where = f"variants.{name}"
        settings, own_grid = _split_off_grid(table, where, overridden, inputs)
        variants[name] = Variant(_read_settings(settings, where, overridden, inputs), own_grid)
    _refuse_empty_variants(variants, base)

    cases = {}
    for name, table in _named_tables(parts, "cases").items():
        cases[name] = _read_settings(table, f"cases.{name}", overridden, inputs)

    tune_keys, tune_grid = _split_off_grid(parts.get("tune", {}), "tune", overridden, inputs)
    return Design(
        base=base,
        grid=grid,
        variants=variants,
        cases=cases,
        seeds=seeds,
        on_splits="splits" in parts and "data.split" not in overridden,
        tune=_read_tune(gather(tune_keys)) if "tune" in parts else None,
        tune_grid=tune_grid,
    )


def _read_grid(table: Any, where: str, overridden: Settings, inputs: Inputs) -> SettingsGrid:
    grid = {}
    for key, values in _without(_table(table, where), overridden).items():
        if isinstance(values, list | tuple):  # Python objects among them are replaced by names
            values = [inputs.named({key: value})[key] for value in values]
        grid[key] = _distinct_values(values, f"{where}.{key}")
    return grid


def _split_off_grid(
    table: Any, where: str, overridden: Settings, inputs: Inputs
) -> tuple[Settings, SettingsGrid]:
    """Return a table's other keys, and the grid that it holds under ``grid``."""
    settings = _table(table, where)
    if "grid" in settings:
        raise InputError(f"{where}.grid must be a table of keys, as in [{where}.grid].")
    of_grid = {key: value for key, value in settings.items() if key.startswith("grid.")}
    grid = {key.removeprefix("grid."): values for key, values in of_grid.items()}
    for key in grid:
        if key in settings:
            raise InputError(f"{key} is set under both {where} and its grid. Keep one.")
    return _without(settings, of_grid), _read_grid(grid, f"{where}.grid", overridden, inputs)


def _read_tune(keys: Settings) -> TuneSettings:
    if "seeds" in keys:
        keys["seeds"] = _read_numbers(keys["seeds"], "tune.seeds")
    if isinstance(keys.get("untuned"), str):
        keys["untuned"] = [name.strip() for name in keys["untuned"].split(",")]
    try:
        return parse_section(TuneSettings, keys)
    except InputError as error:
        raise InputError(f"tune: {error}") from None


def _read_repetitions(
    parts: dict[str, Any], in_grid: list[Any] | None, base_seed: Any, is_overridden: bool
) -> list[int]:
    """Return the seeds, from whichever place sets them. A split's seed is its number.

    Args:
        parts: The sweep's parts, which may have ``seeds`` or ``splits``.
        in_grid: The grid's values of ``seed``.
        base_seed: The base's ``seed``.
        is_overridden: Whether an override has set ``base_seed``, which then wins over the others.
    """
    sources = {"seeds": parts.get("seeds"), "splits": parts.get("splits"), "grid.seed": in_grid}
    given = [name for name, numbers in sources.items() if numbers is not None]
    if len(given) > 1:
        raise InputError(f"Give either {given[0]} or {given[1]}: both set the repetitions.")
    if is_overridden or not given:
        return _read_numbers([base_seed], "seeds")
    return _read_numbers(sources[given[0]], given[0])


def _read_numbers(numbers: Any, where: str) -> list[int]:
    """Read seeds or splits: a count or a list, perhaps as text from the command line."""
    if isinstance(numbers, str):
        words = [word for word in numbers.strip("[]").split(",") if word.strip()]
        numbers = int(numbers) if numbers.isdecimal() else words
    if isinstance(numbers, int) and not isinstance(numbers, bool):
        numbers = range(numbers)
    values = _distinct_values(numbers, where)
    if len(values) > MAX_CELLS:
        raise InputError(f"There are too many {where}; the limit is {MAX_CELLS:,}.")
    try:
        parsed = [parse_general({"seed": value}).seed for value in values]
    except InputError as error:
        raise InputError(f"{where}: {str(error).removeprefix('seed: ')}") from None
    return _distinct_values(parsed, where)


def _named_tables(parts: dict[str, Any], part: str) -> dict[str, Any]:
    """Return the variants or the cases. If there are none, return an empty one without a name."""
    tables = parts.get(part, {})
    if not isinstance(tables, Mapping):
        raise InputError(f"{part} must be named tables, as in [{part}.NAME].")
    return {str(name): table for name, table in tables.items()} or {"": {}}


def _read_settings(table: Any, where: str, overridden: Settings, inputs: Inputs) -> Settings:
    settings: Settings = _as_json(_without(inputs.named(_table(table, where)), overridden), where)
    return settings


def _varied_keys(design: Design) -> list[str]:
    """Return the keys that differ between cells. Refuse a key that two parts set."""
    of_variants = [key for each in design.variants.values() for key in each.settings | each.grid]
    keys_by_part: dict[str, Iterable[str]] = {
        "grid": design.grid,
        "variants": of_variants,
        "tune.grid": [key for key in design.tune_grid if key not in of_variants],
        "cases": itertools.chain(*design.cases.values()),
        "splits": ["data.split"] if design.on_splits else [],
    }
    owners: dict[str, str] = {}
    for part, keys in keys_by_part.items():
        for key in keys:
            if key in (*_SWEEP_KEYS, "seed", "out"):
                raise InputError(f"{key} cannot be set under {part}: it is for the whole sweep.")
            if owners.setdefault(key, part) != part:
                raise InputError(f"{key} is set under both {owners[key]} and {part}. Keep one.")
    if design.tune and (VALIDATION_KEY in owners or VALIDATION_KEY in design.base):
        raise InputError(
            f"{VALIDATION_KEY} would keep tuning's winners from the test rows. "
            "Set tune.validation-fraction instead."
        )
    return list(owners)


def _refuse_empty_variants(variants: dict[str, Variant], base: Settings) -> None:
    """Refuse an empty ``[variants.fedavg]``, which would credit FedAvg with another's results.

    A grid does not make it FedAvg either, unless that grid names strategies.
    """
    base_methods = method_name(base).split(", ")
    for name, variant in variants.items():
        is_empty = not variant.settings and "strategy.name" not in variant.grid
        if name in STRATEGIES.names() and is_empty and name not in base_methods:
            raise InputError(f'variants.{name} sets nothing. Give it strategy.name = "{name}".')


def _choose_baseline(name: Any, cells: list[Cell], has_overrides: bool) -> str:
    """Return the method that ``baseline`` names. The default is fedavg, or else the first."""
    methods = list(dict.fromkeys(cell.method for cell in cells))
    if name in methods:
        return str(name)
    is_overridden = has_overrides and len(methods) == 1  # overrides may have removed the baseline
    if name is not None and not is_overridden:
        raise InputError(f"baseline: no method is called {name!r}. {nearest(str(name), methods)}")
    return "fedavg" if "fedavg" in methods else methods[0]


def _table(value: Any, where: str) -> Settings:
    """Return a table of the sweep file under dotted keys. ``where`` is its place, for messages."""
    if not isinstance(value, Mapping):
        raise InputError(f"{where} must be a table of keys, as in [{where}].")
    return gather_with_empty_values(value)


def _without(settings: Settings, excluded: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in excluded}


def _distinct_values(values: Any, where: str) -> list[Any]:
    """Return an iterable's values as a list. Refuse an empty one, or one with a value twice."""
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    values = list(itertools.islice(values, MAX_CELLS + 1)) if is_list else []
    if not values:
        raise InputError(f"{where} must be a list of one or more values.")
    values = _as_json(values, where)
    if len(set(map(format_setting, values))) < len(values):
        raise InputError(f"{where} lists a value twice.")
    return list(values)


def _as_json(value: Any, where: str) -> Any:
    """Return a value as JSON would hold it. Paths and NumPy's scalars and vectors are allowed."""

    def convert(other: Any) -> Any:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if getattr(other, "ndim", 2) < 2:
            return other.tolist()
        raise InputError(f"{where}: a {type(other).__name__} is not valid here.")

    return json.loads(json.dumps(value, default=convert))
