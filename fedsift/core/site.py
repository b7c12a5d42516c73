"""One site, as tasks and trainers see it. Nothing in it leads to a true label."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, SupportsFloat, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsift.core import evidence
from fedsift.core.arrays import Array
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Evidence
from fedsift.core.lazy_rows import LazyRows, Rows
from fedsift.core.seeds import generator
from fedsift.core.tensors import Tensors, to_device_if_fits

T = TypeVar("T")

# Keys of a site's state that several methods share.
PROPOSED = "proposed"
"""n new labels, which the site adopts if the server says so."""
REPORTED_TARGETS = "offered_targets"
"""n × C, what a method has passed to `Site.report_targets`."""
SUSPICIONS = "offered_suspicions"
"""n, what a task has passed to `Site.suspect`; NaN for a row on which it has no opinion."""
LOSS_SUSPICIONS = "offered_loss_suspicions"
"""n, the same from a loss. They are kept apart, as a trainer's scale is not its strategy's."""


@dataclass(frozen=True)
class SiteGraph:
    """A site's part of a graph, as SciPy's sparse arrays.

    A node with an edge to another site is a *boundary node*. The federation's B boundary nodes are
    numbered from 0. If edges between sites are dropped, B is 0.

    Attributes:
        inner: n × n, the edges between the site's nodes.
        outer: n × B, the edges to other sites' nodes.
        slots: n × B, with a 1 that links each of the site's boundary nodes to its number.
    """

    inner: Any
    outer: Any
    slots: Any

    def leak(self) -> NDArray[np.float64]:
        """Return the total weight of each node's edges to other sites."""
        return np.asarray(self.outer.sum(1), np.float64)


@dataclass(frozen=True)
class Groups:
    """Groups of related rows, such as one patient's visits. Indexing selects rows.

    A row must not vouch for the labels of its own group, so cross-validation leaves out whole
    groups.

    Attributes:
        firsts: n, the index of the first row in each row's group. It serves as the group's id.
        copies: Whether a group's rows are all equal, and so count once.
    """

    MAX_COPIES: ClassVar[int] = 10  # more equal rows than this are taken for different cases

    firsts: NDArray[np.int64]
    copies: bool

    def __getitem__(self, rows: Any) -> "Groups":
        _, firsts, groups = np.unique(self.firsts[rows], return_index=True, return_inverse=True)
        return Groups(firsts[groups], self.copies)

    @property
    def leading(self) -> NDArray[np.bool_]:
        """A mask of each group's first row."""
        return np.asarray(self.firsts == np.arange(len(self.firsts)))


@dataclass
class SiteState:
    """The tensors that a site keeps between tasks, as one task sees them.

    The node saves them after the task, because the site's next task may reach another worker.

    Attributes:
        load: Reads the saved tensors. It is called only if the task uses them.
        changed: Whether they need saving.
        logged: The numbers that this task has passed to `Site.log`, by name.
        _pending: The name, indices and values of each `set_rows` that is yet to be applied.
    """

    load: Callable[[], Tensors]
    changed: bool = False
    logged: dict[str, list[float]] = field(default_factory=dict)
    _pending: list[tuple[str, Tensor, Tensor]] = field(default_factory=list)

    @property
    def tensors(self) -> Tensors:
        """The state, loaded on first use. Reading it applies the pending `set_rows`."""
        for name, indices, values in self._pending:
            self._loaded[name].numpy()[indices.numpy()] = values.cpu().numpy()
        self._pending.clear()
        return self._loaded

    def set_rows(
        self, name: str, indices: Tensor, values: Tensor, initial: Callable[[], Tensor]
    ) -> None:
        """Replace some rows of a tensor, which starts as ``initial()`` if the state lacks it.

        The values stay on their device until the state is next read, so that a training step does
        not wait for a GPU.
        """
        if name not in self._loaded:
            self._loaded[name] = initial()
        self._pending.append((name, indices, values))
        self.changed = True

    @cached_property
    def _loaded(self) -> Tensors:
        return self.load()


