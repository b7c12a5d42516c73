"""Find strategies and trainers by name, in `STRATEGIES` and `TRAINERS`.

Each built-in method has a line in a table below. The line holds everything that settings are
checked against, so bad settings are refused without loading PyTorch. A method's module is imported
only when its class is asked for, as in ``STRATEGIES["fedavg"]``.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from pydantic import create_model

from fedsift.config import strategies, trainers, user_code
from fedsift.config.kinds import Head
from fedsift.config.schema import StrategySettings, TrainerSettings
from fedsift.core.errors import InputError, nearest

if TYPE_CHECKING:
    from fedsift.core.trainer import Trainer

_BOTH_HEADS: tuple[Head, ...] = ("linear", "covariance")


@dataclass(frozen=True)
class StrategyLine:
    """What is known of a strategy without importing it.

    Attributes:
        target: Its ``module:class``, relative to `fedsift.strategies`.
        settings: The section that declares its ``strategy.*`` keys.
        head: What its network ends in.
        trainer: The trainer that ``trainer.name=auto`` picks for a site with single labels.
        exclusive: Whether it runs with that trainer only, as its own loss would replace any other.
        keeps_trainer: Whether ``auto`` picks that trainer for every site, whatever its labels.
        deploys: Whether it can run in a deployment.
        reference: Whether it is there only to be compared with. The simulator gives it what no
            federated method may have, such as the true labels.
    """

    target: str
    settings: type[StrategySettings] = StrategySettings
    head: Head = "linear"
    trainer: str = "ce"
    exclusive: bool = False
    keeps_trainer: bool = False
    deploys: bool = True
    reference: bool = False

    def runs(self, trainer: str) -> bool:
        """Say whether this strategy can run the trainer of that name."""
        if self.exclusive:
            return trainer == self.trainer
        return self.head in TRAINERS.line(trainer).heads

    def may_pick(self, trainer: str) -> bool:
        """Say whether ``trainer.name=auto`` may pick this trainer for labels that suit it."""
        return not self.keeps_trainer and self.runs(trainer)


@dataclass(frozen=True)
class TrainerLine:
    """What is known of a trainer without importing it.

    Attributes:
        target: Its ``module:class``, relative to `fedsift.client.trainers`.
        settings: The section that declares its ``trainer.*`` keys.
        heads: The heads that it can train. It runs with the strategies that have one of them.
        strategy: The strategy of a run that names this trainer and no strategy.
    """

    target: str
    settings: type[TrainerSettings] = TrainerSettings
    heads: tuple[Head, ...] = ("linear",)
    strategy: str = "fedavg"


MethodT = TypeVar("MethodT")
LineT = TypeVar("LineT", StrategyLine, TrainerLine)


@dataclass(frozen=True)
class Registry(Generic[MethodT, LineT]):
    """All strategies, or all trainers.

    A name is that of a built-in method, that of an installed plug-in's entry point, or a reference
    to the user's class, as ``package.module:Class``.

    Attributes:
        key: The setting that names a method of this kind.
        entry_point_group: The group in which plug-ins declare their methods.
        package: The package to which the targets of ``built_in`` are relative.
        built_in: The line of each built-in method, by name.
        rivals: The ``module:class`` of each plug-in that comes with fedsift, by name.
        default_line: The line of a class that inherits from no built-in method.
        base_names: The classes that a method must inherit from, for a message.
        base_attributes: A class that has one of these attributes counts as inheriting from them.
        stand_ins: For a name that the data will decide, the method whose keys apply until then.
    """

    key: str
    entry_point_group: str
    package: str
    built_in: dict[str, LineT]
    rivals: dict[str, str]
    default_line: LineT
    base_names: str
    base_attributes: tuple[str, ...]
    stand_ins: dict[str, str] = field(default_factory=dict)

    def __getitem__(self, name: str) -> type[MethodT]:
        """Import a method's class.

        Raises:
            InputError: The name is unknown, or the class is not a complete method of this kind.
        """
        name = self.stand_ins.get(name, name)
        target = self.target(name)
        if name in self.built_in:
            return cast(type[MethodT], _import_built_in(target))
        if name == target:
            method = user_code.resolve(self.key, target)
        else:  # a plug-in
            method = user_code.load(self.key, target)

        is_class = isinstance(method, type)
        if not (is_class and any(hasattr(method, each) for each in self.base_attributes)):
            raise InputError(f"{self.key}: {name} is no subclass of {self.base_names}.")
        missing = list(getattr(method, "__abstractmethods__", ()))
        if missing:
            raise InputError(f"{self.key}: {name} lacks the method {missing[0]}.")
        return cast(type[MethodT], method)

    def names(self) -> list[str]:
        """Return the names of the built-in methods, and then those of the plug-ins."""
        return list(self.built_in | self._plugins())

    def target(self, name: str) -> str:
        """Return a method's full ``module:class``, without importing it."""
        name = self.stand_ins.get(name, name)
        if name in self.built_in:
            return f"{self.package}.{self.built_in[name].target}"
        if user_code.is_reference(name):
            return name
        plugins = self._plugins()
        if name not in plugins:
            raise InputError(f"{self.key}: {name!r} is unknown. {nearest(name, self.names())}")
        return plugins[name]

    def line(self, name: str) -> LineT:
        """Return a method's line.

        A method that is not built in is imported for this. It gets the line of its `base`, with the
        keys of its own ``Settings`` class beside that one's.
        """
        name = self.stand_ins.get(name, name)
        if name in self.built_in:
            return self.built_in[name]
        method: type = self[name]
        line = self.built_in.get(self.base(name), self.default_line)
        if isinstance(line, TrainerLine) and getattr(method, "runs_under_fedcova", False):
            line = replace(line, heads=_BOTH_HEADS)
        if isinstance(line, StrategyLine):
            line = replace(line, exclusive=getattr(method, "has_own_loss", line.exclusive))
        sections: tuple[type, ...] = (*_own_sections(method), line.settings)
        return replace(line, settings=combine_sections(sections))

    def base(self, name: str) -> str:
        """Return the name of the nearest built-in method that a method inherits from, or else "".

        A built-in method is its own base.
        """
        if name in self.built_in or name in self.stand_ins:
            return name
        names_by_target = {self.target(each): each for each in self.built_in}
        for ancestor in self[name].__mro__:
            target = f"{ancestor.__module__}:{ancestor.__name__}"
            if target in names_by_target:
                return names_by_target[target]
        return ""

    def _plugins(self) -> dict[str, str]:
        """Return each plug-in's ``module:class``. An installed one replaces a rival of its name."""
        return self.rivals | installed_plugins(self.entry_point_group)


