"""A site's part in the judge's regressions: its sums, and its rows' outputs without themselves."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from fedsift.auditing.stages import leave_one_out
from fedsift.auditing.stages.features import MAX_COLUMNS, Expansion, FeaturePlan, max_waves
from fedsift.auditing.stages.leave_one_out import Blocks, group_blocks, leave_rows_out
from fedsift.auditing.stages.texture import texture_features
from fedsift.client.context import AuditContext
from fedsift.core.arrays import Array
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.lazy_rows import HELD_BYTES, LazyRows, as_rows
from fedsift.core.seeds import generator
from fedsift.core.site import Site
from fedsift.data.array_types import Features, Indices
from fedsift.data.images.given_tensors import as_images
from fedsift.methods.pta import Diffusion
from fedsift.methods.ridge import RidgeSolver
from fedsift.privacy import hiding

# In a site's state:
FITTED = "judge.fitted"  # n × C, the judge's output for each row, without that row's label
LEVERAGES = "judge.leverages"  # in the shared regression: see `leave_one_out.with_blocks`
TARGETS = "judge.targets"  # n × C, those last sent, less the shares of the labels
OWN_PART = "judge.own"  # n × C, what leaving each row out changes in the site's own regression
PARTS = "judge.parts"  # 2 × n × C, the outputs of the shared and of the averaged regression

LEAST_LABELS = 10  # for a regression

_OWN_PENALTY = 1.0  # small, as averaging takes out what scatters
_LONE_LEVERAGE = 0.9  # that of a row which is like no other
_RENAMING_FACTOR = 3  # see `SiteRegression.with_own`

# Limits of time and memory.
_MAX_OWN_ROWS = 8192
_BLOCK_ROWS = 2048


@dataclass(frozen=True)
class Setup:
    """What every request to the judge's regressions starts with.

    Attributes:
        label_shares: C, among the rows in the sums; 0 for a class that every site withholds.
        all_rows: Whether the held-out rows take part. They do not if a model is to be trained.
    """

    features: FeaturePlan
    label_shares: Array
    all_rows: bool


def as_vectors(features: Features, seed: int) -> Array:
    """Return a table's rows as they are, and images as fixed random features of their patches."""
    if features.ndim == 2:
        return features
    return texture_features(as_rows(as_images(features)), generator(seed, "texture"))


def judged_inputs(site: Site) -> Array:
    """Return the n × d rows as the judge sees them. A node is blended with its neighbours here."""

    def make() -> Array:
        rows = as_vectors(site.prepared, site.seed)
        if not site.graph:
            return rows
        diffusion = Diffusion(site.graph.inner).matrix.astype(np.float32)
        return np.asarray(diffusion @ (diffusion @ rows))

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
    if site.groups and site.groups.copies:
        return np.where(site.groups.leading, labels, NO_LABEL)
    return labels


def summed_rows(context: AuditContext, all_rows: bool) -> Indices:
    """Return those that enter the regressions: no copy, and none of a class too rare here."""
    site = context.site if all_rows else context.training.site
    labels = without_copies(site.unreviewed())
    counts = np.bincount(labels[labels != NO_LABEL], minlength=site.evidence.shape[1])
    is_common = context.limits.allows_sum(counts)
    return np.flatnonzero(is_common[labels] & (labels != NO_LABEL))