@dataclass(frozen=True)
class Site:
    """One data holder's n rows, their labels, and its state.

    A new one is made for each task. What a later task needs goes into `store`, or into `cached` if
    it can be computed again.

    The labels come in four forms. ``evidence`` is what the data says, and `given` its single
    labels. `labels` are those after any correction, and `memberships` are the targets for training.

    Attributes:
        name: The site's name.
        features: The rows as the network takes them. Images may be `LazyRows`.
        evidence: n × C, with any decisions applied. See `core.evidence`.
        decisions: What a reviewer has decided, if anything.
        graph: The site's edges, if its rows are the nodes of a graph.
        seed: The run's seed.
        round: The current round, from 1. It is 0 before the first.
        groups: The rows that belong together, if any do.
        prepare: Turns ``features`` into `prepared` rows, if they are a user's own tensors.
    """

    name: str
    features: NDArray[Any]
    evidence: Evidence
    decisions: Decisions | None
    graph: SiteGraph | None
    seed: int
    round: int
    _state: SiteState
    _cache: dict[str, tuple[object, Any]]  # by key, a version and a value
    groups: Groups | None = None
    prepare: Callable[[NDArray[Any]], NDArray[Any]] | None = None
    _suspicions_key: str = SUSPICIONS

    # Rows

    @property
    def rows(self) -> Rows:
        """The features as a tensor, or as `LazyRows`.

        Never write to them: under Ray, a machine's workers share their memory.
        """
        return self.cached("rows", lambda: _without_copy(self.features))

    def rows_on(self, device: str) -> Rows:
        """Return `rows` on a device, and keep them there. Rows too large for a GPU stay put."""
        return self.cached(device, lambda: to_device_if_fits(self.rows, device))

    @property
    def prepared(self) -> NDArray[Any]:
        """The rows as n × d scaled numbers, or n × channels × height × width; maybe `LazyRows`."""
        return self.prepare(self.features) if self.prepare else self.features

    def flat_rows(self) -> NDArray[Any]:
        """Return the `prepared` rows as n × d numbers, with 8-bit pixels scaled to [0, 1]."""
        flat: NDArray[Any] = np.asarray(self.prepared).reshape(len(self.evidence), -1)
        if flat.dtype == np.uint8:
            flat = flat / np.float32(255)
        return flat

    # Labels

    @property
    def given(self) -> Tensor:
        """The n given labels, which never change; ``NO_LABEL`` for a row without a single one."""
        return self.cached("given", lambda: torch.from_numpy(evidence.single_labels(self.evidence)))

    @property
    def labels(self) -> Tensor:
        """The n labels that training uses: the given ones, until `relabel` replaces them."""
        return self.state.get("labels", self.given)

    def relabel(self, labels: Tensor) -> None:
        """Replace `labels`, for this task and later ones."""
        earlier_labels = self.labels
        self.store({"labels": labels.clone()})
        if REPORTED_TARGETS in self.state:  # what was reported of an earlier label is outdated
            is_changed = self.labels != earlier_labels
            self.report_targets(self.memberships[is_changed], is_changed)

    @property
    def memberships(self) -> Tensor:
        """The n × C targets for training. A row of zeros does not train.

        They are `hard_memberships`, with any soft labels that the trainer has inferred for the rows
        without a single label.
        """
        hard = torch.from_numpy(self.hard_memberships())
        if "soft" not in self.state:
            return hard
        has_label = self.labels != NO_LABEL
        return hard.where(has_label[:, None], self.state["soft"])

    def hard_memberships(self) -> NDArray[np.float32]:
        """Return n × C weights: one-hot for a row's current label, else equal among candidates."""
        if "labels" not in self.state:
            return evidence.memberships(self.evidence)
        labels = self.labels.numpy()
        class_count = self.evidence.shape[1]
        all_labelled = labels.min(initial=0) != NO_LABEL
        if all_labelled:  # a faster way to the same result
            return np.asarray(labels[:, None] == np.arange(class_count), np.float32)
        relabelled = evidence.from_labels(labels, class_count)
        has_label = labels != NO_LABEL
        return evidence.memberships(np.where(has_label[:, None], relabelled, self.evidence))

    @property
    def fixed(self) -> NDArray[np.bool_] | None:
        """A mask of the rows whose labels a person has decided, or None without decisions."""
        return self.decisions.fixed if self.decisions else None

    def unreviewed(self) -> "Site":
        """Return the site with its single labels as they were before any decision.

        A review takes out the wrong labels that are easy to see. An audit of the labels that
        remain would conclude that none is wrong. The result shares this site's state.
        """
        decisions = self.decisions
        if not decisions:
            return self
        before = np.where(decisions.checked[:, None], decisions.before, self.evidence)
        separate_cache: dict[str, tuple[object, Any]] = self.cached("before", dict)
        return replace(self, evidence=before, decisions=None, _cache=separate_cache)

    # What a method offers for scoring. It stays at the site, and changes no training.

    def suspect(self, scores: Tensor | Array, indices: Tensor | Array | None = None) -> None:
        """Offer suspicions of the given labels, to be scored as ``suspicion.row_auroc``.

        A row keeps its score until it gets another. The rows of all sites are ranked together.
        If both a task and a loss offer suspicions, only the task's are scored.

        Args:
            scores: A number for each row, higher for a label that is likelier wrong. NaN is no
                opinion.
            indices: The rows that are scored, such as ``batch.indices``. The default is all n.
        """
        row_count = len(self.evidence)
        no_opinions = partial(torch.full, (row_count,), torch.nan, dtype=torch.float32)
        self._set_rows(self._suspicions_key, "suspect", scores, indices, (), no_opinions)

    def report_targets(
        self, targets: Tensor | Array, indices: Tensor | Array | None = None
    ) -> None:
        """Say which targets a loss uses in place of `memberships`, to be scored as ``labels.*``.

        A row keeps its target until it gets another, or until `relabel` changes its label.

        Args:
            targets: C weights for each row. Zeros mean that the row is left out of training.
            indices: The rows that they are for, such as ``batch.indices``. The default is all n.
        """
        row_shape = (self.evidence.shape[1],)
        self._set_rows(
            REPORTED_TARGETS,
            "report_targets",
            targets,
            indices,
            row_shape,
            lambda: self.memberships,
        )

    def for_loss(self) -> "Site":
        """Return the site for a `Batch`: the same, but `suspect` writes to `LOSS_SUSPICIONS`."""
        return replace(self, _suspicions_key=LOSS_SUSPICIONS)

    def _set_rows(
        self,
        name: str,
        caller: str,
        values: Tensor | Array,
        indices: Tensor | Array | None,
        row_shape: tuple[int, ...],
        initial: Callable[[], Tensor],
    ) -> None:
        """Check a user's values for some rows, and pass copies to `SiteState.set_rows`.

        Args:
            name: The tensor's key in the state.
            caller: The name of the public method, for the error's message.
            values: One entry for each of the rows.
            indices: The rows, as indices or as a mask. None stands for all n.
            row_shape: The shape that each entry must have.
            initial: Makes the whole tensor, if the state lacks it.
        """
        if indices is None:
            indices = torch.arange(len(self.evidence))
        indices = torch.as_tensor(indices).to("cpu", copy=True)
        values = torch.as_tensor(values).detach().to(torch.float32, copy=True)
        if indices.dtype == torch.bool:
            indices = indices.nonzero().flatten()
        expected = (len(indices), *row_shape)
        if values.shape != expected:
            raise ValueError(
                f"site.{caller} needs the shape {expected}, and got {tuple(values.shape)}."
            )
        self._state.set_rows(name, indices, values, initial)

    # State, random draws and metrics

    @property
    def state(self) -> Tensors:
        """The tensors that tasks have stored. Change them only through `store` and `forget`."""
        return self._state.tensors

    def store(self, tensors: Tensors) -> None:
        """Add tensors to the state. They last only if the server accepts the task's result."""
        self.state.update({name: tensor.detach().cpu() for name, tensor in tensors.items()})
        self._state.changed = True

    def forget(self, *names: str) -> None:
        """Remove these tensors from the state, if it has them."""
        for name in names:
            self.state.pop(name, None)
        self._state.changed = True

    def cached(self, key: str, make: Callable[[], T], version: object = None) -> T:
        """Return the result of ``make``, computing it only once for each node.

        The value stays in the node's memory and is not saved, so any other node must be able to
        make the same one.

        Args:
            key: The value's name.
            make: Computes it, from the site's data and ``version`` alone.
            version: When this changes, the value is computed again.
        """
        if key not in self._cache or self._cache[key][0] != version:
            self._cache[key] = (version, make())
        value: T = self._cache[key][1]
        return value

    def rng(self, purpose: str = "train") -> np.random.Generator:
        """Return a generator for this site, round and purpose. Each call starts its draws anew."""
        return generator(self.seed, purpose, self.name, self.round)

    def log(self, **metrics: SupportsFloat) -> None:
        """Report numbers. The round's metrics get each one's mean, over the calls and the sites."""
        for name, value in metrics.items():
            if isinstance(value, Tensor):
                value = value.detach()
            self._state.logged.setdefault(name, []).append(float(value))


def _without_copy(array: NDArray[Any] | LazyRows) -> Rows:
    """Return a tensor that shares the array's memory. Lazy rows are returned as they are."""
    if isinstance(array, LazyRows):
        return array
    # PyTorch warns if the array is read-only.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)
