"""config.toml: every setting of a run, each with a comment that says where its value came from.

The file is written once, when the run starts. Resuming leaves it as it is, so its comments always
describe how the run was first set up.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedsift.config.origins import Origin
from fedsift.config.schema import Config
from fedsift.config.sources import FORMAT, gather
from fedsift.store.files import write_durably
from fedsift.store.migrations import migrate_settings

_PATH_KEYS = ("path", "test", "edges", "decisions")  # under ``data``


def write_config(folder: Path, config: Config) -> None:
    """Write a run's config.toml."""
    text = tomli_w.dumps({"format": FORMAT} | all_settings(config))
    write_durably(folder / "config.toml", _with_comments(text, config.origins()), shared=True)


def write_reading_settings(folder: Path, config: Config) -> None:
    """Write a deployed site's config.toml: the seed, and how columns and labels are read.

    ``fedsift check`` needs no more. The other settings may name other sites, or the server's files.
    """
    settings = all_settings(config)
    data = {key: value for key, value in settings["data"].items() if key not in _PATH_KEYS}
    text = tomli_w.dumps({"format": FORMAT, "seed": settings["seed"], "data": data})
    write_durably(folder / "config.toml", text)


def read_settings(folder: Path) -> dict[str, Any]:
    """Return the settings that a run started with, under dotted keys, whichever release ran it."""
    return migrate_settings(gather(folder / "config.toml"))


def all_settings(config: Config) -> dict[str, Any]:
    """Return every setting that has a value, defaults included, nested by section."""
    return config.model_dump(mode="json", by_alias=True, exclude_none=True)


def _with_comments(text: str, origins: Mapping[str, Origin]) -> str:
    """Append each value's origin to its first line, in the output of `tomli_w.dumps`."""
    lines = []
    table: list[str] = []  # the parts of the current table's name
    for line in text.split("\n"):
        continues_list = line.startswith((" ", "]"))
        if line.startswith("["):
            table = line.strip("[]").split(".")
        elif line and not continues_list:
            name = line.partition(" = ")[0]
            # A key has two parts at most. A third is an entry of a mapping, like sites.trainers.
            key = ".".join([*table, name][:2])
            if key != "format":
                line += f"  # {origins.get(key, Origin.SCHEMA).value}"
        lines.append(line)
    return "\n".join(lines)
