"""Strategies and trainers by name.

A method's line holds all that settings are checked against, so that a refusal loads no PyTorch.
Its module is imported when its class is first asked for.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from fedsift.config import own_code
from fedsift.config import strategies as s
from fedsift.config import trainers as t
from fedsift.config.kinds import Head
from fedsift.config.schema import StrategySettings, TrainerSettings
from fedsift.core.errors import InputError, nearest

if TYPE_CHECKING:
    from fedsift.core.trainer import Trainer


@dataclass(frozen=True)
class StrategyLine:
    target: str  # module:class, inside the registry's package
    settings: type[StrategySettings] = StrategySettings
    head: Head = "linear"
    trainer: str = "ce"  # what trainer.name=auto picks for single labels
    exclusive: bool = False  # if so, it runs with no trainer but that
    deploys: bool = True
    reference: bool = False  # whether the simulator gives it what no federated method may have

    def runs(self, trainer: str) -> bool:
        if self.exclusive:
            return trainer == self.trainer
        return self.head in TRAINERS.line(trainer).heads


@dataclass(frozen=True)
class TrainerLine:
    target: str
    settings: type[TrainerSettings] = TrainerSettings
    heads: tuple[Head, ...] = ("linear",)  # it runs with the strategies that have one
    strategy: str = "fedavg"  # the one that it gets when named alone


T = TypeVar("T")
L = TypeVar("L", StrategyLine, TrainerLine)


@cache
def _installed(group: str) -> dict[str, str]:
    return {point.name: point.value for point in entry_points(group=group)}


@dataclass(frozen=True)
class Registry(Generic[T, L]):
    """The built-in methods of one kind, and those that are entry points, and the user's own."""

    key: str
    group: str
    package: str
    plain: L
    built_in: dict[str, L]
    bases: str  # for a message
    marks: tuple[str, ...]  # the attributes by which those classes are known
    stand_ins: dict[str, str] = field(default_factory=dict)  # for names that the data will decide

    def names(self) -> list[str]:
        return list(self.built_in | _installed(self.group))

    def target(self, name: str) -> str:
        """Return a method's ``module:class``, without importing it."""
        name = self.stand_ins.get(name, name)
        if name in self.built_in:
            return f"{self.package}.{self.built_in[name].target}"
        if own_code.is_reference(name):
            return name
        if name not in _installed(self.group):
            raise InputError(f"{self.key}: {name!r} is unknown. {nearest(name, self.names())}")
        return _installed(self.group)[name]

    def line(self, name: str) -> L:
        """Another package's method has its own ``Settings``, and else the line of its parent."""
        name = self.stand_ins.get(name, name)
        if name in self.built_in:
            return self.built_in[name]
        lines = {self.target(known): line for known, line in self.built_in.items()}
        parents = (f"{parent.__module__}:{parent.__name__}" for parent in self[name].__mro__)
        line = next((lines[parent] for parent in parents if parent in lines), self.plain)
        if isinstance(line, TrainerLine) and getattr(self[name], "runs_under_fedcova", False):
            line = replace(line, heads=_EITHER)
        return replace(line, settings=getattr(self[name], "Settings", line.settings))

    def __getitem__(self, name: str) -> type[T]:
        name = self.stand_ins.get(name, name)
        target = self.target(name)
        if name in self.built_in:
            return cast(type[T], _resolved(target))
        found = (own_code.resolve if name == target else own_code.load)(self.key, target)
        if not (isinstance(found, type) and any(hasattr(found, each) for each in self.marks)):
            raise InputError(f"{self.key}: {name} is no subclass of {self.bases}.")
        for method in getattr(found, "__abstractmethods__", ()):
            raise InputError(f"{self.key}: {name} lacks the method {method}.")
        return cast(type[T], found)


_resolved = cache(resolve_name)  # it is asked for each site in each round

