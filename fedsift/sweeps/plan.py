"""Read a sweep file, and expand it into cells."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsift.config.parse import parse_general
from fedsift.config.registry import STRATEGIES, TRAINERS
from fedsift.config.sources import Source, gather, gather_with_empty_values, read_toml
from fedsift.core.errors import InputError, nearest
from fedsift.data.readers.python_objects import Inputs
from fedsift.store.claim import choose_run_folder
from fedsift.sweeps.cells import Cell, Layout, label, shown
from fedsift.sweeps.identity import Identity

FORMAT = 1  # of a sweep file
MAX_CELLS = 10_000

_PARTS = ("base", "grid", "variants", "cases", "seeds", "baseline", "metric")
_OF_THE_SWEEP = ("engine", "workers", "ray.address", "tensorboard")  # and of no cell
_OF_A_METHOD = ("strategy.", "trainer.", "model.")

Settings = dict[str, Any]
Grid = dict[str, list[Any]]
Named = dict[str, Settings]  # the variants, or the cases


@dataclass(frozen=True)
class Plan:
    layout: Layout
    out: Path
    frames: dict[str, Any]  # tables that came from Python
    engine: str
    workers: int | None
    tensorboard: bool
    address: str | None


def read_plan(source: Source, *overrides: Source, out: str | os.PathLike[str] | None) -> Plan:
    """``overrides`` hold for every cell: they take a key out of the grid, variants and cases."""
    parts = dict(source) if isinstance(source, Mapping) else read_toml(Path(source), FORMAT)
    if not parts and not isinstance(source, Mapping):
        raise InputError(f"{source} is empty. A sweep has a grid, variants or seeds.")
    for name in parts.keys() - _PARTS:
        raise InputError(
            f"{name!r} is not a part of a sweep; a run's keys go under [base]. "
            + nearest(str(name), _PARTS)
        )
    fixed = gather_with_empty_values(*overrides)
    parts |= {name: fixed.pop(name) for name in ("seeds", "baseline", "metric") if name in fixed}
    inputs = Inputs()
    base = gather(_table(parts.get("base", {}), "base"), fixed)
    named = base.pop("out", None)
    folder = _folder(out or named, source)
    whole = parse_general({key: base.pop(key) for key in _OF_THE_SWEEP if key in base})
    base = _plain(inputs.taken_from(base), "base")

    grid = _without(fixed, _table(parts.get("grid", {}), "grid"))
    grid = {key: _values(_names(key, each, inputs), f"grid.{key}") for key, each in grid.items()}
    seeds = _seeds(parts.get("seeds"), grid.pop("seed", None), base.pop("seed", 0), "seed" in fixed)
    variants, cases = (
        _named(parts.get(part, {}), part, fixed, inputs) for part in ("variants", "cases")
    )
    varied = _varied({"grid": [grid], "variants": variants.values(), "cases": cases.values()})
    _refuse_empty(variants, base)
    count = math.prod(map(len, [variants, cases, seeds, *grid.values()]))
    if count > MAX_CELLS:
        raise InputError(f"The sweep has {count:,} cells; the limit is {MAX_CELLS:,}.")

    cells = _cells(base, grid, variants, cases, seeds, Identity(inputs.frames, folder))
    baseline = _baseline(parts.get("baseline"), cells, bool(fixed))
    layout = Layout(cells, varied, baseline, str(parts.get("metric", "accuracy")))
    engine = "auto" if whole.engine == "fork" else whole.engine  # as a run's config.toml may say
    where = engine, whole.workers, whole.tensorboard, whole.ray.cluster()
    return Plan(layout, folder, inputs.frames, *where)


def _cells(
    base: Settings, grid: Grid, variants: Named, cases: Named, seeds: list[int], identity: Identity
) -> list[Cell]:
    cells = []
    for case, variant, *values in itertools.product(cases, variants, *grid.values()):
        point = dict(zip(grid, values, strict=True))
        given = gather(base, point, cases[case], variants[variant])
        if given.get("strategy.name") != "sift":  # or all would get the kernel judge's same audit
            given.setdefault("audit.judge", "model")
        own = {key: value for key, value in point.items() if key.startswith(_OF_A_METHOD)}
        method = ", ".join(filter(None, [variant, label(own)])) or _method_in(given)
        condition = ({"case": case} if case else {}) | _without(own, point)
        try:
            settings = _checked(given)
        except InputError as error:
            raise InputError(f"{Cell('', method, condition, seeds[0], {}).name}: {error}") from None
        ids = identity.of(settings, seeds)
        cells += [Cell(ids[seed], method, condition, seed, settings) for seed in seeds]
    if len({cell.name for cell in cells}) < len(cells):
        raise InputError("Two cells have the same name. Rename a variant or a case.")
    return cells


def _checked(given: Settings) -> Settings:
    """Check what can be checked at once. Return the settings typed, and with absolute paths."""
    typed = parse_general(given).flat()
    for registry in (STRATEGIES, TRAINERS):
        if (name := str(given.get(registry.key, "auto"))) != "auto":
            registry.target(name)
    return {key: typed.get(key, value) for key, value in given.items()}


def _method_in(settings: Settings) -> str:
    names = (str(settings.get(key, "auto")) for key in ("strategy.name", "trainer.name"))
    return ", ".join(name for name in names if name != "auto") or "fedcova"


def _folder(out: Any, source: Source) -> Path:
    if not out and isinstance(source, Mapping):
        return choose_run_folder(None)
    return Path(out or Path("runs", Path(str(source)).stem)).expanduser().absolute()


def _table(value: Any, where: str) -> Settings:
    if not isinstance(value, Mapping):
        raise InputError(f"{where} must be a table of keys, as in [{where}].")
    return gather_with_empty_values(value)


def _without(keys: Settings, settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}


def _plain(value: Any, where: str) -> Any:
    """Return a value as JSON would hold it. NumPy's numbers and paths are taken too."""

    def convert(other: Any) -> Any:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if getattr(other, "ndim", 2) < 2:
            return other.tolist()
        raise InputError(f"{where}: a {type(other).__name__} is not valid here.")

    return json.loads(json.dumps(value, default=convert))


