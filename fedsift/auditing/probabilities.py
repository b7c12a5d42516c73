"""The fitted judge: from a site's fitted values to the probabilities of the true classes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.features import FeatureSpec
from fedsift.auditing.site_judge import without_copies
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.seeds import generator
from fedsift.core.site import Site
from fedsift.data.tables import Indices
from fedsift.methods import calibration
from fedsift.methods.audit import narrowed
from fedsift.methods.mistakes import NoiseParameters, fit_site
from fedsift.methods.neighbours import Array
from fedsift.methods.sampling import Mask
from fedsift.methods.teaching import Correction

_SITE_ROWS = 5000  # on which a site's own noise is fitted
_MOST = 0.95
_FOREIGN = 6  # a row's mean squared standard score, among the labelled rows
_LEAST_VARIANCE = 0.05  # of an input's usual one


class Probabilities(NamedTuple):
    """Each is n × C."""

    believed: Array  # given the row's evidence
    unlabelled: Array  # without it
    assured: Array  # see `SiteNoise.assured`


@dataclass(frozen=True)
class Judge:
    """What turns a site's fitted values into probabilities."""

    label_shares: Array
    noise: list[NoiseParameters] = field(default_factory=list)
    rate: tuple[float, float] | None = None  # in their place: a prior, for each site to fit its own
    missed: list[str] = field(default_factory=list)  # the sites that have no fitted values
    cautious: NoiseParameters | None = None  # the noise model that the likelihood alone favours
    features: FeatureSpec | None = None
    learned: bool = True  # whether it predicts the labels better than chance would
    unsure: bool = False  # see `Calibration`
    correction: Correction = field(default_factory=Correction)  # what decisions have taught it

    @property
    def measures(self) -> bool:
        """Whether it can estimate the noise, and have labels changed."""
        return self.learned and not self.unsure

    def known_classes(self) -> Tensor:
        """Mark the classes that some site has sent sums for."""
        return torch.from_numpy(self.label_shares > 0)

    def knows_most(self, counts: list[int] | None) -> bool:
        """Say whether nearly all labels are of such classes. The model judges the others."""
        return not counts or np.dot(counts, self.label_shares > 0) >= _MOST * sum(counts)

    def class_shares(self) -> Tensor:
        """Return the probable shares of the true classes, over all sites."""
        return torch.from_numpy(np.mean([noise.mix for noise in self.noise], axis=0))

    def judged_labels(self, site: Site) -> Labels:
        """Return the labels by which the site's noise is estimated, rare ones too."""
        labels = without_copies(site)
        return np.where(self.label_shares[labels] > 0, labels, NO_LABEL)

    def probabilities(self, site: Site, fitted: Array) -> Probabilities:
        """Judge the labels as they were before any decision."""
        site = site.unreviewed()
        evidence, labels = torch.tensor(site.evidence), self.judged_labels(site)
        scores = calibration.as_scores(fitted[: len(labels)]).astype(np.float64)
        rows = sample(site, labels, _SITE_ROWS)
        allowed, single = (each.numpy() for each in narrowed(torch.from_numpy(scores), evidence))
        both, known = np.zeros((2, *scores.shape)), (scores[rows], labels[rows])

        def e_step(grid: list[NoiseParameters]) -> calibration.EStepStats:
            assert self.rate
            return calibration.with_prior(grid, calibration.e_step(grid, *known), *self.rate)

        models, cautious = self.noise, self.cautious
        if not models:
            models, cautious, _ = calibration.fit(self.label_shares, e_step)
        cautious, sharpnesses = cautious or models[0], [model.sharpness for model in models]
        distinct = {model.sharpness: model for model in (cautious, *models)}
        fits = {sharpness: fit_site(model, *known) for sharpness, model in distinct.items()}
        for sharpness, noise in fits.items():
            if share := sharpnesses.count(sharpness) / len(models):
                both[0] += share * noise.posterior(allowed, single)
                both[1] += share * noise.posterior(scores, np.full_like(single, NO_LABEL))
        assured = fits[cautious.sharpness].assured(allowed, single) * self.measures
        return Probabilities(both[0], both[1], assured)

    def foreign(self, inputs: Array) -> Mask:
        """Mark the rows that are unlike all labelled ones, such as those of another form."""
        if not (spec := self.features):
            return np.zeros(len(inputs), bool)
        weights = 1 / (spec.variances + _LEAST_VARIANCE * spec.variances.mean() + 1e-12)
        blocks = np.array_split(inputs, 1 + len(inputs) // 4096)
        distances = np.concatenate([np.square(block - spec.mean) @ weights for block in blocks])
        return np.asarray(distances > _FOREIGN * len(weights))


def sample(site: Site, labels: Labels, most: int) -> Indices:
    rng = generator(site.seed, "judged", site.name)
    return np.sort(rng.permutation(np.flatnonzero(labels != NO_LABEL))[:most])
