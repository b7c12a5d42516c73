"""The server's calls to the exchanges that trainers make for themselves, under any strategy."""

from fedsift.client.training import SharedModel
from fedsift.config.registry import TRAINERS
from fedsift.config.schema import Config
from fedsift.core.federation import Federation
from fedsift.core.tensors import Tensors, add_prefix
from fedsift.core.trainer import Trainer, TrainerInputs


def trainers_of(federation: Federation) -> dict[str, type[Trainer]]:
    return {name: TRAINERS[name] for name in sorted({s.trainer for s in federation.sites.values()})}


def init_trainers(federation: Federation, config: Config) -> TrainerInputs:
    constants, totals = Tensors(), Tensors()
    for name, trainer in trainers_of(federation).items():
        fixed, first = trainer.init(federation, config)
        constants |= add_prefix(name, fixed)
        totals |= add_prefix(name, first)
    return TrainerInputs(constants=constants, totals=totals)


def propagate(federation: Federation, model: SharedModel | None = None) -> None:
    """Have trainers spread the labels across sites, or with ``model`` its scores."""
    for trainer in trainers_of(federation).values():
        trainer.propagate(federation, model)
