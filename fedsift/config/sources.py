"""Gather settings from TOML files, ``KEY=VALUE`` words and mappings, under dotted keys."""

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
"""The path of a TOML file, a ``KEY=VALUE`` word, or a mapping with dotted or nested keys."""

FORMAT = 1  # of config.toml
_MAX_FILE_BYTES = 2**20

# The value of one of these keys may be a mapping by site or by class, which is not a section.
_KEYS_WITH_MAPPINGS = (
    "sites.trainers",
    "sites.partition",
    "data.path",
    "data.test",
    "noise.kinds",
    "noise.rates",
    "noise.pairs",
)


def gather(*sources: Source) -> dict[str, Any]:
    """Merge sources into one dict with dotted keys.

    A later source wins. An empty value, None or ``""``, restores the key's default.
    """
    settings = gather_with_empty_values(*sources)
    return {key: value for key, value in settings.items() if not _is_empty(value)}


def gather_with_empty_values(*sources: Source) -> dict[str, Any]:
    """Merge sources as `gather` does, but keep empty values, which may later override others."""
    settings: dict[str, Any] = {}
    for source in sources:
        if isinstance(source, Mapping):
            settings |= _flatten(source)
        elif isinstance(source, str) and "=" in source and not os.path.isfile(source):  # noqa: PTH113
            key, _, value = source.partition("=")
            settings[key_of(key.strip())] = _unquote(value.strip())
        else:
            settings |= _flatten(read_toml(Path(source)))
    return settings


def is_setting(word: object) -> bool:
    """Say whether an argument is ``KEY=VALUE`` or a TOML file, as opposed to data.

    The path of a data file may hold an equals sign too, so a word that matches a file is data.
    """
    if not isinstance(word, str | os.PathLike):
        return False
    text = os.fspath(word)
    if text.lower().endswith(".toml"):
        return True
    starts_with_key = isinstance(word, str) and bool(re.match(r"\s*[\w.-]+\s*=", text))
    return starts_with_key and not glob.glob(text)  # noqa: PTH207


def read_toml(path: Path, format: int = FORMAT) -> dict[str, Any]:
    """Return the tables of a TOML file in UTF-8 or UTF-16, without its ``format`` key.

    Raises:
        InputError: The file is missing, too large or invalid, or declares another format.
    """
    try:
        settings = tomllib.loads(read_toml_text(path))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from None

    declared = settings.pop("format", format)
    if declared != format:
        raise InputError(f"{path} has format {declared!r}; this fedsift reads format {format}.")
    return settings


def read_toml_text(path: Path) -> str:
    """Return the text of a TOML file in UTF-8 or UTF-16, with its line ends as they are."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a TOML file, or KEY=VALUE.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise InputError(f"{path}: a config file is at most 1 MiB. For data, set data.path.")

    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig")


def _flatten(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    settings = {}
    for name, value in mapping.items():
        key = prefix + key_of(str(name))
        if isinstance(value, Mapping) and key not in _KEYS_WITH_MAPPINGS:
            settings.update(_flatten(value, f"{key}."))
        elif isinstance(value, os.PathLike):
            settings[key] = os.fspath(value)
        else:
            settings[key] = value
    return settings


def _unquote(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value[1:-1] if is_quoted else value


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)
