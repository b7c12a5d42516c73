"""Gather settings from TOML files, KEY=VALUE words and mappings, under dotted keys."""

import codecs
import glob
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsift.config.schema import key_of
from fedsift.core.errors import InputError

Source = str | os.PathLike[str] | Mapping[str, Any]

FORMAT = 1  # of config.toml
MAX_BYTES = 2**20

# A mapping here has the names of sites or classes as keys.
_BY_NAME = (
    *("sites.trainers", "sites.partition", "data.path", "data.test"),
    *("noise.rates", "noise.pairs"),
)


def gather(*sources: Source) -> dict[str, Any]:
    """Merge the sources. A later one wins, and an empty value restores the default."""
    return {key: value for key, value in merged(*sources).items() if not _is_empty(value)}


def merged(*sources: Source) -> dict[str, Any]:
    """Do the same, but keep the empty values, for settings that will go on top of others."""
    flat: dict[str, Any] = {}
    for source in sources:
        if isinstance(source, Mapping):
            flat |= _flatten(source)
        elif isinstance(source, str) and "=" in source and not os.path.isfile(source):  # noqa: PTH113
            key, value = (part.strip() for part in source.split("=", 1))
            quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            flat[key_of(key)] = value[1:-1] if quoted else value
        else:
            flat |= _flatten(read_toml(Path(source)))
    return flat


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


def is_setting(word: object) -> bool:
    """Tell KEY=VALUE and TOML files from the paths of data, which may hold an equals sign."""
    if not isinstance(word, str | os.PathLike):
        return False
    text = os.fspath(word)
    is_pair = isinstance(word, str) and re.match(r"\s*[\w.-]+\s*=", text) and not glob.glob(text)  # noqa: PTH207
    return bool(is_pair) or text.lower().endswith(".toml")


def _flatten(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in mapping.items():
        key = prefix + key_of(str(name))
        if isinstance(value, Mapping) and key not in _BY_NAME:
            flat.update(_flatten(value, f"{key}."))
        else:
            flat[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return flat


def read_toml(path: Path, format: int = FORMAT) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a TOML file, or KEY=VALUE.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: a config file is at most 1 MiB. For data, set data.path.")
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        settings = tomllib.loads(raw.decode("utf-16" if utf16 else "utf-8-sig"))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from None
    if (found := settings.pop("format", format)) != format:
        raise InputError(f"{path} has format {found!r}; this fedsift reads format {format}.")
    return settings
