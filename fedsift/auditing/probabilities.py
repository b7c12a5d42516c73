"""The fitted judge: from a site's fitted values to the probabilities of the true classes."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.seeds import generator
from fedsift.core.site import Site
from fedsift.data.tables import Indices
from fedsift.methods import calibration
from fedsift.methods.audit import narrowed
from fedsift.methods.mistakes import NoiseParameters, fit_site
from fedsift.methods.neighbours import Array

_SITE_ROWS = 5000  # on which a site's own noise is fitted


@dataclass(frozen=True)
class Judge:
    """What turns a site's fitted values into probabilities."""

    label_shares: Array
    noise: list[NoiseParameters] = field(default_factory=list)
    rate: tuple[float, float] | None = None  # in their place: a prior, for each site to fit its own
    missed: list[str] = field(default_factory=list)  # the sites that have no fitted values

    def known_classes(self) -> Tensor:
        """Mark the classes that some site has sent sums for."""
        return torch.from_numpy(self.label_shares > 0)

    def class_shares(self) -> Tensor:
        """Return the probable shares of the true classes, over all sites."""
        return torch.from_numpy(np.mean([noise.mix for noise in self.noise], axis=0))

    def judged_labels(self, site: Site) -> Labels:
        """Return the labels by which the site's noise is estimated, rare ones too."""
        return np.where(self.label_shares[site.given] > 0, site.given.numpy(), NO_LABEL)

    def probabilities(self, site: Site, fitted: Array) -> tuple[Tensor, Tensor]:
        """Return each row's n × C class probabilities: given its evidence, and without it."""
        evidence, labels = torch.tensor(site.evidence), self.judged_labels(site)
        scores = calibration.as_scores(fitted[: len(labels)]).astype(np.float64)
        rows = sample(site, labels, _SITE_ROWS)
        allowed, single = (each.numpy() for each in narrowed(torch.from_numpy(scores), evidence))
        both, known = np.zeros((2, *scores.shape)), (scores[rows], labels[rows])

        def e_step(grid: list[NoiseParameters]) -> calibration.EStepStats:
            assert self.rate
            return calibration.with_prior(grid, calibration.e_step(grid, *known), *self.rate)

        models = self.noise or calibration.fit(self.label_shares, e_step)
        sharpnesses = [model.sharpness for model in models]
        for sharpness, shared in dict(zip(sharpnesses, models, strict=True)).items():
            noise, share = fit_site(shared, *known), sharpnesses.count(sharpness) / len(models)
            both[0] += share * noise.posterior(allowed, single)
            both[1] += share * noise.posterior(scores, np.full_like(single, NO_LABEL))
        return torch.from_numpy(both[0]), torch.from_numpy(both[1])


def sample(site: Site, labels: Labels, most: int) -> Indices:
    rng = generator(site.seed, "judged", site.name)
    return np.sort(rng.permutation(np.flatnonzero(labels != NO_LABEL))[:most])
