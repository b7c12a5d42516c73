"""Which trainers go with which strategy, and the keys that they bring."""

from functools import cache
from typing import Any

from pydantic import create_model

from fedsift.config.own_code import is_reference
from fedsift.config.registry import STRATEGIES, TRAINERS
from fedsift.config.schema import Config, StrategySettings, TrainerSettings, key_of
from fedsift.core.errors import InputError, nearest

PICKED = ("pta", "dpcls", "labelprop")  # what auto may pick, beside the strategy's own


def for_audit(given: dict[str, Any]) -> dict[str, Any]:
    """Add the audit's defaults to the user's keys.

    The strategy is auto, unless a key calls for another: a trainer that brings its own, a key that
    is not sift's, or differential privacy. A key of fedcova-plus that fedcova lacks calls for that.
    """
    defaults: dict[str, Any] = {"audit.all-rows": True, "privacy.level": "auto"}
    other_keys = {key for key in given if key.startswith("strategy.")} - _keys_of("sift")
    has_trainer = given.get("trainer.name", "auto") != "auto"
    if other_keys & (_keys_of("fedcova-plus") - _keys_of("fedcova")):
        defaults["strategy.name"] = "fedcova-plus"
    elif not (other_keys or has_trainer or "privacy.epsilon" in given):
        defaults["strategy.name"] = "auto"
    return defaults | given


def _keys_of(strategy: str) -> set[str]:
    return {f"strategy.{key_of(name)}" for name in STRATEGIES.line(strategy).settings.model_fields}


def paired_strategy(named: object, trainer: str, chosen: list[str]) -> str:
    """Return the strategy, which a trainer named alone brings along. Refuse unfit pairs.

    ``chosen`` are the trainers that single sites have chosen.
    """
    for name in chosen:
        if name not in (known := ["auto", *TRAINERS.names()]) and not is_reference(name):
            raise InputError(f"sites.trainers: {name!r} is unknown. {nearest(name, known)}")
    partner = StrategySettings().name
    if trainer != "auto":
        partner = TRAINERS.line(trainer).strategy
        if not all(name == "auto" or _runs(partner, name) for name in chosen):
            partner = "fedavg"
    strategy = str(named or partner)
    for name in [trainer, *chosen]:
        if name != "auto" and not _runs(strategy, name):
            pairs = [f"{other} + {name}" for other in STRATEGIES.names() if _runs(other, name)]
            pairs += [f"{strategy} + {t}" for t in TRAINERS.names() if _runs(strategy, t)]
            own = strategy == "fedcova" and name not in TRAINERS.built_in
            raise InputError(
                f"strategy.name={strategy} cannot run the trainer {name}"
                f"{', which does not set runs_under_fedcova' * own}. "
                f"These pairs work: {', '.join(pairs)}."
            )
    return strategy


def _runs(strategy: str, trainer: str) -> bool:
    return STRATEGIES.line(strategy).runs(trainer)


def trainer_settings(strategy: str, trainer: str, chosen: list[str]) -> type[TrainerSettings]:
    """Return the section that has the keys of every trainer which some site may use."""
    sections = [TRAINERS.line(name).settings for name in _usable(strategy, {trainer, *chosen})]
    return _joined(tuple(dict.fromkeys(sections)))


def possible_trainers(config: Config) -> list[str]:
    """Return every trainer that some site may use."""
    named = {config.trainer.name, *(config.sites.trainers or {}).values()}
    return _usable(config.strategy.name, named)


def _usable(strategy: str, names: set[str]) -> list[str]:
    if "auto" in names:
        names |= {STRATEGIES.line(strategy).trainer, *(n for n in PICKED if _runs(strategy, n))}
    return sorted(names - {"auto"})


@cache
def _joined(sections: tuple[type[TrainerSettings], ...]) -> type[TrainerSettings]:
    leaves = [s for s in sections if not any(o is not s and issubclass(o, s) for o in sections)]
    return leaves[0] if len(leaves) == 1 else create_model("Trainers", __base__=tuple(leaves))