def _own_sections(method: type) -> list[type[Any]]:
    """Return the nested ``Settings`` classes of a method and of its ancestors, nearest first."""
    namespaces = [vars(ancestor) for ancestor in method.__mro__]
    return [namespace["Settings"] for namespace in namespaces if "Settings" in namespace]


@cache
def combine_sections(sections: tuple[type[Any], ...]) -> type[Any]:
    """Return a section of settings with the keys of all of these. The first that has a key wins."""
    # A class cannot list a base before that base's subclass, and the subclass has its keys anyway.
    bases = []
    for section in dict.fromkeys(sections):
        has_subclass = any(
            other is not section and issubclass(other, section) for other in sections
        )
        if not has_subclass:
            bases.append(section)
    if len(bases) == 1:
        return bases[0]
    # The keys keep their docstrings. To look for new ones, pydantic would search every module.
    options = {"use_attribute_docstrings": False}
    combined: type[Any] = create_model("Settings", __base__=tuple(bases), __cls_kwargs__=options)
    return combined


@cache
def installed_plugins(group: str) -> dict[str, str]:
    """Return the ``module:class`` of each installed entry point in a group, by name."""
    return {point.name: point.value for point in entry_points(group=group)}


_import_built_in = cache(resolve_name)  # a class is asked for at each site in each round

