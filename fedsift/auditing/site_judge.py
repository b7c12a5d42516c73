"""A site's part in the judge's regressions: its sums, and its rows' outputs without themselves."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import torch

from fedsift.auditing.features import MOST_COLUMNS, FeatureSpec, as_vectors
from fedsift.client.context import AuditContext
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.lazy_rows import HELD_BYTES, LazyRows
from fedsift.core.seeds import generator
from fedsift.core.site import Site
from fedsift.data.tables import Indices
from fedsift.methods import hiding
from fedsift.methods.expansion import Expansion
from fedsift.methods.leave_one_out import (
    Blocks,
    Regression,
    blend,
    blocks_of,
    left_out,
    products,
    solve,
    with_blocks,
)
from fedsift.methods.neighbours import Array
from fedsift.methods.pta import Diffusion

# In a site's state:
FITTED = "judge.fitted"  # n × C, the judge's output for each row, without that row's label
LEVERAGES = "judge.leverages"  # in the shared regression: see `with_blocks`
TARGETS = "judge.targets"  # n × C, those last sent, less the shares of the labels
OWN_PART = "judge.own"  # n × C, what leaving each row out changes in the site's own regression
PARTS = "judge.parts"  # 2 × n × C, the outputs of the shared and of the averaged regression
WORKING = (LEVERAGES, TARGETS, OWN_PART, PARTS)

_OWN_PENALTY = 1.0  # small, as averaging takes out what scatters
_LEAST_OWN_ROWS, _OWN_ROWS = 10, 8192  # on which a site's own regression is fitted
_LONE = 0.9  # the leverage of a row that is like no other
_RENAMING = 3  # see `SiteJudge.with_own`
_SLOPES = 0.5, 1  # of the labels against the outputs, as far as noise may explain it
_BLOCK_ROWS = 2048


@dataclass(frozen=True)
class Weights:
    shared: Array  # D × C
    averaged: Array = field(default_factory=lambda: np.zeros(0))  # W × C


def judged_inputs(site: Site) -> Array:
    """Return the rows as the judge sees them. A node is blended with its neighbours here."""

    def make() -> Array:
        rows = as_vectors(site.prepared, site.seed)
        if not site.graph:
            return rows
        blended = Diffusion(site.graph.inner).matrix.astype(np.float32)
        return np.asarray(blended @ (blended @ rows))

    def on_disk() -> TemporaryDirectory[str]:
        folder = TemporaryDirectory(prefix="fedsift-")  # which lasts as long as the cache
        np.save(Path(folder.name, "inputs.npy"), make())
        return folder

    if not has_many_images(site):
        return site.cached("judge's inputs", make)
    return np.asarray(np.load(Path(site.cached("judge's inputs", on_disk).name, "inputs.npy")))


def has_many_images(site: Site) -> bool:
    """Say whether the judge's inputs of all sites might not fit into memory."""
    rows: object = site.features
    return isinstance(rows, LazyRows) and (not rows.random or rows.nbytes > HELD_BYTES)


def without_copies(site: Site) -> Labels:
    """Return the given labels, with none for a row that is a copy of another."""
    labels = site.given.numpy()
    return (
        np.where(site.groups.leading, labels, NO_LABEL)
        if site.groups and site.groups.copies
        else labels
    )


