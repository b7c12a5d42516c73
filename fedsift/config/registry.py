"""Strategies and trainers by name.

A method's line holds all that settings are checked against, so that a refusal loads no PyTorch.
Its module is imported when its class is first asked for.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from fedsift.config import strategies, trainers
from fedsift.config.kinds import Head
from fedsift.config.schema import StrategySettings, TrainerSettings
from fedsift.core.errors import InputError, nearest

if TYPE_CHECKING:
    from fedsift.core.trainer import Trainer


OWN: Any = None
"""Settings that stand in the method's own file. A refusal then has to wait for its imports."""


@dataclass(frozen=True)
class StrategyLine:
    target: str  # module:class, inside the registry's package
    settings: type[StrategySettings] = StrategySettings
    head: Head = "linear"
    trainer: str = "ce"  # what trainer.name=auto picks for single labels
    exclusive: bool = False  # if so, it runs with no trainer but that
    deploys: bool = True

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
    """The built-in methods of one kind, and those that other packages add as entry points."""

    key: str
    group: str
    package: str
    plain: L
    built_in: dict[str, L]

    def names(self) -> list[str]:
        return list(self.built_in | _installed(self.group))

    def target(self, name: str) -> str:
        """Return a method's ``module:class``, without importing it."""
        if name in self.built_in:
            return f"{self.package}.{self.built_in[name].target}"
        if name not in _installed(self.group):
            raise InputError(f"{self.key}: {name!r} is unknown. {nearest(name, self.names())}")
        return _installed(self.group)[name]

    def line(self, name: str) -> L:
        """Another package's method has its own ``Settings``, and else the line of its parent."""
        if name in self.built_in and self.built_in[name].settings is not OWN:
            return self.built_in[name]
        lines = {self.target(known): line for known, line in self.built_in.items()}
        parents = (f"{parent.__module__}:{parent.__name__}" for parent in self[name].__mro__)
        line = next((lines[parent] for parent in parents if parent in lines), self.plain)
        return replace(line, settings=getattr(self[name], "Settings", line.settings))

    def __getitem__(self, name: str) -> type[T]:
        target = self.target(name)
        try:
            return cast(type[T], _resolved(target))
        except (AttributeError, ImportError) as error:
            raise InputError(f"{self.key}: cannot load {name!r} from {target}: {error}.") from error


_resolved = cache(resolve_name)  # it is asked for each site in each round

# Each is a `Strategy`, or an `Aggregator`.
STRATEGIES: Registry[Any, StrategyLine] = Registry(
    "strategy.name",
    "fedsift.strategies",
    "fedsift.strategies",
    StrategyLine(""),
    {
        "fedcova": StrategyLine(
            "fedcova:FedCova", strategies.FedCovaSettings, "covariance", "cova"
        ),
        "sift": StrategyLine("sift:Sift", strategies.FedAvgMSettings),
        "fedavg": StrategyLine("fedavg:FedAvg"),
        "fedsgd": StrategyLine("fedsgd:FedSgd"),
        "ridge": StrategyLine("ridge:Ridge", trainer="dpcls", exclusive=True),
        "solo": StrategyLine("solo:Solo", deploys=False),
        "fedcorr": StrategyLine(
            "baselines.fedcorr:FedCorr", strategies.FedCorrSettings, exclusive=True
        ),
        "fednoro": StrategyLine(
            "baselines.fednoro:FedNoRo", strategies.FedNoRoSettings, exclusive=True
        ),
        "rofl": StrategyLine("baselines.rofl:RoFL", strategies.RoFLSettings, exclusive=True),
        "fedned": StrategyLine(
            "baselines.fedned:FedNed", strategies.FedNedSettings, exclusive=True
        ),
        "fedprox": StrategyLine("baselines.fedprox:FedProx", strategies.FedProxSettings),
        "fedavgm": StrategyLine("baselines.fedavgm:FedAvgM", strategies.FedAvgMSettings),
        "fedadam": StrategyLine("baselines.fedadam:FedAdam", strategies.FedAdamSettings),
        "median": StrategyLine("baselines.median:Median"),
        "trimmed-mean": StrategyLine(
            "baselines.trimmed_mean:TrimmedMean", strategies.TrimmedMeanSettings
        ),
        "krum": StrategyLine("baselines.krum:Krum", strategies.KrumSettings),
        "clean": StrategyLine("baselines.references:Clean", deploys=False),
        "pooled": StrategyLine("baselines.references:Pooled", deploys=False),
    },
)

_EITHER: tuple[Head, ...] = ("linear", "covariance")

TRAINERS: Registry[Trainer, TrainerLine] = Registry(
    "trainer.name",
    "fedsift.trainers",
    "fedsift.client.trainers",
    TrainerLine(""),
    {
        "ce": TrainerLine("losses:CrossEntropy"),
        "cova": TrainerLine("cova:Cova", heads=("covariance",), strategy="fedcova"),
        "dpcls": TrainerLine("dpcls:Dpcls", trainers.DpclsSettings, _EITHER, "ridge"),
        "labelprop": TrainerLine(
            "labelprop:LabelProp", trainers.LabelPropSettings, _EITHER, "fedcova"
        ),
        "pta": TrainerLine("pta:Pta", trainers.PtaSettings, _EITHER, "fedsgd"),
        "clex": TrainerLine("clex:Clex", trainers.ClexSettings, _EITHER),
        **{
            name: TrainerLine(
                f"graph_baselines:{name.title()}", trainers.DiffusionSettings, strategy="fedsgd"
            )
            for name in ("mlp", "sgc", "appnp", "dagnn")
        },
        "gce": TrainerLine("losses:Gce", trainers.GceSettings),
        "sce": TrainerLine("losses:Sce", trainers.SceSettings),
        "mixup": TrainerLine("losses:Mixup", trainers.MixupSettings),
        "coteaching": TrainerLine("coteaching:CoTeaching", trainers.CoTeachingSettings),
    },
)
