"""``fedsift list``: print every strategy, trainer, model, data set and key."""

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
from fedsift.models.networks.backbones import BACKBONES, LIBRARY, USER_DEFINED


def show_listing() -> None:
    """Print all that can be chosen by name, and then all keys with their defaults."""
    models = BACKBONES | {"NAME, timm/NAME": LIBRARY, "package.module:function": USER_DEFINED}
    model_rows = [(name, model.summary) for name, model in models.items()]
    data_rows = [(name, data_set.summary) for name, data_set in DATA_SETS.items()]
    _print_section("Strategies (strategy.name)", _summaries(STRATEGIES))
    _print_section("Trainers (trainer.name)", _summaries(TRAINERS))
    _print_section("Models (model.name)", model_rows)
    _print_section("Frozen encoders (model.backbone)", SHORT_NAMES.items())
    _print_section("Data sets (data.name)", data_rows)

    general_keys = fields(Config)
    _print_section("Keys, with their defaults", describe_keys(general_keys))
    _print_method_keys(STRATEGIES, general_keys)
    _print_method_keys(TRAINERS, general_keys)
    for name in STRATEGIES.names():
        title = f"Defaults that strategy.name={name} changes, by model"
        _print_section(title, _model_defaults(name))


def describe_keys(keys: Mapping[str, FieldInfo]) -> list[tuple[str, ...]]:
    """Return a row for each setting: its key, its default, and its meaning with any choices."""
    rows: list[tuple[str, ...]] = []
    for key, field in keys.items():
        default = "" if field.default in (None, ()) else str(field.default).lower()
        meaning = field.description or ""
        choices = _literal_choices(field.annotation)
        if choices:
            meaning += f" ({', '.join(choices)})"
        rows.append((key, default, meaning))
    return rows


def _literal_choices(annotation: Any) -> list[str]:
    """Return the values of a `Literal`, or of those in a union."""
    choices: list[str] = []
    for member in (annotation, *get_args(annotation)):
        if get_origin(member) is Literal:
            choices += get_args(member)
    return choices


def _summaries(registry: Registry[Any, Any]) -> list[tuple[str, str]]:
    """Return each method's name with the first line of its docstring."""
    rows = []
    for name in registry.names():
        docstring = registry[name].__doc__ or ""
        rows.append((name, docstring.split("\n")[0]))
    return rows


def _print_method_keys(registry: Registry[Any, Any], general_keys: Mapping[str, FieldInfo]) -> None:
    """Print, for each strategy or trainer, the keys that it adds to the general ones."""
    prefix = registry.key.removesuffix("name")
    for name in registry.names():
        keys = fields(registry.line(name).settings, prefix)
        added_keys = {key: field for key, field in keys.items() if key not in general_keys}
        _print_section(f"Keys with {registry.key}={name}", describe_keys(added_keys))


def _model_defaults(strategy: str) -> list[tuple[str, str]]:
    """Return the defaults that a strategy sets for each model, without those that it inherits."""
    rows = []
    for model, defaults in vars(STRATEGIES[strategy]).get("model_defaults", {}).items():
        settings = " ".join(f"{key}={value}" for key, value in defaults.items())
        rows.append((model, settings))
    return rows


def _print_section(title: str, rows: Iterable[tuple[str, ...]]) -> None:
    """Print a table under a title, or nothing if it has no rows."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    if table.rows:
        console = Console(markup=False, highlight=False)
        console.print(title, style="bold")
        console.print(table, "")