_STRATEGIES = {  # each is a `Strategy`, or an `Aggregator`
    "fedcova": StrategyLine(
        "fedcova.strategy:FedCova", strategies.FedCovaSettings, head="covariance", trainer="cova"
    ),
    "fedcova-plus": StrategyLine(
        "fedcova_plus.strategy:FedCovaPlus", strategies.FedCovaPlusSettings
    ),
    "sift": StrategyLine("sift.strategy:Sift", strategies.FedAvgMSettings),
    "fedavg": StrategyLine("fedavg:FedAvg"),
    "fedsgd": StrategyLine("fedsgd:FedSgd"),
    "ridge": StrategyLine("ridge:Ridge", trainer="dpcls", exclusive=True),
    "solo": StrategyLine("solo:Solo", deploys=False),
    "fedcorr": StrategyLine(
        "baselines.fedcorr:FedCorr", strategies.FedCorrSettings, keeps_trainer=True
    ),
    "fednoro": StrategyLine(
        "baselines.fednoro:FedNoRo", strategies.FedNoRoSettings, exclusive=True
    ),
    "rofl": StrategyLine("baselines.rofl:RoFL", strategies.RoFLSettings, exclusive=True),
    "fedned": StrategyLine(
        "baselines.fedned:FedNed", strategies.FedNedSettings, keeps_trainer=True
    ),
    "fedgr": StrategyLine("baselines.fedgr:FedGR", strategies.FedGRSettings, exclusive=True),
    "fedprox": StrategyLine("baselines.fedprox:FedProx", strategies.FedProxSettings),
    "fedavgm": StrategyLine("baselines.fedavgm:FedAvgM", strategies.FedAvgMSettings),
    "fedadam": StrategyLine("baselines.fedadam:FedAdam", strategies.FedAdamSettings),
    "median": StrategyLine("baselines.coordinatewise:Median"),
    "trimmed-mean": StrategyLine(
        "baselines.coordinatewise:TrimmedMean", strategies.TrimmedMeanSettings
    ),
    "krum": StrategyLine("baselines.krum:Krum", strategies.KrumSettings),
    "clean": StrategyLine("baselines.references:Clean", deploys=False, reference=True),
    "pooled": StrategyLine("baselines.references:Pooled", deploys=False, reference=True),
}

_TRAINERS = {
    "ce": TrainerLine("losses:CrossEntropy"),
    "cova": TrainerLine("losses:Cova", heads=("covariance",), strategy="fedcova"),
    "dpcls": TrainerLine(
        "dpcls:Dpcls", trainers.DpclsSettings, heads=_BOTH_HEADS, strategy="ridge"
    ),
    "labelprop": TrainerLine(
        "labelprop:LabelProp", trainers.LabelPropSettings, heads=_BOTH_HEADS, strategy="fedcova"
    ),
    "pta": TrainerLine("pta:Pta", trainers.PtaSettings, heads=_BOTH_HEADS, strategy="fedsgd"),
    "clex": TrainerLine("clex:Clex", trainers.ClexSettings, heads=_BOTH_HEADS),
    "mlp": TrainerLine("graph_baselines:Mlp", trainers.DiffusionSettings, strategy="fedsgd"),
    "sgc": TrainerLine("graph_baselines:Sgc", trainers.DiffusionSettings, strategy="fedsgd"),
    "appnp": TrainerLine("graph_baselines:Appnp", trainers.AppnpSettings, strategy="fedsgd"),
    "dagnn": TrainerLine("graph_baselines:Dagnn", trainers.DiffusionSettings, strategy="fedsgd"),
    "gce": TrainerLine("losses:Gce", trainers.GceSettings),
    "sce": TrainerLine("losses:Sce", trainers.SceSettings),
    "mixup": TrainerLine("losses:Mixup", trainers.MixupSettings),
    "coteaching": TrainerLine("coteaching:CoTeaching", trainers.CoTeachingSettings),
}

STRATEGIES: Registry[Any, StrategyLine] = Registry(
    key="strategy.name",
    entry_point_group="fedsift.strategies",
    package="fedsift.strategies",
    built_in=_STRATEGIES,
    rivals={"fedelc": "fedsift.rivals.fedelc:FedElc"},
    default_line=StrategyLine(target=""),
    base_names="fedsift.plugin.FedAvg or Aggregator",
    base_attributes=("state_type", "combined"),
    stand_ins={"auto": "sift"},
)

TRAINERS: Registry[Trainer, TrainerLine] = Registry(
    key="trainer.name",
    entry_point_group="fedsift.trainers",
    package="fedsift.client.trainers",
    built_in=_TRAINERS,
    rivals={
        "eac": "fedsift.rivals.eac:Eac",
        "fixmatch": "fedsift.rivals.fixmatch:FixMatch",
        "fedlsr": "fedsift.rivals.fedlsr:FedLsr",
        "proden": "fedsift.rivals.proden:Proden",
    },
    default_line=TrainerLine(target=""),
    base_names="fedsift.plugin.Trainer",
    base_attributes=("soft_labels",),
)