class SiteRegression:
    """Arrays by row cover all of a site's rows, also those that take no part in the sums."""

    def __init__(self, setup: Setup, context: AuditContext) -> None:
        self.plan = setup.features
        self.label_shares = setup.label_shares
        self.site = context.site.unreviewed()
        self.inputs = judged_inputs(self.site)
        self.rows = summed_rows(context, setup.all_rows)

    def stored(self, name: str) -> Array:
        return self.site.state[name].numpy()

    def store(self, name: str, array: Array) -> None:
        self.site.store({name: torch.from_numpy(np.ascontiguousarray(array, np.float32))})

    def as_fitted(self, outputs: Array) -> Array:
        """Add the label shares back. A copy gets the outputs of its first row, the one left out."""
        groups = self.site.groups
        if groups and groups.copies:
            outputs = outputs[groups.firsts]
        return np.asarray(self.label_shares + outputs)

    def given_targets(self) -> Array:
        return np.asarray(self.site.evidence - self.label_shares, np.float32)

    def jittered(self, targets: Array, purpose: str) -> Array:
        noise = self._rng(purpose).standard_normal(targets.shape, np.float32)
        return np.asarray(targets + self.plan.jitter * noise)

    def gram(self) -> Array:
        """Return the shared regression's Σ φφᵀ, with jitter on each φ."""
        rng = self._rng("gram")
        deviations = self.plan.jitter * self.plan.narrow.sizes(self.plan.usual_value)
        gram = np.zeros((len(deviations), len(deviations)))
        for features, _ in self._blocks(self.plan.narrow, self.rows):
            features += deviations * rng.standard_normal(features.shape, np.float32)
            gram += features.T @ features
        return gram

    def moments(self, targets: Array) -> Array:
        """Return the shared regression's Σ φyᵀ, and keep the targets to leave them out later."""
        self.store(TARGETS, targets)
        moments = np.zeros((self.plan.narrow.width, targets.shape[1]))
        for features, block in self._blocks(self.plan.narrow, self.rows):
            moments += features.T @ targets[block]
        return moments

    def own_weights(self, targets: Array) -> Array:
        """Return the site's part of the averaged regression."""
        weights, own_part = self._own_regression(self.plan.wide, targets, _OWN_PENALTY)
        self.store(OWN_PART, own_part)
        return weights

    def store_leverages(self, ridge: RidgeSolver) -> None:
        leverages = np.zeros(len(self.inputs))
        for features, block in self._blocks(self.plan.narrow, self.rows):
            leverages[block] = ridge.leverages(features)

        def hat(places: Indices) -> Array:
            whitened = self.plan.narrow(self.inputs[places.ravel()]) @ ridge.root
            whitened = whitened.reshape(*places.shape, ridge.root.shape[1])
            return np.asarray(whitened @ whitened.mT)

        self.store(
            LEVERAGES, leave_one_out.append_hat_blocks(leverages, self._groups_left_out, hat)
        )

    def shared_outputs(self, weights: Array) -> Array:
        """Return the shared regression's n × C outputs, each without the row itself.

        It has nothing to say of a row that is like no other, where the jitter would be blown up.
        """
        leverages = self.stored(LEVERAGES)
        fitted = self._outputs(self.plan.narrow, weights)
        outputs = leave_rows_out(fitted, self.stored(TARGETS), leverages, self._groups_left_out)
        return np.where(leverages[: len(outputs), None] < _LONE_LEVERAGE, outputs, 0)

    def averaged_outputs(self, weights: Array) -> Array:
        """Return the same for the sum of the sites' own regressions."""
        return np.asarray(self._outputs(self.plan.wide, weights) + self.stored(OWN_PART))

    def with_own(self, outputs: Array, trust: float = 1) -> Array:
        """Blend in regressions that stay at the site, and so may have any number of features.

        They would also learn mistakes that the site makes time and again, such as calling one class
        by another's name. So they must gain far more than such renaming explains.

        Args:
            outputs: n × C, from what the sites have shared.
            trust: From 0 to 1, how far those are more than privacy noise.
        """
        rows = self.rows
        if len(rows) < LEAST_LABELS:
            return outputs
        targets = self.given_targets()
        own_outputs = []
        for waves in (0, max_waves(self.plan.inputs)):
            expansion = self.plan.expansion(MAX_COLUMNS, waves, "own")
            for penalty in (_OWN_PENALTY, 10 * _OWN_PENALTY):
                weights, own_part = self._own_regression(expansion, targets, penalty)
                own_outputs.append(self._outputs(expansion, weights) + own_part)

        given = targets[rows] - targets[rows].mean(0)
        shared = outputs[rows] - outputs[rows].mean(0)
        _, renamed = leave_one_out.fit_ridge(shared, given, _OWN_PENALTY)

        def error_with(*more: Array) -> float:
            centred = [shared, *(each - each.mean(0) for each in more)]
            return leave_one_out.fit_blend(leave_one_out.inner_products(centred, given))[1]

        gain = error_with() - error_with(*(own[rows] for own in own_outputs))
        gain_by_renaming = error_with() - error_with(renamed)
        if gain < trust * _RENAMING_FACTOR * gain_by_renaming:
            return outputs
        parts = [outputs, *own_outputs]
        inner = leave_one_out.inner_products([part[rows] for part in parts], targets[rows])
        return np.tensordot(leave_one_out.fit_blend(inner)[0], parts, 1)

    def _groups(self, rows: Indices) -> Indices:
        return self.site.groups.firsts[rows] if self.site.groups else rows

    @cached_property
    def _groups_left_out(self) -> Blocks:
        return [self.rows[places] for places in group_blocks(self._groups(self.rows))]

    def _rng(self, purpose: str) -> np.random.Generator:
        """Nobody else can repeat its draws, and the same rows always do."""
        secrets = self.inputs[self.rows], self.site.given.numpy()[self.rows]
        return hiding.private_generator(f"{self.plan.seed} {self.site.name} {purpose}", *secrets)

    def _blocks(self, expansion: Expansion, rows: Indices) -> Iterator[tuple[Array, Indices]]:
        """Yield Φ for some of these rows at a time, and their places."""
        for block in np.array_split(rows, len(rows) // _BLOCK_ROWS + 1):
            yield expansion(self.inputs[block]), block

    def _outputs(self, expansion: Expansion, weights: Array) -> Array:
        blocks = self._blocks(expansion, np.arange(len(self.inputs)))
        return np.vstack([features @ weights for features, _ in blocks])

    def _own_regression(
        self, expansion: Expansion, targets: Array, penalty: float
    ) -> tuple[Array, Array]:
        """Return its weights, and what leaving each row out changes in that row's output."""
        own_part = np.zeros_like(targets)
        if not len(self.rows) or expansion.width == 1:
            return np.zeros((expansion.width, targets.shape[1])), own_part
        rng = generator(self.plan.seed, "own", self.site.name)
        rows = rng.permutation(self.rows)[:_MAX_OWN_ROWS]
        features = expansion(self.inputs[rows])
        blocks = group_blocks(self._groups(rows))
        weights, outputs = leave_one_out.fit_ridge(features, targets[rows], penalty, blocks)
        own_part[rows] = outputs - features @ weights
        return weights, own_part
