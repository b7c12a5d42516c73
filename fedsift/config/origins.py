"""Where a setting's value comes from, and which origin wins.

For each key, the first of these that has a value wins:

1. The user: files, ``KEY=VALUE`` words and arguments, and what the command adds to them.
2. A preset, which is ``strategy.published``.
3. Other settings. For example, ``data.path`` implies ``noise.kind=none``.
4. The data files: their own splits, and how their rows are shared among sites.
5. The trainer.
6. The strategy.
7. The size of the data, which lowers ``rounds`` for a large table.
8. The model.
9. The schema.

`config.parse` applies 1 to 3 before any row is read. `server.defaults` applies the rest once the
sites have reported their totals, and replaces ``auto`` with a choice. config.toml names the origin
of each value in a comment.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class Origin(Enum):
    """Where a value came from. Each member's text is the comment in config.toml."""

    USER = "set by you or your command"
    PRESET = "from strategy.published"
    IMPLIED = "follows from other settings"
    DATA = "from the data"
    TRAINER = "the trainer's default"
    STRATEGY = "the strategy's default"
    MODEL = "the model's default"
    SCHEMA = "default"
    AUTO = "chosen automatically"


@dataclass(frozen=True)
class Layer:
    """Settings under dotted keys that all have the same origin."""

    origin: Origin
    settings: Mapping[str, Any]


def merge_layers(layers: Sequence[Layer]) -> tuple[dict[str, Any], dict[str, Origin]]:
    """Return each key's value and its origin. The first layer that has a key wins."""
    settings: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    for layer in reversed(layers):
        settings.update(layer.settings)
        origins.update(dict.fromkeys(layer.settings, layer.origin))
    return settings, origins


@dataclass(frozen=True)
class OriginRecord:
    """The values that a config was parsed with, and their origins.

    All records compare equal, so that two configs with the same values do too.
    """

    values: Mapping[str, Any] = field(default_factory=dict, compare=False)
    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False)

    def origin_of(self, key: str, value: Any) -> Origin:
        """Return the origin of a key's current value.

        A value that was put in after parsing counts as chosen automatically. That is how the
        device, the engine and the number of workers are filled in.
        """
        if key in self.origins and self.values.get(key) == value:
            return self.origins[key]
        return Origin.AUTO
