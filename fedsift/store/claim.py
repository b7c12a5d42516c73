"""Claim a folder for a run, or to resume it. Light to import, so that a refusal is quick."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import tomli_w
from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from fedsift.config.schema import Config
from fedsift.config.sources import FORMAT, gather
from fedsift.core.errors import InputError, StoreError, some
from fedsift.store.added_keys import ADDED_KEYS
from fedsift.store.files import folder_names, write_durably

# What a run leaves that is killed before its config.toml.
_STARTED = ("start.json", "opening.json", "sites")
_RUN_FILES = (
    *("config.toml", "metrics.jsonl", "checkpoint.safetensors", "result.json", "report.html"),
    *("model.safetensors", "model.json", "sweep.json", *_STARTED),
)
_MAY_CHANGE = (
    *("engine", "workers", "ray.address", "device", "tensorboard"),
    *("sites.quorum", "sites.timeout"),
)
_LOCK_SECONDS = 10  # a killed server may take a moment to let go


class Start(BaseModel):
    """What a run began with, beside its settings.

    All but ``opening`` is start.json, which may be shared. ``opening`` names each column's common
    categories, and so is a private file, opening.json. Format 1 had it inside start.json.
    """

    format: Literal[1, 2] = 2
    id: str = Field(default_factory=lambda: secrets.token_hex(4), pattern="^[0-9a-f]{8}$")
    notes: list[str] = []
    digests: dict[str, str] = {}  # of the data, under the names that a message gives its parts
    opening: dict[str, Any] = {}  # in a deployment: its `RunSpec`, and the sites' totals

    def write(self, folder: Path) -> None:
        text = self.model_dump_json(indent=2, exclude={"opening"}) + "\n"
        write_durably(folder / "start.json", text, shared=True)
        if self.opening:
            write_durably(folder / "opening.json", json.dumps(self.opening, indent=2) + "\n")


def wants_resume(given: dict[str, Any]) -> bool:
    """Take ``resume`` out of the settings, where it may stand beside ``out``."""
    if (word := str(given.pop("resume", False)).lower()) not in ("true", "false"):
        raise InputError(f"resume: expected true or false, not {word!r}.")
    return word == "true"


def run_folder(out: str | os.PathLike[str] | None, resume: bool = False) -> Path:
    """Return the absolute path for a run, refusing one where it would overwrite something."""
    if not out:
        if resume:
            raise InputError("To resume, name the run's folder with --out.")
        return Path("runs", f"{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]).absolute()
    path = Path(out).expanduser().absolute()
    found = [name for name in _RUN_FILES if os.path.lexists(path / name)]
    ours = "start.json" in found and ("config.toml" in found or set(found) <= set(_STARTED))
    if found and not (resume and ours):
        advice = ", or add --resume" if ours and "result.json" not in found else ""
        raise InputError(f"{path} already holds a run ({found[0]}). Choose another folder{advice}.")
    if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
        raise InputError(f"{path} is a file. Choose a folder for the run.")
    return path


def named_run(runs: Path, name: str, resume: bool) -> Path:
    """Return the folder of a deployment's run, whose name each site uses for its own."""
    if folder_names([name])[name] != name:
        raise InputError(f"--run: {name!r} is no plain name for a folder.")
    if not resume and (runs / name / "start.json").exists():
        raise InputError(f"{runs / name} holds a run. Add --resume, or name another with --run.")
    return run_folder(runs / name, resume)


def read_start(path: Path) -> Start | None:
    """Return the start of the run in a folder, if it got as far as its config.toml."""
    return _parsed_start(path) if os.path.isfile(path / "config.toml") else None  # noqa: PTH113


