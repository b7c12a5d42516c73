"""Check settings, and fill in the defaults that follow from other settings."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from fedsift.config.graph_file import table_keys
from fedsift.config.limits import check_deployment, check_privacy
from fedsift.config.pairs import paired_strategy, trainer_settings
from fedsift.config.registry import STRATEGIES
from fedsift.config.schema import (
    AT_SITES,
    IN_MEMORY,
    Config,
    Section,
    is_own_partition,
    key_of,
    listed,
)
from fedsift.config.strategies import PUBLISHED_FEDCOVA, FedCovaSettings
from fedsift.core.errors import InputError, nearest

S = TypeVar("S", bound=Section)


def fields(section: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    """Return a section's fields under their dotted keys."""
    found = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            found.update(fields(type(field.default), f"{name}."))
        else:
            found[prefix + key_of(name)] = field
    return found


def parse_general(given: Mapping[str, Any]) -> Config:
    """Check all but the methods' own keys. Looking those up may import a plugin, which is slow."""
    general = {k: v for k, v in given.items() if not k.startswith(("strategy.", "trainer."))}
    config = _validate(Config, general)
    if config.data.path and (keys := table_keys(listed(config.data.path)[0])):
        config = _validate(Config, general := keys | general)
    _refuse_conflicts(config, given)
    check_deployment(config)
    return _validate(Config, general | _implied(config, general))


def parse(given: Mapping[str, Any]) -> Config:
    """Return the config for dotted keys, or raise an `InputError` that names the bad one."""
    if _is_published(given):
        given = PUBLISHED_FEDCOVA | dict(given)
    config = parse_general(given)
    trainer = str(given.get("trainer.name", "auto"))
    chosen = list((config.sites.trainers or {}).values())
    named = given.get("strategy.name")
    if config.privacy.per_row and named in (None, "auto"):
        named = "sift"
    strategy = paired_strategy(named, trainer, chosen)
    settings = dict(given) | {"strategy.name": strategy, "trainer.name": trainer}
    trainers = trainer_settings(strategy, trainer, chosen)
    methods = {
        "strategy": _validate(STRATEGIES.line(strategy).settings, settings, "strategy.", strategy),
        "trainer": _validate(trainers, settings, "trainer.", trainer),
    }
    if config.audit.judge == "kernel" and strategy == "solo":
        raise InputError("audit.judge=kernel needs exchanges, and solo makes none.")
    config = config.model_copy(update=methods)
    check_privacy(config)
    if config.data.is_deployed() and not STRATEGIES.line(strategy).deploys:
        raise InputError(f"strategy.name={strategy} is for comparison, and cannot be deployed.")
    return config


def _is_published(given: Mapping[str, Any]) -> bool:
    """Read ``strategy.published``, on which the other keys depend. A plugin's is its own."""
    key = "strategy.published"
    if key not in given or given.get("strategy.name", "fedcova") != "fedcova":
        return False
    return bool(_validate(FedCovaSettings, {key: given[key]}, "strategy.").published)


def validated(section: type[S], arguments: Mapping[str, Any]) -> S:
    """Return a section for arguments in Python's spelling."""
    return _validate(section, {key_of(name): value for name, value in arguments.items()})


def _validate(section: type[S], flat: Mapping[str, Any], prefix: str = "", owner: str = "") -> S:
    known = fields(section, prefix)
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        if not key.startswith(prefix):
            continue
        if key not in known:
            if f"{key}.name" in known:
                raise InputError(f"Unknown key {key!r}. Did you mean '{key}.name'?")
            where = f" for {owner}" if owner else ""
            raise InputError(f"Unknown key {key!r}{where}. {nearest(key, known)}")
        if isinstance(value, bool) and known[key].annotation not in (bool, bool | None):
            raise InputError(f"{key}: true and false are not valid here.")
        group, _, name = key.removeprefix(prefix).rpartition(".")
        (nested.setdefault(group, {}) if group else nested)[name] = value
    try:
        return section.model_validate(nested)
    except ValidationError as error:
        first = max(error.errors(), key=lambda each: len(each["loc"]))  # of a union, the nearest
        key = prefix + ".".join(map(str, first["loc"][: 1 if prefix else 2]))
        reason = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{key}: {reason}, not {first['input']!r:.200}.") from None


