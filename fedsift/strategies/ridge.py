"""One shared ridge regression in closed form, as DPCLS needs it.

Sites send ΦᵀΦ once. In each round they improve their confidences F and send the change in ΦᵀF,
so a site that sits out leaves its last part in place. A lone site that runs the exact solver
fits the regression itself, in one round.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from torch import Tensor

from fedsift.config.schema import Config
from fedsift.config.trainers import DpclsSettings
from fedsift.data.evidence import is_informative
from fedsift.data.traits import Traits
from fedsift.errors import InputError, RunError
from fedsift.messages.courier import Courier
from fedsift.messages.records import Answer, Request, to_arrays, to_state
from fedsift.methods.neighbours import Array
from fedsift.methods.ridge import RidgeSolver, solve_wide, with_intercept
from fedsift.models.card import ModelCard
from fedsift.models.heads import Fourier
from fedsift.models.network import State, under
from fedsift.strategies.base import TRAINED, Role, Strategy, require_answers, training_metrics
from fedsift.strategies.candidate_sets import set_totals

if TYPE_CHECKING:
    from fedsift.client.site import Site

MAX_FEATURES = 8192  # their Gram matrix is 256 MiB
_WEIGHT, _BIAS, _SIGMA = "head.first.weight", "head.first.bias", "head.sigma"
_LEARNED = (_WEIGHT, _BIAS, _SIGMA)  # the rest of the network follows from the seed


class RidgeRole(Role):
    tasks = (*Role.tasks, "survey", "gram")

    def weights_for(self, site: Site) -> State:
        return site.initial_weights | self.weights

    def survey(self, site: Site) -> Answer:
        rows = site.flat_rows()
        rows = rows if len(rows) >= self.config.privacy.least_rows else rows[:0]
        sums = {"rows": torch.from_numpy(rows.sum(0, dtype=np.float64))}
        squares = float(np.einsum("ij,ij->", rows, rows, dtype=np.float64))
        return Answer(sums, {"rows": len(rows), "squares": squares})

    def gram(self, site: Site) -> Answer:
        features = self._features(site)
        sums = {"gram": features.T @ features, "moments": features.T @ _targets(site)}
        return Answer({name: torch.from_numpy(array) for name, array in sums.items()})

    def opinion(self, site: Site) -> Array:
        """Return P, which is fitted to probabilities but is not one itself."""
        fitted = np.zeros(site.evidence.shape, np.float32)
        solution = torch.vstack([self.weights[_WEIGHT].T, self.weights[_BIAS]]).numpy()
        fitted[is_informative(site.evidence)] = self._features(site) @ solution
        return fitted

    def train(self, site: Site) -> Answer:
        settings, before = cast(DpclsSettings, self.config.trainer), _targets(site)
        site.infer_labels(self)
        features, targets = self._features(site), _targets(site)
        if settings.exact:
            solution = solve_wide(features[:, :-1], targets, settings.ridge).astype(np.float32)
            sums = {"solution": torch.from_numpy(solution)}
            fitted: Array = features @ solution
        else:
            sums = {"moments": torch.from_numpy(features.T @ (targets - before))}
            sums |= set_totals(site, self.config, self.request)
            fitted = self.opinion(site)[is_informative(site.evidence)]
        loss = float(np.square(fitted - targets).sum(1).mean())
        return Answer(sums, {"rows": len(targets), "loss": loss})

    def _features(self, site: Site) -> Array:
        """Return Φ for the rows that have a label or a candidate set."""

        def make() -> Array:
            network = site.network(self.weights_for(site))
            rows = site.flat_rows()[is_informative(site.evidence)]
            if not isinstance(network.head, Fourier):
                return with_intercept(rows)
            features = np.ones((len(rows), network.head.first.in_features + 1), np.float32)
            for start in range(0, len(rows), 256):
                block = torch.from_numpy(rows[start : start + 256]).to(self.config.device)
                features[start : start + 256, :-1] = network.head.features(block).cpu().numpy()
            return features

        return site.resident("features", make)


def _targets(site: Site) -> Array:
    return site.memberships.numpy()[is_informative(site.evidence)]


class Ridge(Strategy):
    """Fit one regression in closed form from the sites' sums. It runs dpcls."""

    role = RidgeRole
    memory = ("included", "moments")

    def __init__(self, config: Config, card: ModelCard, courier: Courier) -> None:
        super().__init__(config, card, courier)
        self.settings = cast(DpclsSettings, config.trainer)
        self.included = list(courier.members)  # the sites whose rows are in the Gram matrix
        self.moments: Tensor | None = None  # ΦᵀF
        self._solver: RidgeSolver | None = None

    @classmethod
    def check(cls, config: Config, traits: Traits) -> None:
        settings, model = cast(DpclsSettings, config.trainer), config.model
        wanted = "linear" if settings.kernel == "linear" else "fourier"
        if model.name != wanted or model.scaling != "none":
            raise InputError(
                f"ridge with trainer.kernel={settings.kernel} needs model.name={wanted}, "
                "without model.scaling. For another model, use fedavg or fedcova."
            )
        if settings.exact and len(traits.rows) > 1:
            raise InputError(
                "trainer.exact: under ridge, the exact solver needs a single site. Use the "
                "cross-site form, trainer.exact=false, or run it at each site under fedavg."
            )
        features = math.prod(traits.shape) if wanted == "linear" else model.hidden or 0
        if features > MAX_FEATURES and not settings.exact:
            key = "trainer.kernel=linear" if wanted == "linear" else "model.hidden"
            raise InputError(f"{key}: ridge takes {MAX_FEATURES:,} features, not {features:,}.")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._state = to_state(arrays)
        self._shape = [self._state[_WEIGHT].shape[1] + 1, len(self.card.classes)]
        if server_round == 1 and _SIGMA in self._state:
            self._state[_SIGMA] = self._sigma()
        if not (self._solver or self.settings.exact):
            self._prepare()
        network = under("network", {n: t for n, t in self._state.items() if n in _LEARNED})
        name = "solution" if self.settings.exact else "moments"
        expects = {name: self._shape} | self.sets.expects
        request = Request(
            "train", server_round, network | self.sets.arrays, {}, expects, tells=TRAINED
        )
        return self.courier.ask(request, self.participants(server_round))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        reply = self.courier.collect(replies)
        if reply.figures and self.settings.exact:
            self._adopt(reply.sums["solution"])
            self.finished = True
        elif reply.figures:
            self.sets.absorb(reply)
            self._refit(cast(Tensor, self.moments) + reply.sums["moments"])
        return to_arrays(self._state), training_metrics(reply)

    def able(self) -> list[str]:
        """Leave out any site whose rows are missing from the Gram matrix."""
        return [site for site in super().able() if site in self.included]

    def _prepare(self) -> None:
        """Factor the Gram matrix. It is too large for checkpoints, so a resumed run asks again."""
        if self.moments is None:
            self.sets.agree(self.config, self.courier, len(self.card.classes))
        scale = under("network", {n: t for n, t in self._state.items() if n == _SIGMA})
        expects = {"gram": self._shape[:1] * 2, "moments": self._shape}
        self.courier.link.hosts(self.included, len(self.included))
        request = Request("gram", arrays=scale, expects=expects)
        reply = require_answers(self.courier, request, "sum their features", self.included)
        self._solver = RidgeSolver(reply.sums["gram"].numpy(), self.settings.ridge)
        if self.moments is None:
            self.included = list(reply.figures)
            self._refit(reply.sums["moments"])
        elif reply.failures:
            raise RunError(f"To resume, ridge needs every site. {self.courier.last_trouble()}")

    def _sigma(self) -> Tensor:
        """Return the root mean square distance between rows, which follows from sums."""
        expects = {"rows": [math.prod(self.card.architecture.shape)]}
        request = Request("survey", expects=expects, tells=("rows", "squares"))
        reply = require_answers(self.courier, request, "sum their rows")
        rows, squares = (sum(f[key] for f in reply.figures.values()) for key in ("rows", "squares"))
        variance = rows and squares / rows - float((reply.sums["rows"] / rows).square().sum())
        return torch.tensor(math.sqrt(2 * variance) if variance > 0 else 1.0)

    def _refit(self, moments: Tensor) -> None:
        assert self._solver
        self.moments = moments
        self._adopt(torch.from_numpy(self._solver.solve(moments.numpy())))

    def _adopt(self, solution: Tensor) -> None:
        self._state |= {_WEIGHT: solution[:-1].T.float().contiguous(), _BIAS: solution[-1].float()}
