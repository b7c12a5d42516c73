"""Stage 2 at a site: its part in the kernel judge's ridge regressions.

Each regression predicts a row's *target* y, which is its one-hot label less the labels' shares.

- The *shared* regression is that of the pooled rows. It is solved from the sums Σ φφᵀ and Σ φyᵀ,
  so it has only the narrow features, which the rows can hide.
- The *averaged* regression has the wide features. Each site fits a *local* regression to its own
  rows, and the server adds up their weights. The blend of the two regressions sets its scale.
- More local regressions never leave the site: see `SiteRegression.blend_with_local`.

A row's *outputs* are what a regression would predict for it, had it never seen that row or its
group. `stages.leave_one_out` has the formulas. *Jitter* is the noise that keeps single rows from
being read out of a sum: see `privacy.hiding`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fedsift.auditing.stages import leave_one_out
from fedsift.auditing.stages.features import MAX_COLUMNS, Expansion, FeaturePlan, max_waves
from fedsift.auditing.stages.leave_one_out import Blocks, group_blocks, leave_rows_out
from fedsift.auditing.tasks.inputs import judged_inputs
from fedsift.client.context import AuditContext
from fedsift.core.arrays import Array, Indices
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.seeds import generator
from fedsift.core.site import Site
from fedsift.methods.ridge import RidgeSolver
from fedsift.privacy import hiding

# Keys of a site's state, which carries these arrays from one task to the next.

FITTED = "judge.fitted"
"""n × C, the judge's final outputs plus the labels' shares. They are roughly probabilities."""

LEVERAGES = "judge.leverages"
"""The rows' leverages in the shared regression, as `leave_one_out.append_hat_blocks` gives them."""

TARGETS = "judge.targets"
"""n × C, the targets in the last Σ φyᵀ that the site sent."""

LOCAL_CHANGES = "judge.own"
"""n × C, how leaving each row out of the site's local regression changes that row's output."""

BOTH_OUTPUTS = "judge.parts"
"""2 × n × C, the outputs of the shared and of the averaged regression."""

MIN_LABELS = 10
"""The number of labelled rows that a regression needs."""

_LOCAL_PENALTY = 1.0  # small, as averaging over the sites takes out what scatters
_OUTLIER_LEVERAGE = 0.9  # that of a row which is like no other
_RENAMING_FACTOR = 3  # see `SiteRegression.blend_with_local`

# Limits of time and memory.
_MAX_LOCAL_ROWS = 8192
_BLOCK_ROWS = 2048


@dataclass(frozen=True)
class Setup:
    """What all sites must agree on for the regressions. Every later request includes it.

    Attributes:
        features: The plan of the narrow and the wide features.
        label_shares: C, among the rows in the sums; 0 for a class that every site withholds.
        all_rows: Whether the held-out rows take part. They do not if a model is to be trained.
    """

    features: FeaturePlan
    label_shares: Array
    all_rows: bool


def summed_rows(context: AuditContext, all_rows: bool) -> Indices:
    """Return the indices of the rows that enter the regressions.

    Those have a single label, are no copy of another row, and are of a class that has enough rows
    here to be sent. Held-out rows are among them only with ``all_rows``.
    """
    site = context.site if all_rows else context.training.site
    labels = _labels_without_copies(site.unreviewed())
    is_labelled = labels != NO_LABEL
    class_counts = np.bincount(labels[is_labelled], minlength=site.evidence.shape[1])
    is_common = context.limits.allows_sum(class_counts)
    return np.flatnonzero(is_common[labels] & is_labelled)


def group_ids(site: Site, rows: Indices) -> Indices:
    """Return a number for each of these rows' groups. Without groups, each row is its own."""
    return site.groups.firsts[rows] if site.groups else rows


def _labels_without_copies(site: Site) -> Labels:
    """Return the given labels, with none for a row that is a copy of another."""
    labels = site.given.numpy()
    if site.groups and site.groups.copies:
        return np.where(site.groups.leading, labels, NO_LABEL)
    return labels


