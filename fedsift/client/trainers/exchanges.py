"""The server's calls to the exchanges that trainers make for themselves, under any strategy."""

from fedsift.client.shared_model import SharedModel
from fedsift.config.registry import TRAINERS
from fedsift.config.schema import Config
from fedsift.core.federation import Federation
from fedsift.core.tensors import Tensors, add_prefix
from fedsift.core.trainer import Trainer, TrainerInputs


def trainers_of(federation: Federation) -> dict[str, type[Trainer]]:
    """Return the class of each trainer that any site uses, in the order of their names."""
    names = {site.trainer for site in federation.sites.values()}
    return {name: TRAINERS[name] for name in sorted(names)}


def init_trainers(federation: Federation, config: Config) -> TrainerInputs:
    """Call each trainer's `Trainer.init`, and put its name before the names of its tensors."""
    constants: Tensors = {}
    totals: Tensors = {}
    for name, trainer in trainers_of(federation).items():
        trainer_constants, first_totals = trainer.init(federation, config)
        constants |= add_prefix(name, trainer_constants)
        totals |= add_prefix(name, first_totals)
    return TrainerInputs(constants=constants, totals=totals)


def propagate(federation: Federation, model: SharedModel | None = None) -> None:
    """Have trainers spread the labels across sites or, if a ``model`` is passed, its scores."""
    for trainer in trainers_of(federation).values():
        trainer.propagate(federation, model)
