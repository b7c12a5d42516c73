"""Which trainers go with which strategy, and the keys that they bring."""

from functools import cache

from pydantic import create_model

from fedsift.config.registry import STRATEGIES, TRAINERS
from fedsift.config.schema import StrategySettings, TrainerSettings
from fedsift.errors import InputError, nearest

PICKED = ("pta", "dpcls", "labelprop")  # what auto may pick, beside the strategy's own


def paired_strategy(named: object, trainer: str, chosen: list[str]) -> str:
    """Return the strategy, which a trainer named alone brings along. Refuse unfit pairs.

    ``chosen`` are the trainers that single sites have chosen.
    """
    for name in chosen:
        if name not in (known := ["auto", *TRAINERS.names()]):
            raise InputError(f"sites.trainers: {name!r} is unknown. {nearest(name, known)}")
    partner = StrategySettings().name
    if trainer != "auto":
        partner = TRAINERS.line(trainer).strategy
        if not all(name == "auto" or STRATEGIES.line(partner).runs(name) for name in chosen):
            partner = "fedavg"
    strategy = str(named or partner)
    for name in [trainer, *chosen]:
        if name != "auto" and not STRATEGIES.line(strategy).runs(name):
            pairs = [f"{other} + {name}" for other in STRATEGIES.names() if _runs(other, name)]
            pairs += [
                f"{strategy} + {other}" for other in TRAINERS.names() if _runs(strategy, other)
            ]
            raise InputError(
                f"strategy.name={strategy} cannot run the trainer {name}. "
                f"These pairs work: {', '.join(pairs)}."
            )
    return strategy


def _runs(strategy: str, trainer: str) -> bool:
    return STRATEGIES.line(strategy).runs(trainer)


def trainer_settings(strategy: str, trainer: str, chosen: list[str]) -> type[TrainerSettings]:
    """Return the section that has the keys of every trainer which some site may use."""
    names = {trainer, *chosen}
    if "auto" in names:
        names |= {
            STRATEGIES.line(strategy).trainer,
            *(name for name in PICKED if _runs(strategy, name)),
        }
    sections = [TRAINERS.line(name).settings for name in sorted(names - {"auto"})]
    return _joined(tuple(dict.fromkeys(sections)))


@cache
def _joined(sections: tuple[type[TrainerSettings], ...]) -> type[TrainerSettings]:
    leaves = [s for s in sections if not any(o is not s and issubclass(o, s) for o in sections)]
    return leaves[0] if len(leaves) == 1 else create_model("Trainers", __base__=tuple(leaves))
