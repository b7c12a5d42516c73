"""Find the strategies and trainers in a cell's settings that do not come with fedsift."""

from typing import Any

from fedsift.config.registry import STRATEGIES, TRAINERS, Registry
from fedsift.config.user_code import is_reference
from fedsift.sweeps.cells import Settings


def has_user_method(settings: Settings) -> bool:
    """Say whether a cell runs a method that is an installed plug-in, or is ``module:Class``."""
    has_reference = any(is_reference(name) for _, name in _named_methods(settings))
    return has_reference or bool(plugin_targets(settings))


def plugin_targets(settings: Settings) -> list[str]:
    """Return the ``module:class`` of each installed plug-in that a cell runs.

    The plug-ins in `fedsift.rivals` are left out, as they are part of fedsift.
    """
    targets = []
    for registry, name in _named_methods(settings):
        is_plugin = name in registry.names() and name not in registry.built_in
        if is_plugin and registry.target(name) not in registry.rivals.values():
            targets.append(registry.target(name))
    return targets


def _named_methods(settings: Settings) -> list[tuple[Registry[Any, Any], str]]:
    """Return the names of the strategy and of each trainer, each after its registry."""
    strategy = settings.get("strategy.name", "auto")
    trainers = [settings.get("trainer.name", "auto"), *settings.get("sites.trainers", {}).values()]
    return [(STRATEGIES, strategy), *((TRAINERS, trainer) for trainer in trainers)]