_STRATEGIES = {  # each is a `Strategy`, or an `Aggregator`
    "fedcova": StrategyLine("fedcova.strategy:FedCova", s.FedCovaSettings, "covariance", "cova"),
    "fedcova-plus": StrategyLine("fedcova_plus.strategy:FedCovaPlus", s.FedCovaPlusSettings),
    "sift": StrategyLine("sift.strategy:Sift", s.FedAvgMSettings),
    "fedavg": StrategyLine("fedavg:FedAvg"),
    "fedsgd": StrategyLine("fedsgd:FedSgd"),
    "ridge": StrategyLine("ridge:Ridge", trainer="dpcls", exclusive=True),
    "solo": StrategyLine("solo:Solo", deploys=False),
    "fedcorr": StrategyLine("baselines.fedcorr:FedCorr", s.FedCorrSettings, exclusive=True),
    "fednoro": StrategyLine("baselines.fednoro:FedNoRo", s.FedNoRoSettings, exclusive=True),
    "rofl": StrategyLine("baselines.rofl:RoFL", s.RoFLSettings, exclusive=True),
    "fedned": StrategyLine("baselines.fedned:FedNed", s.FedNedSettings, exclusive=True),
    "fedgr": StrategyLine("baselines.fedgr:FedGR", s.FedGRSettings, exclusive=True),
    "fedprox": StrategyLine("baselines.fedprox:FedProx", s.FedProxSettings),
    "fedavgm": StrategyLine("baselines.fedavgm:FedAvgM", s.FedAvgMSettings),
    "fedadam": StrategyLine("baselines.fedadam:FedAdam", s.FedAdamSettings),
    "median": StrategyLine("baselines.coordinatewise:Median"),
    "trimmed-mean": StrategyLine("baselines.coordinatewise:TrimmedMean", s.TrimmedMeanSettings),
    "krum": StrategyLine("baselines.krum:Krum", s.KrumSettings),
    "clean": StrategyLine("baselines.references:Clean", deploys=False, reference=True),
    "pooled": StrategyLine("baselines.references:Pooled", deploys=False, reference=True),
}
_EITHER: tuple[Head, ...] = ("linear", "covariance")
_TRAINERS = {
    "ce": TrainerLine("losses:CrossEntropy"),
    "cova": TrainerLine("losses:Cova", heads=("covariance",), strategy="fedcova"),
    "dpcls": TrainerLine("dpcls:Dpcls", t.DpclsSettings, _EITHER, "ridge"),
    "labelprop": TrainerLine("labelprop:LabelProp", t.LabelPropSettings, _EITHER, "fedcova"),
    "pta": TrainerLine("pta:Pta", t.PtaSettings, _EITHER, "fedsgd"),
    "clex": TrainerLine("clex:Clex", t.ClexSettings, _EITHER),
    "mlp": TrainerLine("graph_baselines:Mlp", t.DiffusionSettings, strategy="fedsgd"),
    "sgc": TrainerLine("graph_baselines:Sgc", t.DiffusionSettings, strategy="fedsgd"),
    "appnp": TrainerLine("graph_baselines:Appnp", t.DiffusionSettings, strategy="fedsgd"),
    "dagnn": TrainerLine("graph_baselines:Dagnn", t.DiffusionSettings, strategy="fedsgd"),
    "gce": TrainerLine("losses:Gce", t.GceSettings),
    "sce": TrainerLine("losses:Sce", t.SceSettings),
    "mixup": TrainerLine("losses:Mixup", t.MixupSettings),
    "coteaching": TrainerLine("coteaching:CoTeaching", t.CoTeachingSettings),
}
STRATEGIES: Registry[Any, StrategyLine] = Registry(
    *("strategy.name", "fedsift.strategies", "fedsift.strategies", StrategyLine(""), _STRATEGIES),
    bases="fedsift.plugin.FedAvg or Aggregator",
    marks=("state_type", "combined"),
    stand_ins={"auto": "sift"},
)
TRAINERS: Registry[Trainer, TrainerLine] = Registry(
    *("trainer.name", "fedsift.trainers", "fedsift.client.trainers", TrainerLine(""), _TRAINERS),
    bases="fedsift.plugin.Trainer",
    marks=("soft_labels",),
)