class SiteRegression:
    """One site's terms of the regressions' sums, and its rows' outputs.

    Targets and outputs are n × C. They cover all of the site's rows, also those in no sum.

    Attributes:
        plan: That of the features.
        label_shares: C, over all sites.
        site: The site, with its labels as they were before any decision.
        inputs: n × d, from `judged_inputs`.
        rows: The indices of the rows in the sums, from `summed_rows`.
    """

    def __init__(self, setup: Setup, context: AuditContext) -> None:
        self.plan = setup.features
        self.label_shares = setup.label_shares
        self.site = context.site.unreviewed()
        self.inputs = judged_inputs(self.site)
        self.rows = summed_rows(context, setup.all_rows)

    # What the site sends

    def given_targets(self) -> Array:
        """Return the targets of the given labels."""
        return np.asarray(self.site.evidence - self.label_shares, np.float32)

    def jittered(self, targets: Array, purpose: str) -> Array:
        """Return the targets with jitter. The same ``purpose`` always gives the same draw."""
        noise = self._jitter_generator(purpose).standard_normal(targets.shape, np.float32)
        return np.asarray(targets + self.plan.jitter * noise)

    def gram(self) -> Array:
        """Return the site's D × D term of the shared regression's Σ φφᵀ, with jitter on each φ."""
        rng = self._jitter_generator("gram")
        deviations = self.plan.jitter * self.plan.narrow.sizes(self.plan.usual_value)
        gram = np.zeros((len(deviations), len(deviations)))
        for features, _ in self._feature_blocks(self.plan.narrow, self.rows):
            features += deviations * rng.standard_normal(features.shape, np.float32)
            gram += features.T @ features
        return gram

    def moments(self, targets: Array) -> Array:
        """Return the site's D × C term of the shared regression's Σ φyᵀ.

        The targets are stored, as `shared_outputs` must take these very ones out again.
        """
        self.store(TARGETS, targets)
        moments = np.zeros((self.plan.narrow.width, targets.shape[1]))
        for features, block in self._feature_blocks(self.plan.narrow, self.rows):
            moments += features.T @ targets[block]
        return moments

    def local_weights(self, targets: Array) -> Array:
        """Return the site's term of the averaged regression, and store its `LOCAL_CHANGES`."""
        weights, changes = self._fit_local(self.plan.wide, targets, _LOCAL_PENALTY)
        self.store(LOCAL_CHANGES, changes)
        return weights

    # The rows' outputs

    def store_leverages(self, ridge: RidgeSolver) -> None:
        """Store the `LEVERAGES`, given the shared regression's factored Gram matrix."""
        diagonal = np.zeros(len(self.inputs))
        for features, block in self._feature_blocks(self.plan.narrow, self.rows):
            diagonal[block] = ridge.leverages(features)

        def hat_blocks(groups: Indices) -> Array:
            whitened = self.plan.narrow(self.inputs[groups.ravel()]) @ ridge.root
            whitened = whitened.reshape(*groups.shape, ridge.root.shape[1])
            return np.asarray(whitened @ whitened.mT)

        leverages = leave_one_out.append_hat_blocks(diagonal, self._groups_left_out, hat_blocks)
        self.store(LEVERAGES, leverages)

    def shared_outputs(self, weights: Array) -> Array:
        """Return the outputs of the shared regression, whose weights solve the last `moments`.

        They are 0 for a row that is like no other, where leaving it out would blow the jitter up.
        """
        leverages = self.stored(LEVERAGES)
        fitted = self._predict(self.plan.narrow, weights)
        outputs = leave_rows_out(fitted, self.stored(TARGETS), leverages, self._groups_left_out)
        return np.where(leverages[: len(outputs), None] < _OUTLIER_LEVERAGE, outputs, 0)

    def averaged_outputs(self, weights: Array) -> Array:
        """Return the outputs of the averaged regression, given the sum of all `local_weights`.

        Only this site's term has seen its rows, so only that term changes when one is left out.
        """
        return np.asarray(self._predict(self.plan.wide, weights) + self.stored(LOCAL_CHANGES))

    def blend_with_local(self, outputs: Array, trust: float = 1) -> Array:
        """Blend in regressions that stay at the site, and so may have any number of features.

        They would also learn mistakes that the site makes time and again, such as calling one class
        by another's name. So they are used only if they gain far more than such renaming explains.

        Args:
            outputs: n × C, from what the sites have shared.
            trust: From 0 to 1, how far those are more than privacy noise. The lower it is, the less
                the local regressions have to gain.

        Returns:
            The blended n × C outputs, or ``outputs`` as they are.
        """
        rows = self.rows
        if len(rows) < MIN_LABELS:
            return outputs
        targets = self.given_targets()
        local_outputs = self._local_outputs(targets)

        # A regression from the shared outputs to the labels can do no more than rename classes.
        centred_targets = _centred(targets[rows])
        shared = _centred(outputs[rows])
        _, renamed = leave_one_out.fit_ridge(shared, centred_targets, _LOCAL_PENALTY)

        def error_with(extra_outputs: list[Array]) -> float:
            candidates = [shared, *(_centred(extra) for extra in extra_outputs)]
            products = leave_one_out.inner_products(candidates, centred_targets)
            _, error = leave_one_out.fit_blend(products)
            return error

        shared_error = error_with([])
        gain = shared_error - error_with([local[rows] for local in local_outputs])
        gain_by_renaming = shared_error - error_with([renamed])
        if gain < trust * _RENAMING_FACTOR * gain_by_renaming:
            return outputs

        parts = [outputs, *local_outputs]
        products = leave_one_out.inner_products([part[rows] for part in parts], targets[rows])
        blend_weights, _ = leave_one_out.fit_blend(products)
        return np.tensordot(blend_weights, parts, 1)

    def as_fitted(self, outputs: Array) -> Array:
        """Add the labels' shares back to outputs, which gives the form of `FITTED`.

        A copy gets the outputs of its group's first row, as that is the one which was left out.
        """
        groups = self.site.groups
        if groups and groups.copies:
            outputs = outputs[groups.firsts]
        return np.asarray(self.label_shares + outputs)

    # The site's state

    def store(self, key: str, array: Array) -> None:
        """Keep an array for later tasks, in float32."""
        self.site.store({key: torch.from_numpy(np.ascontiguousarray(array, np.float32))})

    def stored(self, key: str) -> Array:
        """Return an array that a task has stored."""
        return self.site.state[key].numpy()

    def _local_outputs(self, targets: Array) -> list[Array]:
        """Return the outputs of four local regressions: linear or with waves, at two penalties."""
        outputs = []
        for waves in (0, max_waves(self.plan.inputs)):
            expansion = self.plan.expansion(MAX_COLUMNS, waves, "own")
            for penalty in (_LOCAL_PENALTY, 10 * _LOCAL_PENALTY):
                weights, changes = self._fit_local(expansion, targets, penalty)
                outputs.append(self._predict(expansion, weights) + changes)
        return outputs

    def _fit_local(
        self, expansion: Expansion, targets: Array, penalty: float
    ) -> tuple[Array, Array]:
        """Fit a ridge regression to this site's rows alone, or to a sample if they are many.

        Returns:
            The D × C weights, and n × C: how leaving each row out changes that row's prediction.
        """
        changes = np.zeros_like(targets)
        has_features = expansion.width > 1  # beside the constant
        if not (len(self.rows) and has_features):
            return np.zeros((expansion.width, targets.shape[1])), changes
        rng = generator(self.plan.seed, "own", self.site.name)
        rows = rng.permutation(self.rows)[:_MAX_LOCAL_ROWS]
        features = expansion(self.inputs[rows])
        blocks = group_blocks(group_ids(self.site, rows))
        weights, outputs = leave_one_out.fit_ridge(features, targets[rows], penalty, blocks)
        changes[rows] = outputs - features @ weights
        return weights, changes

    def _predict(self, expansion: Expansion, weights: Array) -> Array:
        """Return ΦW for all n rows, with none left out."""
        blocks = self._feature_blocks(expansion, np.arange(len(self.inputs)))
        return np.vstack([features @ weights for features, _ in blocks])

    def _feature_blocks(
        self, expansion: Expansion, rows: Indices
    ) -> Iterator[tuple[Array, Indices]]:
        """Yield Φ for a block of these rows at a time, with the block's indices."""
        for block in np.array_split(rows, len(rows) // _BLOCK_ROWS + 1):
            yield expansion(self.inputs[block]), block

    @cached_property
    def _groups_left_out(self) -> Blocks:
        """The rows that are left out together, by their indices among all n rows."""
        blocks = group_blocks(group_ids(self.site, self.rows))
        return [self.rows[positions] for positions in blocks]

    def _jitter_generator(self, purpose: str) -> np.random.Generator:
        """Return a generator that the site's rows seed, so nobody else can repeat its draws."""
        inputs = self.inputs[self.rows]
        labels = self.site.given.numpy()[self.rows]
        name = f"{self.plan.seed} {self.site.name} {purpose}"
        return hiding.private_generator(name, inputs, labels)


def _centred(array: Array) -> Array:
    return np.asarray(array - array.mean(0))