def _names(key: str, values: Any, inputs: Inputs) -> Any:
    listed = isinstance(values, list | tuple)
    return [inputs.named({key: value})[key] for value in values] if listed else values


def _values(values: Any, where: str) -> list[Any]:
    listed = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    values = list(itertools.islice(values, MAX_CELLS + 1)) if listed else []
    if not values:
        raise InputError(f"{where} must be a list of one or more values.")
    if len(set(map(shown, plain := _plain(values, where)))) < len(values):
        raise InputError(f"{where} lists a value twice.")
    return list(plain)


def _seeds(seeds: Any, in_grid: list[Any] | None, single: Any, pinned: bool) -> list[int]:
    if seeds is not None and in_grid:
        raise InputError("Give either seeds, or seed in the grid.")
    if isinstance(seeds, str):  # from the command line
        words = [word for word in seeds.strip("[]").split(",") if word.strip()]
        seeds = int(seeds) if seeds.isdecimal() else words
    if isinstance(seeds, int) and not isinstance(seeds, bool):
        seeds = range(seeds)
    chosen = [single] if pinned else in_grid or ([single] if seeds is None else seeds)
    return _values([parse_general({"seed": s}).seed for s in _values(chosen, "seeds")], "seeds")


def _named(tables: Any, part: str, fixed: Settings, inputs: Inputs) -> Named:
    """Return the variants or the cases; one without a name, if there are none."""
    if not isinstance(tables, Mapping):
        raise InputError(f"{part} must be named tables, as in [{part}.NAME].")
    named = {str(n): inputs.named(_table(table, f"{part}.{n}")) for n, table in tables.items()}
    return {n: _plain(_without(fixed, t), f"{part}.{n}") for n, t in named.items()} or {"": {}}


def _varied(parts: dict[str, Iterable[Settings]]) -> list[str]:
    owners: dict[str, str] = {}
    for part, tables in parts.items():
        for key in itertools.chain(*tables):
            if key in (*_OF_THE_SWEEP, "seed", "out"):
                raise InputError(f"{key} cannot be set under {part}: it is for the whole sweep.")
            if owners.setdefault(key, part) != part:
                raise InputError(f"{key} is set under both {owners[key]} and {part}. Keep one.")
    return list(owners)


def _refuse_empty(variants: Named, base: Settings) -> None:
    """An empty ``[variants.fedavg]`` would print another method's results under that name."""
    for name, settings in variants.items():
        if name in STRATEGIES.names() and not settings and name not in _method_in(base).split(", "):
            raise InputError(f'variants.{name} sets nothing. Give it strategy.name = "{name}".')


def _baseline(named: Any, cells: list[Cell], overridden: bool) -> str:
    methods = list(dict.fromkeys(cell.method for cell in cells))
    if named in methods:
        return str(named)
    if named is not None and not (overridden and len(methods) == 1):
        raise InputError(f"baseline: no method is called {named!r}. {nearest(str(named), methods)}")
    return "fedavg" if "fedavg" in methods else methods[0]
