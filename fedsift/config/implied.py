"""Defaults that follow from the command or from other settings, before any row is read."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsift.config.registry import STRATEGIES
from fedsift.config.schema import AT_SITES, IN_MEMORY, Config, is_user_partition, key_of


def implied_settings(config: Config, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that other settings imply. The user's own values win over them.

    Args:
        config: The settings as parsed so far.
        settings: The same under dotted keys, which shows which keys were set.
    """
    implied: dict[str, Any] = {"noise.kind": default_noise_kind(settings)}
    if config.noise.kinds:
        implied["noise.sites"] = 1.0
    elif config.noise.matrix:  # a matrix has its own rates, so it applies unchanged at every site
        implied |= {"noise.sites": 1.0, "noise.rate": 1.0}
        if not config.noise.range:
            implied["noise.spread"] = "fixed"
    if config.data.validation_fraction:
        # This default is written to config.toml, as a stored run without the key had clean labels.
        implied["data.validation-labels"] = "noisy"
    if "data.path" not in settings:
        implied["data.name"] = "digits"
    if _needs_simulated_partition(config, settings):
        implied |= _partition_defaults(config, settings)
    if config.audit.all_rows and config.data.is_graph():  # a test node's site lacks its label
        implied["data.test-fraction"] = 0.0
    if config.privacy.per_row:  # the fewer sites may answer, the more noise each must add
        implied |= {"privacy.level": "masked", "sites.quorum": 1.0}
    if config.model.weights:
        implied["model.pretrained"] = True
    return implied


def default_noise_kind(settings: Mapping[str, Any]) -> str:
    """Return the default of ``noise.kind``. The user's own labels are not corrupted unasked."""
    if settings.get("noise.kinds"):
        return "none"
    if "noise.matrix" in settings:
        return "matrix"
    if "noise.pairs" in settings:
        return "pairs"
    return "none" if "data.path" in settings else "symmetric"


def _needs_simulated_partition(config: Config, settings: Mapping[str, Any]) -> bool:
    """Say whether it is already clear that one of fedsift's partitions will share the rows."""
    data = config.data
    if data.is_deployed() or "data.site" in settings:
        return False
    if config.sites.partition == "files" or is_user_partition(config.sites.partition):
        return False
    # If no key says how to share the user's tables, that depends on the files, which are unread.
    is_user_table = "data.path" in settings and data.is_table() and not data.is_graph()
    return not is_user_table or "sites.count" in settings or "sites.partition" in settings


def _partition_defaults(config: Config, settings: Mapping[str, Any]) -> dict[str, Any]:
    is_built_in = "data.name" in settings or "data.path" not in settings
    if "sites.partition" in settings:
        partition = settings["sites.partition"]
    elif is_built_in:
        partition = "bernoulli-dirichlet"
    elif config.data.is_graph():
        partition = "community"
    else:
        partition = "iid"
    alpha = 5.0 if partition == "bernoulli-dirichlet" else 0.5
    return {"sites.count": 10, "sites.partition": partition, "sites.alpha": alpha}


def absolute_paths(config: Config, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that name files, made absolute so that config.toml works anywhere."""
    keys = ["data.path", "data.test", "data.edges", "data.decisions", "privacy.public"]
    # These keys hold a path for some values only.
    if os.path.isdir(config.model.backbone or ""):  # noqa: PTH112
        keys.append("model.backbone")
    if (config.sites.partition or "").endswith(".json"):
        keys.append("sites.partition")
    if isinstance(config.noise.matrix, str):
        keys.append("noise.matrix")
    if (config.model.weights or "").endswith(".safetensors"):
        keys.append("model.weights")
    return {key: _absolute(settings[key]) for key in keys if key in settings}


def _absolute(paths: Any) -> Any:
    """Make a path, a glob or a list of them absolute."""
    if isinstance(paths, list | tuple):
        return [_absolute(path) for path in paths]
    pattern = str(paths)
    if pattern.startswith((IN_MEMORY, AT_SITES)):
        return pattern
    path = Path(pattern).expanduser()
    if glob.has_magic(pattern) and not path.exists():
        # The working directory's name may itself hold characters that a glob would expand.
        return str(Path(glob.escape(str(Path.cwd()))) / path)
    return str(path.absolute())


def with_audit_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Add the defaults of ``fedsift audit`` to the user's settings.

    The strategy is ``auto``, unless a setting calls for another one. A key that only fedcova-plus
    has selects fedcova-plus. A named trainer, differential privacy, or any other key that sift
    lacks leaves the strategy to the rules of ``fedsift run``.
    """
    defaults: dict[str, Any] = {"audit.all-rows": True, "privacy.level": "auto"}
    strategy_keys = {key for key in settings if key.startswith("strategy.")}
    keys_beyond_sift = strategy_keys - _keys_of("sift")
    keys_of_plus_only = _keys_of("fedcova-plus") - _keys_of("fedcova")
    names_trainer = settings.get("trainer.name", "auto") != "auto"
    if keys_beyond_sift & keys_of_plus_only:
        defaults["strategy.name"] = "fedcova-plus"
    elif not (keys_beyond_sift or names_trainer or "privacy.epsilon" in settings):
        defaults["strategy.name"] = "auto"
    return defaults | settings


def _keys_of(strategy: str) -> set[str]:
    section = STRATEGIES.line(strategy).settings
    return {f"strategy.{key_of(name)}" for name in section.model_fields}