class SiteJudge:
    """Arrays by row cover all of a site's rows, also those that take no part in the sums."""

    def __init__(self, spec: FeatureSpec, context: AuditContext) -> None:
        self.spec, self._all_rows = spec, context.site.unreviewed()
        self.site = self._all_rows if spec.all_rows else context.training.site.unreviewed()
        self.inputs = judged_inputs(self._all_rows)
        self.least_rows = context.training.config.privacy.least_rows

    @classmethod
    def alone(cls, context: AuditContext, label_shares: Array) -> Self:
        """Return one for `with_own`, with the scales of this site's rows."""
        rows = cls(spec := FeatureSpec(context.site.seed, True, 0), context).inputs
        own = {"mean": rows.mean(0), "variances": rows.var(0), "label_shares": label_shares}
        return cls(replace(spec, inputs=rows.shape[1], **own), context)

    @cached_property
    def rows(self) -> Indices:
        """Those that enter the sums: no copy, and none of a class that is too rare here."""
        labels = without_copies(self.site)
        counts = np.bincount(labels[labels != NO_LABEL], minlength=self.site.evidence.shape[1])
        return np.flatnonzero((counts >= self.least_rows)[labels] & (labels != NO_LABEL))

    def groups(self, rows: Indices) -> Indices:
        return self.site.groups.firsts[rows] if self.site.groups else rows

    @cached_property
    def _groups_left_out(self) -> Blocks:
        return [self.rows[places] for places in blocks_of(self.groups(self.rows))]

    def store_fitted(self, outputs: Array) -> None:
        self.store(FITTED, self.spec.label_shares + self.for_copies(outputs))

    def for_copies(self, outputs: Array) -> Array:
        """Give each copy the outputs of its first row, which alone has been left out."""
        groups = self._all_rows.groups
        return outputs[groups.firsts] if groups and groups.copies else outputs

    def stored(self, name: str) -> Array:
        return self.site.state[name].numpy()

    def store(self, name: str, array: Array) -> None:
        self.site.store({name: torch.from_numpy(np.ascontiguousarray(array, np.float32))})

    def given_targets(self) -> Array:
        return np.asarray(self._all_rows.evidence - self.spec.label_shares, np.float32)

    def blocks(
        self, expansion: Expansion, rows: Indices | None = None
    ) -> Iterator[tuple[Array, Indices]]:
        """Yield Φ for some rows at a time, and their places."""
        rows = np.arange(len(self.inputs)) if rows is None else rows
        for block in np.array_split(rows, len(rows) // _BLOCK_ROWS + 1):
            yield expansion(self.inputs[block]), block

    def rng(self, purpose: str) -> np.random.Generator:
        """Nobody else can repeat its draws, and the same rows always do."""
        own = self.inputs[self.rows], self.site.given.numpy()
        return hiding.private_generator(f"{self.spec.seed} {self.site.name} {purpose}", *own)

    def gram(self) -> Array:
        spec, rng = self.spec, self.rng("gram")
        sizes = spec.jitter * spec.narrow.sizes(spec.value)
        gram = np.zeros((len(sizes), len(sizes)))
        for features, _ in self.blocks(spec.narrow, self.rows):
            features += sizes * rng.standard_normal(features.shape, np.float32)
            gram += features.T @ features
        return gram

    def jittered(self, targets: Array, purpose: str, times: float = 1) -> Array:
        noise = self.rng(purpose).standard_normal(targets.shape, np.float32)
        return np.asarray(targets + times * self.spec.jitter * noise)

    def moments(self, targets: Array) -> Array:
        """Return the shared regression's Σ φyᵀ, and keep the targets to leave them out later."""
        self.store(TARGETS, targets)
        blocks = self.blocks(self.spec.narrow, self.rows)
        return np.asarray(sum((phi.T @ targets[block]).astype(float) for phi, block in blocks))

    def own_weights(self, targets: Array) -> Array:
        """Return its part of the averaged regression."""
        weights, own_part = self._own_regression(self.spec.wide, targets, _OWN_PENALTY)
        self.store(OWN_PART, own_part)
        return weights

    def store_leverages(self, regression: Regression) -> None:
        leverages = np.zeros(len(self.inputs))
        many = len(self.rows) > 8 * len(regression.root)
        found = regression.many_leverages if many else regression.leverages
        for features, block in self.blocks(self.spec.narrow, self.rows):
            leverages[block] = found(features)

        def hat(places: Indices) -> Array:
            roots = self.spec.narrow(self.inputs[places.ravel()]) @ regression.root
            roots = roots.reshape(*places.shape, len(roots.T))
            return np.asarray(roots @ roots.mT)

        self.store(LEVERAGES, with_blocks(leverages, self._groups_left_out, hat))

    def shared(self, weights: Array) -> Array:
        """Return the shared regression's n × C outputs, each without the row itself.

        It has nothing to say of a row that is like no other, where the jitter would be blown up.
        """
        outputs, leverages = self.outputs(self.spec.narrow, weights), self.stored(LEVERAGES)
        outputs = left_out(outputs, self.stored(TARGETS), leverages, self._groups_left_out)
        return np.where(leverages[: len(outputs), None] < _LONE, outputs, 0)

    def store_parts(self, weights: Weights) -> None:
        averaged = self.outputs(self.spec.wide, weights.averaged) + self.stored(OWN_PART)
        self.store(PARTS, np.stack([self.shared(weights.shared), averaged]))

    def blended(self, weights: Array) -> Array:
        return np.tensordot(weights, self.stored(PARTS), 1)

    def with_own(self, fitted: Array, trust: float = 1) -> Array:
        """Blend in the site's own regressions, which nothing need keep narrow.

        They would also learn mistakes that the site makes time and again, such as calling one class
        by another's name. So they must gain far more than such renaming explains, the more so the
        more ``fitted`` can be trusted.
        """
        spec, rows, targets, own = self.spec, self.rows, self.given_targets(), []
        if len(rows) < _LEAST_OWN_ROWS:
            return fitted
        for waves in (0, spec.most_waves):
            expansion = spec.expansion(MOST_COLUMNS, waves, "own")
            for penalty in (_OWN_PENALTY, 10 * _OWN_PENALTY):
                weights, own_part = self._own_regression(expansion, targets, penalty)
                own.append(self.outputs(expansion, weights) + own_part)
        given, shared = targets[rows], fitted[rows]
        weights, leverages = solve(shared - shared.mean(0), given, _OWN_PENALTY)
        renamed = left_out((shared - shared.mean(0)) @ weights, given - given.mean(0), leverages)

        def error(*more: Array) -> float:
            inner = products([each - each.mean(0) for each in (shared, *more)], given)
            return float(inner[-1, -1] - blend(inner) @ inner[-1, :-1])

        gain, by_renaming = error() - error(*(o[rows] for o in own)), error() - error(renamed)
        if gain < trust * _RENAMING * by_renaming:
            return fitted
        inner = products([shared, *(each[rows] for each in own)], given)
        return np.tensordot(blend(inner), [fitted, *own], 1)

    def as_steep(self, own: Array, shared: Array) -> Array:
        """Scale ``own`` outputs so that the labels follow them as closely as they do ``shared``.

        A fit to a noisy site is flatter than the other sites' outputs. The one noise model would
        take that for doubt about its rows, and miss its wrong labels.
        """
        inner = products([own[self.rows], shared[self.rows]], self.given_targets()[self.rows])
        slopes = ((inner[-1] + 1e-9) / (inner.diagonal() + 1e-9)).clip(*_SLOPES)
        return own * float(slopes[0] / slopes[1])

    def outputs(self, expansion: Expansion, weights: Array) -> Array:
        return np.vstack([features @ weights for features, _ in self.blocks(expansion)])

    def _own_regression(
        self, expansion: Expansion, targets: Array, penalty: float
    ) -> tuple[Array, Array]:
        """Return its weights, and what leaving each row out changes in that row's output."""
        rows, own_part = self.rows, np.zeros_like(targets)
        if not len(rows) or expansion.width == 1:
            return np.zeros((expansion.width, targets.shape[1])), own_part
        rows = generator(self.spec.seed, "own", self.site.name).permutation(rows)[:_OWN_ROWS]
        features, targets = expansion(self.inputs[rows]), targets[rows]
        weights, leverages = solve(
            features, targets, penalty, blocks := blocks_of(self.groups(rows))
        )
        fitted = features @ weights
        own_part[rows] = left_out(fitted, targets, leverages, blocks) - fitted
        return weights, own_part