def _refuse_conflicts(config: Config, given: Mapping[str, Any]) -> None:
    def refuse(keys: list[str], reason: str) -> None:
        for key in keys:
            if given.get(key) not in (None, [], ()):
                raise InputError(f"{key} {reason}.")

    data = config.data
    if data.name and isinstance(data.path, tuple):
        raise InputError("data.path must be one folder when data.name is set.")
    tables = ["data.site", "data.drop", "data.edges", "data.keep", "data.decisions"]
    tables += ["data.id", "data.group"]
    if data.name or not data.path:
        columns = ["data.test", "data.label", "data.true-label", *tables]
        refuse(columns, "is for your own files: set data.path, without data.name")
    elif data.suffix() in (".mat", ".npz"):
        refuse(["data.test", *tables], f"is for tables, not for a {data.suffix()} file")
    elif not data.label and not all(map(_may_be_folder, listed(data.path))):
        raise InputError("data.label is missing: name the column to train on.")
    if data.suffix() not in (".mat", ".npz"):
        refuse(["data.split"], "is for a .mat or .npz file that has splits of its own")
    if not data.edges:
        refuse(["data.node"], "needs data.edges")
    if data.is_graph():
        together = "cannot be set for a graph, whose nodes stay together"
        refuse(["data.test", "data.limit", "data.group"], together)
    else:
        unfit = {
            "sites.partition=community": config.sites.partition == "community",
            "sites.crossing=honour": config.sites.crossing == "honour",
            "noise.edges": config.noise.edges,
            "data.labels-per-class": data.labels_per_class,
        }
        if keys := [key for key, is_set in unfit.items() if is_set]:
            raise InputError(f"{keys[0]} needs a graph: an .npz file, or data.edges.")
    if config.sites.partition == "files":
        if not (data.path and data.is_table()):
            raise InputError("sites.partition=files is for your own tables and images.")
        refuse(["sites.count"], "cannot be set when each file is a site")
    if not config.model.backbone:
        refuse(["model.resolution"], "needs model.backbone")
    elif data.path and not (data.name or data.is_table()):
        raise InputError(f"model.backbone needs images or text, not a {data.suffix()} file.")
    if data.site:
        refuse(["sites.count", "sites.partition"], "cannot be set when data.site names the sites")
    if data.is_graph() or data.group or config.privacy.per_row:
        refuse(["data.long-tail"], "does not go with a graph, data.group or privacy.unit=row")
    kind = config.noise.kind or _usual_noise(given)
    if kind == "none" and not config.noise.kind:
        keys = ["noise.rate", "noise.sites", "noise.rates"]
        refuse(keys, "needs noise.kind, which is none with data.path")
    for own in {"matrix", "pairs"} - {kind}:
        refuse([f"noise.{own}"], f"is for noise.kind={own}, not {kind}")
    if kind == "matrix" and not config.noise.matrix:
        raise InputError("noise.kind=matrix needs noise.matrix.")


def _usual_noise(given: Mapping[str, Any]) -> str:
    named = (kind for kind in ("matrix", "pairs") if f"noise.{kind}" in given)
    return next(named, "none" if "data.path" in given else "symmetric")


def _may_be_folder(pattern: str) -> bool:
    """So may a path that is not here, as on a cluster's node. Reading it would say so."""
    return not (pattern.startswith(IN_MEMORY) or os.path.isfile(pattern))  # noqa: PTH113


def _implied(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    implied: dict[str, Any] = {"noise.kind": _usual_noise(given)}
    if config.noise.matrix:  # it has its own rates, and so holds at every site as it is
        implied |= {"noise.sites": 1.0, "noise.rate": 1.0, "noise.spread": "fixed"}
    if "data.path" not in given:
        implied["data.name"] = "digits"
    # How to share the user's own rows, if no key says so, depends on the files.
    open_choice = "data.path" in given and config.data.is_table() and not config.data.is_graph()
    open_choice &= not given.keys() & {"sites.count", "sites.partition"}
    open_choice |= config.data.is_deployed()
    dealt = config.sites.partition != "files" and not is_own_partition(config.sites.partition)
    if "data.site" not in given and not open_choice and dealt:
        built_in = "data.name" in given or "data.name" in implied
        own = "community" if config.data.is_graph() else "iid"
        partition = given.get("sites.partition", "bernoulli-dirichlet" if built_in else own)
        implied["sites.count"] = 10
        implied["sites.partition"] = partition
        implied["sites.alpha"] = 5.0 if partition == "bernoulli-dirichlet" else 0.5
    if config.audit.all_rows and config.data.is_graph():  # a test node's site lacks its label
        implied["data.test-fraction"] = 0.0
    if config.privacy.per_row:  # the fewer sites may answer, the more noise each must add
        implied |= {"privacy.level": "masked", "sites.quorum": 1.0}
    files = ["data.path", "data.test", "data.edges", "data.decisions", "privacy.public"]
    if os.path.isdir(config.model.backbone or ""):  # noqa: PTH112
        files += ["model.backbone"]
    if (config.sites.partition or "").endswith(".json"):
        files += ["sites.partition"]
    if isinstance(config.noise.matrix, str):
        files += ["noise.matrix"]
    if weights := config.model.weights:
        implied["model.pretrained"] = True
        files += ["model.weights"] if weights.endswith(".safetensors") else []
    paths = {key: _anchored(given[key]) for key in files if key in given}
    return {key: value for key, value in implied.items() if key not in given} | paths


def _anchored(paths: Any) -> Any:
    """Make paths and globs absolute, so that config.toml works from any folder."""
    if isinstance(paths, list | tuple):
        return [_anchored(path) for path in paths]
    if (pattern := str(paths)).startswith((IN_MEMORY, AT_SITES)):
        return pattern
    path = Path(pattern).expanduser()
    if glob.has_magic(pattern) and not path.exists():
        return str(Path(glob.escape(str(Path.cwd()))) / path)
    return str(path.absolute())
