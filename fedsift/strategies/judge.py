"""The kernel judge: a second opinion on each label, from a regression that never saw that label.

Its features are fixed and random, so it has no encoder that could memorise. It audits beside any
strategy, after the last round. Only sift also consults it before the first.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fedsift.config.schema import Config
from fedsift.messages.courier import Courier
from fedsift.messages.records import Reply, Request, Shapes
from fedsift.methods import calibration
from fedsift.methods.leave_one_out import Spectrum, Sums
from fedsift.models.card import ModelCard
from fedsift.models.network import State, under
from fedsift.strategies.judge_role import (
    KERNELS,
    PENALTIES,
    as_arrays,
    described,
    expansion_for,
    spectra_as_arrays,
    spectra_in,
)

LEAST_LABELS = 10

_AVERAGED, _NEAR_BEST = 5, 1.01  # how many regressions are averaged, and within which error
_REFINEMENTS = 2
_MANY_ROWS = 100_000  # past this, more kernels or refinements gain too little for their time
_UNEQUAL = 0.15  # the deviation of the sites' weights at which fitting again pays


class Unfit(Exception):
    """The judge cannot be fitted; the message says why."""


class Judge:
    """The server's side. It fits the judge in ten or twelve exchanges, and refines it in four."""

    def __init__(self, config: Config, courier: Courier, card: ModelCard, round: int) -> None:
        """In ``round`` 0 it sees only the training rows, and after the last round all."""
        self._config, self._courier, self._classes = config, courier, len(card.classes)
        self._round = round
        blank = np.zeros((1, *card.architecture.shape), np.uint8)
        self._width = described(blank, config.seed).shape[1]
        self._sites = list(courier.members)
        self._arrays: State = {}
        self._spectra: State = {}
        self._options: dict[str, Any] = {}

    def fit(self) -> None:
        if all(member.featureless for member in self._courier.members.values()):
            raise Unfit("the rows have no features")
        reply = self._ask(
            "spread", {"rows": [self._width], "squares": [self._width]}, "rows", "labelled"
        )
        rows = sum(figures["rows"] for figures in reply.figures.values())
        labelled = {site: f["labelled"] for site, f in reply.figures.items() if f["labelled"]}
        if sum(labelled.values()) < LEAST_LABELS:
            raise Unfit(f"fewer than {LEAST_LABELS} rows have a single label")
        mean = reply.sums["rows"] / rows
        variances = (reply.sums["squares"] / rows - mean**2).clamp(min=0)
        self._arrays = {"mean": mean.float(), "variances": variances.float()}
        self._sites = list(labelled)
        self._options = {"rows": rows, "labelled": sum(labelled.values())}
        self._options["weights"] = dict.fromkeys(labelled, 1.0)
        self._regress(list(KERNELS))
        self._reweigh(labelled)
        self._calibrate()

    def refine(self) -> None:
        """Fit the regressions again, to the probable classes, which scatter less than the labels.

        They owe a little to each other's labels, so the result is for training, not for an audit.
        """
        spectra = spectra_in(self._spectra)
        width = len(next(iter(spectra.values())).used)
        expects = {"moments": [width, self._classes], "totals": [self._classes]}
        for _ in range(_REFINEMENTS if self._options["rows"] <= _MANY_ROWS else 1):
            reply = self._ask("move", expects)
            self._options["moved"] = list(reply.figures)
            sums = {name: tensor.numpy() for name, tensor in reply.sums.items()}
            self._choose({name: spectra[name].moved(**sums) for name in self._options["chosen"]})

    def attached_to(self, request: Request) -> Request:
        arrays = request.arrays | under("judge", self._arrays | self._spectra)
        return replace(request, arrays=arrays, options=request.options | {"judge": self._options})

    def _calibrate(self) -> None:
        spectra, classes, count = self._spectra, self._classes, len(calibration.SHARPNESSES)
        shapes = [[len(calibration.ODDS)], [classes, classes], [classes], []]
        expects = {n: [count, *s] for n, s in zip(calibration.Tally._fields, shapes, strict=True)}
        counts = spectra[f"{next(iter(self._options['chosen']))}.counts"].double().numpy()
        accounts = calibration.first_accounts(counts / counts.sum())
        for step in calibration.STEPS:
            self._arrays |= as_arrays(tried := accounts)
            sums = self._ask("tally", expects).sums
            summed = calibration.Tally(**{name: sums[name].double().numpy() for name in expects})
            accounts, self._spectra = step(tried, summed), {}
        places, repeats = np.unique(calibration.chosen(tried, summed), return_counts=True)
        self._arrays |= as_arrays([accounts[place] for place in places])
        self._options["shares"], self._spectra = (repeats / repeats.sum()).tolist(), spectra

    def _reweigh(self, labelled: dict[str, int]) -> None:
        """Fit again, if some sites are far more reliable than others."""
        weights = {
            site: f["weight"] for site, f in self._ask("weight", {}, "weight").figures.items()
        }
        sizes, values = [labelled[site] for site in weights], np.array(list(weights.values()))
        values /= np.average(values, weights=sizes)
        if np.average((values - 1) ** 2, weights=sizes) > _UNEQUAL**2:
            self._options["weights"] = dict(zip(weights, values.tolist(), strict=True))
            self._regress(list(self._options["chosen"]))

    def _regress(self, kernels: list[str]) -> None:
        widths = expansion_for(self._arrays, self._options["rows"], self._config.seed).widths
        self._spectra, width = {}, sum(widths)
        shapes = {"gram": [width, width], "moments": [width, self._classes]}
        reply = self._ask("sums", shapes | {"counts": [self._classes]})
        self._options["weights"] = {site: self._options["weights"][site] for site in reply.figures}
        sums = Sums(**{name: tensor.numpy() for name, tensor in reply.sums.items()})
        spectra = {}
        for name in kernels:
            shares = np.array(KERNELS[name]) / sum(KERNELS[name])
            if all(count or not share for count, share in zip(widths, shares, strict=True)):
                spectra[name] = Spectrum.fit(sums, np.repeat(np.sqrt(shares), widths))
        self._choose(spectra)

    def _choose(self, spectra: dict[str, Spectrum]) -> None:
        """Keep the regressions that best predict the rows left out."""
        names = [name for name in KERNELS if name in spectra]
        self._spectra = spectra_as_arrays(spectra)
        trial = self._ask("trial", {"errors": [len(names), len(PENALTIES)]})
        errors = trial.sums["errors"].flatten()
        chosen: dict[str, list[float]] = {}
        for place in errors.argsort(stable=True)[:_AVERAGED].tolist():
            name, penalty = names[place // len(PENALTIES)], PENALTIES[place % len(PENALTIES)]
            affordable = not chosen or name in chosen or self._options["rows"] <= _MANY_ROWS
            if affordable and errors[place] <= _NEAR_BEST * errors.min():
                chosen.setdefault(name, []).append(penalty)
        self._options["chosen"] = chosen
        self._spectra = spectra_as_arrays({name: spectra[name] for name in chosen})

    def _ask(self, step: str, expects: Shapes, *tells: str) -> Reply:
        self._options["step"] = step
        request = self.attached_to(Request("consult", self._round, expects=expects, tells=tells))
        reply = self._courier.exchange(request, self._sites)
        if not reply.figures:
            raise Unfit(self._courier.last_trouble().rstrip("."))
        self._sites = list(reply.figures)
        return reply
