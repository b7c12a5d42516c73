"""A cell's id: a hash of what decides its result, so that a changed cell is a missing one.

Ids name folders that users keep. A change to how they are made needs a new sweep format.
"""

import hashlib
import json
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import joblib

from fedsift.config import user_code
from fedsift.config.schema import IN_MEMORY
from fedsift.core.errors import InputError
from fedsift.data.images.items import ITEMS
from fedsift.data.paths import expand_paths
from fedsift.sweeps.code_digests import code_digest, reference_digest
from fedsift.sweeps.user_methods import plugin_targets

_FILE_KEYS = ("data.path", "data.test", "data.edges", "data.decisions", "privacy.public")
# These keys may also hold a name, such as a model's. `parse` has made any path absolute.
_MAYBE_FILE_KEYS = ("model.weights", "model.backbone", "noise.matrix", "sites.partition")


class CellHasher:
    """Computes cells' ids, and reads each data file only once for that.

    Args:
        frames: The data that was passed from Python, by its name in the settings.
        out: The sweep's folder, which is left out if it lies inside a data folder.
    """

    def __init__(self, frames: dict[str, Any], out: Path) -> None:
        self._frames = frames
        self._out = out.resolve()
        self._digests: dict[tuple[str, ...], str] = {}

    def ids(self, settings: dict[str, Any], seeds: list[int]) -> dict[int, str]:
        """Return a cell's id for each seed. A file counts by its content, and not by its folder."""
        parts = {key: _canonical(value) for key, value in settings.items()}
        for key in settings.keys() & {*_FILE_KEYS, *_MAYBE_FILE_KEYS}:
            value = settings[key]
            paths = (value,) if isinstance(value, str) else tuple(value)
            if key in _FILE_KEYS or self._is_file_or_frame(str(paths[0])):
                if paths not in self._digests:
                    self._digests[paths] = self._data_digest(paths)
                parts[key] = self._digests[paths]
        parts.pop("data.download", None)
        # Stored cells without this key had clean validation labels. So that they keep their ids,
        # the key counts only where validation labels are noisy.
        validation_labels = parts.pop("data.validation-labels", "noisy")
        if parts.get("data.validation-fraction") and validation_labels == "noisy":
            parts["data.validation-labels"] = validation_labels
        if "data.name" in parts:  # a built-in set is the same in any folder
            parts.pop("data.path", None)
        text = json.dumps([parts, _user_code_digests(settings)], sort_keys=True)
        return {seed: hashlib.sha256(f"{text}{seed}".encode()).hexdigest()[:12] for seed in seeds}

    def _is_file_or_frame(self, value: str) -> bool:
        return os.path.isabs(value) or value in self._frames  # noqa: PTH117

    def _data_digest(self, paths: tuple[str, ...]) -> str:
        """Hash the files, the data frames or the other object that one setting names."""
        if not paths[0].startswith(IN_MEMORY):
            return self._files_digest(paths)
        if hasattr(self._frames[paths[0]], "columns"):
            return self._frames_digest(paths)
        return str(joblib.hash(self._frames[paths[0]]))

    def _frames_digest(self, paths: tuple[str, ...]) -> str:
        columns: list[Any] = []
        image_digests = []
        for path in paths:
            frame = self._frames[path]
            for name, column in frame.items():
                values = column.tolist() if column.dtype.kind == "O" else column.to_numpy()
                columns.append((path, name, values))
            images = frame.attrs.get(ITEMS)
            if images and not images.as_bytes:
                image_digests.append(code_digest(images.rows))
        return str(joblib.hash(columns + image_digests))

    def _files_digest(self, patterns: tuple[str, ...]) -> str:
        try:
            paths = expand_paths(patterns, "")
        except InputError:  # the check of the cell reports it, unless a cluster has the files
            return str(patterns)
        root = os.path.commonpath([path.parent for path in paths])
        digest = hashlib.sha256()
        for path in paths:
            files = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
            for file in files:
                if file.resolve().is_relative_to(self._out):
                    continue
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


def _user_code_digests(settings: dict[str, Any]) -> list[str]:
    """Hash each method or network of the user's own, as its author may be editing it."""
    digests = []
    for target in plugin_targets(settings):
        with suppress(ImportError, OSError, AttributeError, TypeError):
            spec: Any = find_spec(target.partition(":")[0])
            digests.append(hashlib.sha256(Path(spec.origin).read_bytes()).hexdigest())
    return digests + [reference_digest(name) for name in user_code.references_in(settings)]
