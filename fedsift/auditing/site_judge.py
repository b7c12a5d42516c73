"""The kernel judge as it is sent to the sites, and what each computes with it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedsift.client.context import AuditContext
from fedsift.core.evidence import NO_LABEL, Labels, class_counts
from fedsift.core.seeds import generator
from fedsift.data.site_data import Features
from fedsift.data.tables import Indices
from fedsift.methods.audit import narrowed
from fedsift.methods.calibration import as_scores
from fedsift.methods.expansion import Expansion, texture
from fedsift.methods.leave_one_out import Spectrum
from fedsift.methods.mistakes import NoiseParameters, fit_site
from fedsift.methods.neighbours import Array
from fedsift.methods.pta import Diffusion

_SITE_ROWS = 5000  # on which a site's own noise is fitted
_BLOCK_ROWS = 2048


@dataclass(frozen=True)
class Judge:
    """It is filled in as `JudgeFitter` goes. D is the width of its features Φ."""

    seed: int
    all_rows: bool  # or only those that train, so that training owes nothing to the test rows
    inputs: int  # the width of a row, as `as_vectors` gives it
    rows: int = 0
    labelled: int = 0
    mean: Array | None = None  # of each input
    variances: Array | None = None
    weights: dict[str, float] = field(default_factory=dict)  # by site, of its rows in the sums
    spectra: dict[str, Spectrum] = field(default_factory=dict)  # by kernel, its regression
    penalties: dict[str, list[float]] = field(default_factory=dict)  # by kernel, those averaged
    noise: list[NoiseParameters] = field(default_factory=list)
    noise_shares: list[float] = field(default_factory=list)  # their weights in a verdict
    moved: list[str] = field(default_factory=list)  # the sites whose targets have been refined

    @cached_property
    def expansion(self) -> Expansion:
        assert self.mean is not None
        assert self.variances is not None
        return Expansion(self.mean, self.variances, self.rows, generator(self.seed, "expansion"))

    @property
    def width(self) -> int:
        return sum(self.expansion.widths)

    @property
    def kernels(self) -> int:
        return len(self.spectra)

    @cached_property
    def label_shares(self) -> Array:
        counts = next(iter(self.spectra.values())).counts
        return np.asarray(counts / counts.sum())

    def known_classes(self) -> Tensor:
        """Mark the classes that some site has sent sums for."""
        return torch.from_numpy(self.label_shares > 0)

    def class_shares(self) -> Tensor:
        """Return the probable shares of the true classes, over all sites."""
        return torch.from_numpy(np.mean([noise.mix for noise in self.noise], axis=0))


class SiteJudge:
    def __init__(self, judge: Judge, context: AuditContext) -> None:
        self._judge, self._all_rows = judge, context.site
        self.site = context.site if judge.all_rows else context.training.site
        self.least_rows = context.training.config.privacy.least_rows
        self.labels: Labels = self.site.given.numpy()
        self.weight = float(judge.weights.get(self.site.name, 0))  # 0 if it is not in the sums

    def probabilities(self) -> tuple[Tensor, Tensor]:
        """Return each row's n × C class probabilities: given its evidence, and without it."""
        evidence, labels = torch.tensor(self.site.evidence), self.judged_labels()
        scores = as_scores(self.fitted(np.arange(len(evidence)))).astype(np.float64)
        sample = self.sample(labels, _SITE_ROWS)
        allowed, single = (each.numpy() for each in narrowed(torch.from_numpy(scores), evidence))
        both = np.zeros((2, *scores.shape))
        for shared, share in zip(self._judge.noise, self._judge.noise_shares, strict=True):
            noise = fit_site(shared, scores[sample], labels[sample])
            both[0] += share * noise.posterior(allowed, single)
            both[1] += share * noise.posterior(scores, np.full_like(single, NO_LABEL))
        return torch.from_numpy(both[0]), torch.from_numpy(both[1])

    def fitted(self, rows: Indices) -> Array:
        """Return the regressions' mean output for each of these rows, with that row left out."""
        judge, blocks = self._judge, []
        for features, targets in self.blocks(rows):
            fits = [
                spectrum.left_out(features, targets, self.weight, judge.penalties[kernel])
                for kernel, spectrum in judge.spectra.items()
            ]
            blocks.append(np.vstack(fits).mean(0))
        return np.vstack(blocks)

    def regression_labels(self) -> Labels:
        """Return the labels that enter the sums: none of a class that is too rare here."""

        def without_rare() -> Labels:
            common = class_counts(self.site.evidence) >= self.least_rows
            return np.where(common[self.labels], self.labels, NO_LABEL)

        return self.site.cached("regression labels", without_rare)

    def judged_labels(self) -> Labels:
        """Return the labels by which the site's noise is estimated, rare ones too."""
        return np.where(self._judge.label_shares[self.labels] > 0, self.labels, NO_LABEL)

    def quota(self, total: int) -> int:
        """Return the site's part of a sample of so many labelled rows, over all sites."""
        return math.ceil(total / self._judge.labelled * int((self.labels != NO_LABEL).sum()))

    def sample(self, labels: Labels, most: int | None = None) -> Indices:
        rng = generator(self.site.seed, "judged", self.site.name)
        return np.sort(rng.permutation(np.flatnonzero(labels != NO_LABEL))[:most])

    def blocks(self, rows: Indices, targets: Array | None = None) -> Iterator[tuple[Array, Array]]:
        """Yield Φ and ``targets``, by default the regression's: zeros for a row without a label."""
        if targets is None:
            classes = np.arange(self.site.evidence.shape[1])
            targets = (self.regression_labels()[:, None] == classes).astype(np.float32)
            if self.site.name in self._judge.moved:
                targets += self.site.state["judge.moves"].numpy()
        for block in np.array_split(rows, len(rows) // _BLOCK_ROWS + 1):
            yield self._judge.expansion(self.inputs()[block]), targets[block]

    def inputs(self) -> Array:
        """Return the rows as the judge sees them. A node is blended with its neighbours here."""
        site = self._all_rows

        def make() -> Array:
            rows = as_vectors(site.features, site.seed)
            if not site.graph:
                return rows
            blend = Diffusion(site.graph.inner).matrix.astype(np.float32)
            return np.asarray(blend @ (blend @ rows))

        return site.cached("judge's inputs", make)[: len(self.labels)]


def as_vectors(features: Features, seed: int) -> Array:
    """Return a table's rows as they are, and images as fixed random features of their patches."""
    if features.ndim == 2:
        return features
    return texture(torch.tensor(features), generator(seed, "texture"))
