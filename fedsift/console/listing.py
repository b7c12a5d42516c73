"""``fedsift list``."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from rich.console import Console
from rich.table import Table

from fedsift.config.parse import fields
from fedsift.config.registry import STRATEGIES, TRAINERS, Registry
from fedsift.config.schema import Config
from fedsift.data.built_in.catalogue import DATA_SETS
from fedsift.models.inference.frozen import SHORT_NAMES
from fedsift.models.networks.backbones import BACKBONES, LIBRARY, OWN


def show_listing() -> None:
    general = fields(Config)
    _show("Strategies (strategy.name)", _summaries(STRATEGIES))
    _show("Trainers (trainer.name)", _summaries(TRAINERS))
    models = BACKBONES | {"NAME, timm/NAME": LIBRARY, "package.module:function": OWN}
    _show("Models (model.name)", [(name, model.summary) for name, model in models.items()])
    _show("Frozen encoders (model.backbone)", SHORT_NAMES.items())
    _show("Data sets (data.name)", [(name, data.summary) for name, data in DATA_SETS.items()])
    _show("Keys, with their defaults", describe_keys(general))
    for registry in (STRATEGIES, TRAINERS):
        for name in registry.names():
            found = fields(registry.line(name).settings, registry.key.removesuffix("name"))
            own = {key: field for key, field in found.items() if key not in general}
            _show(f"Keys with {registry.key}={name}", describe_keys(own))
    for name in STRATEGIES.names():
        changed = [
            (model, " ".join(f"{key}={value}" for key, value in defaults.items()))
            for model, defaults in vars(STRATEGIES[name]).get("model_defaults", {}).items()
        ]
        _show(f"Defaults that strategy.name={name} changes, by model", changed)


def _summaries(registry: Registry[Any, Any]) -> list[tuple[str, str]]:
    return [(name, (registry[name].__doc__ or "").split("\n")[0]) for name in registry.names()]


def describe_keys(found: Mapping[str, FieldInfo]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for key, field in found.items():
        default = "" if field.default in (None, ()) else str(field.default).lower()
        kinds = (field.annotation, *get_args(field.annotation))
        choices = [c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
        meaning = f"{field.description or ''}" + (f" ({', '.join(choices)})" if choices else "")
        rows.append((key, default, meaning))
    return rows


def _show(title: str, rows: Iterable[tuple[str, ...]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    if table.rows:
        console = Console(markup=False, highlight=False)
        console.print(title, style="bold")
        console.print(table, "")
