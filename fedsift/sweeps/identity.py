"""A cell's id: a hash of what decides its result, so that a changed cell is a missing one.

Ids name folders that users keep. A change to how they are made needs a new sweep format.
"""

import hashlib
import json
import os
import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import joblib

from fedsift.config import user_code
from fedsift.config.registry import STRATEGIES, TRAINERS
from fedsift.config.schema import IN_MEMORY
from fedsift.core.errors import InputError
from fedsift.data.images.items import ITEMS
from fedsift.data.paths import expand
from fedsift.sweeps.code_digest import code_digest

_FILES = ("data.path", "data.test", "data.edges", "data.decisions")
# These name files only where the path is absolute.
_MAYBE_FILES = ("model.weights", "model.backbone", "noise.matrix", "sites.partition")


class Identity:
    def __init__(self, frames: dict[str, Any], out: Path) -> None:
        self._frames = frames
        self._out = out.resolve()
        self._digests: dict[tuple[str, ...], str] = {}

    def of(self, settings: dict[str, Any], seeds: list[int]) -> dict[int, str]:
        """Return the id for each seed. Files count by their content, wherever they lie."""
        parts = {key: _canonical(value) for key, value in settings.items()}
        for key in settings.keys() & {*_FILES, *_MAYBE_FILES}:
            paths = (settings[key],) if isinstance(settings[key], str) else tuple(settings[key])
            if key in _FILES or os.path.isabs(first := str(paths[0])) or first in self._frames:  # noqa: PTH117
                if paths not in self._digests:
                    self._digests[paths] = self._digest(paths)
                parts[key] = self._digests[paths]
        parts.pop("data.download", None)
        if "data.name" in parts:  # the same set, in whichever folder
            parts.pop("data.path", None)
        text = json.dumps([parts, _added_code(settings)], sort_keys=True)
        return {seed: hashlib.sha256(f"{text}{seed}".encode()).hexdigest()[:12] for seed in seeds}

    def _digest(self, patterns: tuple[str, ...]) -> str:
        if patterns[0].startswith(IN_MEMORY) and not hasattr(self._frames[patterns[0]], "columns"):
            return str(joblib.hash(self._frames[patterns[0]]))
        if patterns[0].startswith(IN_MEMORY):
            columns = [
                (path, name, cells.tolist() if cells.dtype.kind == "O" else cells.to_numpy())
                for path in patterns
                for name, cells in self._frames[path].items()
            ]
            items = (self._frames[path].attrs.get(ITEMS) for path in patterns)
            images = [code_digest(own.rows) for own in items if own and not own.as_bytes]
            return str(joblib.hash(columns + images))
        try:
            found = expand(patterns, "")
        except InputError:  # the check of the cell reports it, unless a cluster has the files
            return str(patterns)
        root, digest = os.path.commonpath([path.parent for path in found]), hashlib.sha256()
        for path in found:
            for file in sorted(path.rglob("[!.]*")) if path.is_dir() else [path]:
                if not file.resolve().is_relative_to(self._out):
                    with suppress(OSError), file.open("rb") as content:
                        digest.update(hashlib.file_digest(content, "sha256").digest())
                        digest.update(os.fsencode(file.relative_to(root).as_posix()))
        return digest.hexdigest()


def _canonical(value: Any) -> Any:
    """Make 1, 1.0 and "1" the same, as the schema does."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _added_code(settings: dict[str, Any]) -> list[str]:
    """Hash each method or network of the user's own, as its author may be editing it."""
    trainers = [settings.get("trainer.name"), *settings.get("sites.trainers", {}).values()]
    digests = []
    for registry, names in ((STRATEGIES, [settings.get("strategy.name")]), (TRAINERS, trainers)):
        for name in names:
            if name in registry.names() and name not in registry.built_in:
                with suppress(ImportError, OSError, AttributeError, TypeError):
                    spec: Any = find_spec(registry.target(name).partition(":")[0])
                    digests.append(hashlib.sha256(Path(spec.origin).read_bytes()).hexdigest())
    return digests + [_own_digest(name) for name in user_code.references_in(settings)]


def _own_digest(name: str) -> str:
    """A module counts whole. Of a script or a notebook, only what the object uses does."""
    code = user_code.resolve("A sweep", name)
    module = sys.modules.get(name.partition(":")[0])
    if module and module.__name__ != "__main__" and not re.search("[<#]", name) and module.__file__:
        return hashlib.sha256(Path(module.__file__).read_bytes()).hexdigest()
    return code_digest(code)