def resumed(path: Path, given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the run in a folder, if it has one, with the given ones on top."""
    if not read_start(path):
        return given
    stored = ADDED_KEYS | gather(path / "config.toml")
    chosen = {key: value for key, value in given.items() if value != "auto" or key in _MAY_CHANGE}
    # With another method or data set, the stored keys would be refused for a less clear reason.
    names = [key for key in chosen if key.endswith(".name")]
    _refuse_changes(path, stored, stored | {key: chosen[key] for key in names})
    return stored | chosen


@contextmanager
def claimed(path: Path, config: Config, start: Start, resume: bool) -> Iterator[Start]:
    """Hold the run folder, which no other process can meanwhile. Yield the run's first start."""
    settings = config.model_dump(mode="json", by_alias=True, exclude_none=True)
    lock = FileLock(path / ".lock")
    try:
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock.acquire(_LOCK_SECONDS * resume)
            if earlier := read_start(run_folder(path, resume)):
                _refuse_changes(path, gather(path / "config.toml"), gather(settings))
                if _is_read_differently(earlier, start):
                    earlier = _migrated(path, earlier, start, config)
                else:
                    _refuse_changed_data(earlier.digests, start.digests)
            else:
                start.write(path)
                text = tomli_w.dumps({"format": FORMAT} | settings)
                write_durably(path / "config.toml", text, shared=True)
        except Timeout:
            raise InputError(f"{path} already holds a run, which is still going.") from None
        except (OSError, StoreError) as error:
            reason = getattr(error.__cause__ or error, "strerror", error)
            raise InputError(f"Cannot start a run in {path}: {reason}.") from None
        yield earlier or start
    finally:
        if lock.is_locked:
            with suppress(OSError):
                (path / ".lock").unlink()
            lock.release()


def _is_read_differently(earlier: Start, start: Start) -> bool:
    """Say whether an earlier release began the run with other rows, though no file has changed."""
    if earlier.format == start.format or earlier.digests == start.digests:
        return False
    return _of_files(start.digests) == _of_files(earlier.digests)


def _migrated(path: Path, earlier: Start, start: Start, config: Config) -> Start:
    """Return the start of such a run. If it is unfinished, it goes back to its first round.

    Its checkpoint and its sites' states are of rows that no longer exist in that form. But under
    differential privacy, the rounds so far have spent their ε. And the first release's rows always
    differ, as it rounded the columns' scales otherwise. Both go on from their checkpoints.
    """
    of_first_release = "data.words" not in gather(path / "config.toml")
    has_other_labels = config.audit.all_rows and config.noise.kind != "none"
    only_rounded = of_first_release and not (config.data.decisions or has_other_labels)
    if (path / "result.json").exists() or config.privacy.epsilon or only_rounded:
        return earlier
    note = "The run began again, as its rows are not those that an earlier release began with."
    migrated = start.model_copy(update={"id": earlier.id, "notes": [*start.notes, note]})
    (path / "checkpoint.safetensors").unlink(missing_ok=True)
    migrated.write(path)
    return migrated


def join_run(path: Path, id: str, digests: dict[str, str]) -> None:
    """Hold a deployed site's folder for a run. That of an earlier run of its name is set aside."""
    start = Start(id=id, digests=digests)
    if (path / "start.json").exists():
        earlier = _parsed_start(path)
        if earlier.id == id:
            if not _is_read_differently(earlier, start):  # if so, it goes on with its new rows
                _refuse_changed_data(earlier.digests, digests)
            return
        path.rename(path.with_name(f"{path.name}~{earlier.id}"))
    if (early := path.with_name(f"{path.name}~{id}")).exists() and not path.exists():
        early.rename(path)  # with its transcript so far
    start.write(path)


def joined_id(path: Path) -> str | None:
    """Return the id of the run that holds a deployed site's folder."""
    return _parsed_start(path).id if (path / "start.json").exists() else None


def _parsed_start(path: Path) -> Start:
    file = path / "start.json"
    try:
        start = Start.model_validate_json(file.read_bytes())
        file = path / "opening.json"
        if file.exists():
            start.opening = json.loads(file.read_bytes())
    except (OSError, ValueError):
        raise InputError(f"{file} is damaged, or of a later format.") from None
    return start


def _of_files(digests: Mapping[str, str]) -> dict[str, str]:
    return {name: digest for name, digest in digests.items() if Path(name).is_absolute()}


def _refuse_changed_data(before: Mapping[str, str], now: Mapping[str, str]) -> None:
    changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    # A changed file shifts the scale of its columns, and so the rows of every site.
    if changed := [name for name in changed if Path(name).is_absolute()] or changed:
        raise InputError(f"The data has changed since the run started: {some(changed)}.")


def _refuse_changes(path: Path, stored: dict[str, Any], now: dict[str, Any]) -> None:
    stored, now = (ADDED_KEYS | settings for settings in (stored, now))
    changes = [
        f"{key} was {stored.get(key, 'unset')} and is now {now.get(key, 'unset')}"
        for key in stored | now
        if key not in _MAY_CHANGE and stored.get(key) != now.get(key)
    ]
    if changes:
        raise InputError(f"Cannot resume {path} with other settings: {some(changes, 4)}.")
