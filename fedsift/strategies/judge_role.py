"""What sites do for the kernel judge, which `strategies.judge` describes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedsift.config.schema import Config
from fedsift.data.evidence import NO_LABEL, Labels, class_counts, single_labels
from fedsift.data.site_data import Features
from fedsift.data.tables import Indices
from fedsift.messages.records import Answer, Figures, Request
from fedsift.methods import calibration
from fedsift.methods.expansion import Expansion, texture
from fedsift.methods.leave_one_out import Spectrum, Sums
from fedsift.methods.neighbours import Array
from fedsift.methods.noise_model import NoiseModel
from fedsift.methods.pta import Diffusion
from fedsift.models.network import State, part
from fedsift.seeds import generator

if TYPE_CHECKING:
    from fedsift.client.site import Site

Step = tuple[dict[str, Array], Figures]

KERNELS = {  # the weights of the blocks of `Expansion`
    "linear": (1, 0, 0, 0),
    "additive": (1, 1, 0, 0),
    "pairwise": (1, 1, 4, 0),
    "radial": (1, 0, 0, 10),
    "all": (1, 1, 1, 1),
}
PENALTIES = [0.003, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0]

_TRIAL_ROWS = 6000  # over all sites
_BLOCK_ROWS = 2048


class JudgeRole:
    """What sites do for one of the judge's requests."""

    def __init__(self, config: Config, request: Request) -> None:
        self._seed, self._least_rows = config.seed, config.privacy.least_rows
        self._arrays = part("judge", request.arrays)
        self._options = request.options["judge"]

    def serve(self, site: Site) -> Answer:
        steps = {"spread": self._spread, "sums": self._sums, "trial": self._trial}
        steps |= {"weight": self._weight, "likelihoods": self._likelihoods}
        sums, figures = steps[self._options["step"]](site)
        return Answer({name: torch.from_numpy(array) for name, array in sums.items()}, figures)

    def opinion(self, site: Site) -> tuple[Tensor, list[tuple[float, NoiseModel]]]:
        """Return all rows' scores, and each account of the site's noise after its chance."""
        scores, biases = self._scores(site, np.arange(len(site.whole.rows)))
        sample = self._sample(site, labels := self._judged(site), 5000)
        readings = [calibration.Reading(*reading) for reading in self._options["readings"]]
        return torch.from_numpy(scores), [
            (r.chance, calibration.calibrate(scores[sample], biases, labels[sample], r))
            for r in readings
        ]

    def known_classes(self) -> Tensor:
        """Mark the classes that some site has told the judge of."""
        return torch.from_numpy(self._shares > 0)

    def _spread(self, site: Site) -> Step:
        rows = _inputs(site, self._seed)
        rows = rows if len(rows) >= self._least_rows else rows[:0]
        squares = np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
        figures = {"rows": len(rows), "labelled": int((self._told(site) != NO_LABEL).sum())}
        return {"rows": rows.sum(0, dtype=np.float64), "squares": squares}, figures

    def _sums(self, site: Site) -> Step:
        total: dict[str, Array] = {}
        for features, targets in self._blocks(site, self._sample(site, self._told(site))):
            for name, array in vars(Sums.of(features, targets)).items():
                total.setdefault(name, np.zeros(array.shape))
                total[name] += array
        return {name: self._weight_of(site) * array for name, array in total.items()}, {}

    def _trial(self, site: Site) -> Step:
        share = _TRIAL_ROWS / self._options["rows"]
        sample = self._sample(
            site, labels := self._told(site), math.ceil(share * len(site.whole.rows))
        )
        weight = self._weight_of(site)
        errors = np.zeros((len(self._spectra), len(PENALTIES)))
        for features, targets in self._blocks(site, sample):
            for place, spectrum in enumerate(self._spectra.values()):
                fitted = spectrum.left_out(features, targets, weight, PENALTIES)
                errors[place] += weight * np.square(fitted - targets).sum((1, 2))
        spread = np.square(np.eye(len(self._shares))[labels[sample]] - self._shares).sum()
        return {"errors": errors, "spread": np.array([weight * spread])}, {}

    def _weight(self, site: Site) -> Step:
        sample = self._sample(site, self._judged(site), 1000)
        fitted, labels = self._fitted(site, sample), _labels(site)[sample]
        return {}, {"weight": calibration.reliability(fitted, labels, self._shares)}

    def _likelihoods(self, site: Site) -> Step:
        classes = site.whole.evidence.shape[1]
        sample = self._sample(site, self._judged(site), max(min(200_000 // classes, 5000), 200))
        scores, biases = self._scores(site, sample)
        likelihoods, rates = calibration.likelihoods(scores, biases, _labels(site)[sample])
        rows = (self._told(site) != NO_LABEL).sum()
        return {"likelihoods": likelihoods, "wrong": rows * rates}, {}

    def _scores(self, site: Site, rows: Indices) -> tuple[Array, Array]:
        fitted, labels = self._fitted(site, rows), self._judged(site)[rows]
        return calibration.as_scores(fitted, labels, self._shares, self._options["skill"])

    def _fitted(self, site: Site, rows: Indices) -> Array:
        chosen, weight = self._options["chosen"], self._weight_of(site)
        blocks = []
        for features, targets in self._blocks(site, rows):
            fits = [
                s.left_out(features, targets, weight, chosen[n]) for n, s in self._spectra.items()
            ]
            blocks.append(np.vstack(fits).mean(0))
        return np.vstack(blocks)

    def _weight_of(self, site: Site) -> float:
        """Return the weight of the site's rows in the sums: 0 if they are not in them."""
        return float(self._options["weights"].get(site.name, 0))

    def _told(self, site: Site) -> Labels:
        """Return the labels that enter the regression: none of a class that is too rare here."""

        def make() -> Labels:
            common = class_counts(site.whole.evidence) >= self._least_rows
            return np.where(common[_labels(site)], _labels(site), NO_LABEL)

        return site.resident("told labels", make)

    def _judged(self, site: Site) -> Labels:
        """Return the labels by which the site's noise is estimated, rare ones too."""
        return np.where(self._shares[_labels(site)] > 0, _labels(site), NO_LABEL)

    def _sample(self, site: Site, labels: Labels, most: int | None = None) -> Indices:
        rows = np.flatnonzero(labels != NO_LABEL)
        return np.sort(generator(self._seed, "judged", site.name).permutation(rows)[:most])

    def _blocks(self, site: Site, rows: Indices) -> Iterator[tuple[Array, Array]]:
        """Yield Φ and the one-hot labels, which are zeros for a row without a single one."""
        inputs, labels = _inputs(site, self._seed), self._told(site)
        classes = np.arange(site.whole.evidence.shape[1])
        for block in np.array_split(rows, len(rows) // _BLOCK_ROWS + 1):
            targets = (labels[block, None] == classes).astype(np.float32)
            yield self._expansion(inputs[block]), targets

    @cached_property
    def _expansion(self) -> Expansion:
        return expansion_for(self._arrays, self._options["rows"], self._seed)

    @cached_property
    def _shares(self) -> Array:
        counts = next(iter(self._spectra.values())).counts
        return np.asarray(counts / counts.sum())

    @cached_property
    def _spectra(self) -> dict[str, Spectrum]:
        return {
            name: Spectrum(**{field: tensor.numpy() for field, tensor in fields.items()})
            for name in KERNELS
            if (fields := part(name, self._arrays))
        }


def _labels(site: Site) -> Labels:
    return site.resident("all labels", lambda: single_labels(site.whole.evidence))


def described(features: Features, seed: int) -> Array:
    if features.ndim == 2:
        return features
    return texture(torch.tensor(features), generator(seed, "texture"))


def _inputs(site: Site, seed: int) -> Array:
    """Return what the judge sees of each row. A node is blended with its neighbours at the site."""

    def make() -> Array:
        rows = described(site.whole.features, seed)
        if not site.graph:
            return rows
        blend = Diffusion(site.graph.inner).matrix.astype(np.float32)
        return np.asarray(blend @ (blend @ rows))

    return site.resident("described", make)


def expansion_for(arrays: State, rows: int, seed: int) -> Expansion:
    mean, variances = arrays["mean"].numpy(), arrays["variances"].numpy()
    return Expansion(mean, variances, rows, generator(seed, "expansion"))
