"""What sites do for the kernel judge, which `strategies.judge` describes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedsift.config.schema import Config
from fedsift.data.evidence import NO_LABEL, Evidence, Labels, class_counts, single_labels
from fedsift.data.site_data import Features
from fedsift.data.tables import Indices
from fedsift.messages.records import Answer, Figures, Request
from fedsift.methods import calibration
from fedsift.methods.audit import narrowed
from fedsift.methods.calibration import as_scores
from fedsift.methods.expansion import Expansion, texture
from fedsift.methods.leave_one_out import Spectrum, Sums
from fedsift.methods.mistakes import Account, fit_site
from fedsift.methods.neighbours import Array
from fedsift.methods.pta import Diffusion
from fedsift.methods.withholding import common_moves
from fedsift.models.network import State, part, under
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
_TALLY_ROWS, _TALLY_VALUES = 20_000, 1_000_000  # likewise; the values are rows × classes
_SITE_ROWS = 5000
_BLOCK_ROWS = 2048


class JudgeRole:
    """What sites do for one of the judge's requests."""

    def __init__(self, config: Config, request: Request) -> None:
        self._seed, self._least_rows = config.seed, config.privacy.least_rows
        self._arrays = part("judge", request.arrays)
        self._options = request.options["judge"]
        self._before_training = request.round == 0

    def serve(self, site: Site) -> Answer:
        steps = {"spread": self._spread, "sums": self._sums, "trial": self._trial}
        steps |= {"weight": self._weight, "tally": self._tally, "move": self._move}
        sums, figures = steps[self._options["step"]](site)
        return Answer({name: torch.from_numpy(array) for name, array in sums.items()}, figures)

    def opinion(self, site: Site) -> tuple[Tensor, Tensor]:
        """Return each row's n × C probabilities: given its evidence, and without it."""
        evidence = torch.tensor(self._evidence(site))
        scores = as_scores(self._fitted(site, np.arange(len(evidence)))).astype(np.float64)
        sample = self._sample(site, labels := self._judged(site), _SITE_ROWS)
        allowed, single = (each.numpy() for each in narrowed(torch.from_numpy(scores), evidence))
        opinions = np.zeros((2, *scores.shape))
        for shared, share in zip(self._accounts, self._options["shares"], strict=True):
            account = fit_site(shared, scores[sample], labels[sample])
            opinions[0] += share * account.posterior(allowed, single)
            opinions[1] += share * account.posterior(scores, np.full_like(single, NO_LABEL))
        return torch.from_numpy(opinions[0]), torch.from_numpy(opinions[1])

    def mix(self) -> Tensor:
        """Return the probable shares of the true classes, over all sites."""
        return torch.from_numpy(np.mean([account.mix for account in self._accounts], axis=0))

    def known_classes(self) -> Tensor:
        """Mark the classes that some site has told the judge of."""
        return torch.from_numpy(self._shares > 0)

    def _spread(self, site: Site) -> Step:
        rows = _inputs(site, self._seed)[: len(self._evidence(site))]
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
        sample = self._sample(site, self._told(site), self._quota(site, _TRIAL_ROWS))
        weight = self._weight_of(site)
        errors = np.zeros((len(self._spectra), len(PENALTIES)))
        for features, targets in self._blocks(site, sample):
            for place, spectrum in enumerate(self._spectra.values()):
                fitted = spectrum.left_out(features, targets, weight, PENALTIES)
                errors[place] += weight * np.square(fitted - targets).sum((1, 2))
        return {"errors": errors}, {}

    def _weight(self, site: Site) -> Step:
        sample = self._sample(site, self._judged(site), 1000)
        fitted, labels = self._fitted(site, sample), self._labels(site)[sample]
        return {}, {"weight": calibration.reliability(fitted, labels, self._shares)}

    def _tally(self, site: Site) -> Step:
        """Only the first of these requests holds the regressions."""
        if self._spectra:
            most = self._quota(site, min(_TALLY_ROWS, _TALLY_VALUES // len(self._shares)))
            sample = self._sample(site, labels := self._judged(site), most)
            kept = {"scores": as_scores(self._fitted(site, sample)), "labels": labels[sample]}
            site.remember(under("judge", {k: torch.from_numpy(v) for k, v in kept.items()}))
        scores, labels = (site.state[f"judge.{name}"].numpy() for name in ("scores", "labels"))
        return calibration.tally(self._accounts, scores, labels)._asdict(), {}

    def _move(self, site: Site) -> Step:
        """Move each row's target from its label to its probable classes, unless it is decided."""
        rows = self._sample(site, told := self._told(site))
        rows = rows if site.fixed is None else rows[~site.fixed[rows]]
        given = torch.eye(len(self._shares))[told[rows]]
        moves = np.zeros((len(told), len(self._shares)), np.float32)
        if len(rows):
            probable = self.opinion(site)[0][rows] * self.known_classes()
            moves[rows] = common_moves(given, probable, self._least_rows)
        site.remember({"judge.moves": torch.from_numpy(moves)})
        moments = sum(self._features(site, block).T @ moves[block] for block in _in_blocks(rows))
        weight = np.float64(self._weight_of(site))
        return {"moments": weight * moments, "totals": weight * moves.sum(0)}, {}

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

    def _evidence(self, site: Site) -> Evidence:
        """What the judge says before training must owe nothing to the rows that are held out."""
        return site.evidence if self._before_training else site.whole.evidence

    def _labels(self, site: Site) -> Labels:
        return site.resident(
            "judge's labels", lambda: single_labels(self._evidence(site)), self._before_training
        )

    def _told(self, site: Site) -> Labels:
        """Return the labels that enter the regression: none of a class that is too rare here."""

        def make() -> Labels:
            common = class_counts(self._evidence(site)) >= self._least_rows
            return np.where(common[labels := self._labels(site)], labels, NO_LABEL)

        return site.resident("told labels", make, self._before_training)

    def _judged(self, site: Site) -> Labels:
        """Return the labels by which the site's noise is estimated, rare ones too."""
        return np.where(self._shares[labels := self._labels(site)] > 0, labels, NO_LABEL)

    def _quota(self, site: Site, total: int) -> int:
        """Return the site's part of a sample of so many labelled rows, over all sites."""
        labelled = int((self._labels(site) != NO_LABEL).sum())
        return math.ceil(total / int(self._options["labelled"]) * labelled)

    def _sample(self, site: Site, labels: Labels, most: int | None = None) -> Indices:
        rows = np.flatnonzero(labels != NO_LABEL)
        return np.sort(generator(self._seed, "judged", site.name).permutation(rows)[:most])

    def _blocks(self, site: Site, rows: Indices) -> Iterator[tuple[Array, Array]]:
        """Yield Φ and the targets, which are zeros for a row without a single label."""
        labels, classes = self._told(site), np.arange(site.whole.evidence.shape[1])
        for block in _in_blocks(rows):
            targets = (labels[block, None] == classes).astype(np.float32)
            if site.name in self._options.get("moved", []):
                targets += site.state["judge.moves"].numpy()[block]
            yield self._features(site, block), targets

    def _features(self, site: Site, rows: Indices) -> Array:
        return self._expansion(_inputs(site, self._seed)[rows])

    @cached_property
    def _expansion(self) -> Expansion:
        return expansion_for(self._arrays, self._options["rows"], self._seed)

    @cached_property
    def _accounts(self) -> list[Account]:
        stacked = [part("accounts", self._arrays)[field.name] for field in fields(Account)]
        return [
            Account(float(b), *(t.numpy() for t in rest)) for b, *rest in zip(*stacked, strict=True)
        ]

    @cached_property
    def _shares(self) -> Array:
        counts = next(iter(self._spectra.values())).counts
        return np.asarray(counts / counts.sum())

    @cached_property
    def _spectra(self) -> dict[str, Spectrum]:
        return spectra_in(self._arrays)


def as_arrays(accounts: list[Account]) -> State:
    """Return accounts as a request holds them."""
    names = [field.name for field in fields(Account)]
    stacked = {name: np.array([getattr(each, name) for each in accounts]) for name in names}
    return under("accounts", {name: torch.from_numpy(array) for name, array in stacked.items()})


def spectra_as_arrays(spectra: dict[str, Spectrum]) -> State:
    return {
        f"{name}.{field}": torch.from_numpy(array)
        for name, spectrum in spectra.items()
        for field, array in vars(spectrum).items()
    }


def spectra_in(arrays: State) -> dict[str, Spectrum]:
    return {
        name: Spectrum(**{field: tensor.numpy() for field, tensor in tensors.items()})
        for name in KERNELS
        if (tensors := part(name, arrays))
    }


def _in_blocks(rows: Indices) -> list[Indices]:
    return np.array_split(rows, len(rows) // _BLOCK_ROWS + 1)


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
