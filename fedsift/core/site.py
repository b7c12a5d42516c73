"""One site, as tasks and trainers see it. Nothing in it leads to a true label."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, SupportsFloat, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsift.core import evidence
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Evidence
from fedsift.core.lazy_rows import LazyRows, Rows
from fedsift.core.seeds import generator
from fedsift.core.tensors import Tensors, where_it_fits

T = TypeVar("T")

# In a site's state:
PROPOSED = "proposed"  # n, the labels that it will adopt, if the server says so
BELIEVED = "believed"  # n × C, a method's weights on each row's class, in place of `memberships`


@dataclass(frozen=True)
class SiteGraph:
    """A site's part of a graph, as SciPy's sparse arrays.

    The nodes with an edge to another site are numbered across the federation, from 0 to B. If
    such edges are dropped, B is 0.
    """

    inner: Any  # n × n, between the site's own nodes
    outer: Any  # n × B, to other sites' nodes
    slots: Any  # n × B, a 1 at the number of each own node on the boundary

    def leak(self) -> NDArray[np.float64]:
        """Return the weight of each node's edges to other sites."""
        return np.asarray(self.outer.sum(1), np.float64)


@dataclass(frozen=True)
class Groups:
    """The rows that belong together, and so must not vouch for each other."""

    MAX_COPIES: ClassVar[int] = 10  # more equal rows than that are different cases

    firsts: NDArray[np.int64]  # for each row, the place of its group's first row
    copies: bool  # whether a group's rows are all the same, and count once

    def __getitem__(self, rows: Any) -> "Groups":
        _, firsts, groups = np.unique(self.firsts[rows], return_index=True, return_inverse=True)
        return Groups(firsts[groups], self.copies)

    @property
    def leading(self) -> NDArray[np.bool_]:
        """Mark each group's first row."""
        return np.asarray(self.firsts == np.arange(len(self.firsts)))


@dataclass
class SiteState:
    """What a site keeps between tasks. It is stored, as the next may reach another worker."""

    load: Callable[[], Tensors]
    changed: bool = False
    logged: dict[str, list[float]] = field(default_factory=dict)  # in this task; see `Site.log`

    @cached_property
    def tensors(self) -> Tensors:
        return self.load()


@dataclass(frozen=True)
class Site:
    name: str
    features: NDArray[Any]  # the rows as the network takes them; maybe `LazyRows`
    evidence: Evidence
    decisions: Decisions | None  # ``evidence`` has them already
    graph: SiteGraph | None
    seed: int
    round: int
    _state: SiteState
    _cache: dict[str, tuple[object, Any]]
    groups: Groups | None = None
    # Where the features are a user's own tensors: what turns them into `prepared` ones.
    prepare: Callable[[NDArray[Any]], NDArray[Any]] | None = None

    @property
    def fixed(self) -> NDArray[np.bool_] | None:
        """The rows whose labels a person has decided."""
        return self.decisions.fixed if self.decisions else None

    def unreviewed(self) -> "Site":
        """Return the site with the single labels that decisions have replaced.

        A review takes out the wrong labels that are easy to see. A judge of what is left would
        conclude that there are none.
        """
        if not (decisions := self.decisions):
            return self
        before = np.where(decisions.checked[:, None], decisions.before, self.evidence)
        return replace(self, evidence=before, decisions=None, _cache=self.cached("before", dict))

    def rng(self, purpose: str = "train") -> np.random.Generator:
        """Return the site's generator for this round, from its start."""
        return generator(self.seed, purpose, self.name, self.round)

    @property
    def state(self) -> Tensors:
        return self._state.tensors

    def store(self, tensors: Tensors) -> None:
        """Add to the state. It lasts only if the server accepts the task's result."""
        self.state.update({name: tensor.detach().cpu() for name, tensor in tensors.items()})
        self._state.changed = True

    def log(self, **metrics: SupportsFloat) -> None:
        """Report numbers. The round's metrics get each one's mean, over the calls and the sites."""
        for name, value in metrics.items():
            number = float(value.detach() if isinstance(value, Tensor) else value)
            self._state.logged.setdefault(name, []).append(number)

    def forget(self, *names: str) -> None:
        for name in names:
            self.state.pop(name, None)
        self._state.changed = True

    def cached(self, key: str, make: Callable[[], T], version: object = None) -> T:
        """Return a value that follows from the data alone, or from it and ``version``.

        It stays in the node's memory, and any other node would make the same.
        """
        if key not in self._cache or self._cache[key][0] != version:
            self._cache[key] = version, make()
        value: T = self._cache[key][1]
        return value

    @property
    def rows(self) -> Rows:
        """The features. Never write to them: under Ray, a machine's workers share their memory."""
        return self.cached("rows", lambda: _without_copy(self.features))

    def rows_on(self, device: str) -> Rows:
        """Return them on the device. They stay on a GPU while it has room to spare."""
        return self.cached(device, lambda: where_it_fits(self.rows, device))

    @property
    def prepared(self) -> NDArray[Any]:
        """The rows as n × d scaled numbers, or n × channels × height × width; maybe `LazyRows`."""
        return self.prepare(self.features) if self.prepare else self.features

    def flat_rows(self) -> NDArray[Any]:
        """Return them as n × d numbers."""
        flat = np.asarray(self.prepared).reshape(len(self.evidence), -1)
        return flat / np.float32(255) if flat.dtype == np.uint8 else flat

    @property
    def given(self) -> Tensor:
        """The given labels, which never change; ``NO_LABEL`` for a row without a single one."""
        return self.cached("given", lambda: torch.from_numpy(evidence.single_labels(self.evidence)))

    @property
    def labels(self) -> Tensor:
        """The labels that training uses: the given ones, until `relabel` replaces them."""
        return self.state.get("labels", self.given)

    def relabel(self, labels: Tensor) -> None:
        self.store({"labels": labels.clone()})

    def hard_memberships(self) -> NDArray[np.float32]:
        """Return n × C weights from the current labels, and from the evidence where it has none."""
        if "labels" not in self.state:
            return evidence.memberships(self.evidence)
        if (labels := self.labels.numpy()).min(initial=0) != NO_LABEL:
            return np.asarray(labels[:, None] == np.arange(self.evidence.shape[1]), np.float32)
        current = evidence.from_labels(labels, self.evidence.shape[1])
        return evidence.memberships(np.where((labels != NO_LABEL)[:, None], current, self.evidence))

    @property
    def memberships(self) -> Tensor:
        """The same, with the trainer's soft labels for the rows without a single label."""
        hard = torch.from_numpy(self.hard_memberships())
        if "soft" not in self.state:
            return hard
        return hard.where((self.labels != NO_LABEL)[:, None], self.state["soft"])


def _without_copy(array: NDArray[Any] | LazyRows) -> Rows:
    if isinstance(array, LazyRows):
        return array
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it is read-only
        return torch.from_numpy(array)
