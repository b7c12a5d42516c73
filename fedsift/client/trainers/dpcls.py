"""DPCLS, for candidate sets. The maths is in `methods.dpcls` and `methods.dpcls_sets`."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from fedsift.client.trainers.cova import CovarianceTrainer
from fedsift.client.trainers.nearest import check_size, nearest_graph
from fedsift.config.schema import Config
from fedsift.config.trainers import DpclsSettings
from fedsift.data.evidence import is_ambiguous, is_informative
from fedsift.data.traits import Traits
from fedsift.errors import InputError
from fedsift.methods.dpcls import MAX_EXACT_ROWS, Candidates, KernelRidge, disambiguate
from fedsift.methods.dpcls_sets import SetDissimilarity, common_sets, membership
from fedsift.methods.neighbours import Array
from fedsift.models.network import part, under

if TYPE_CHECKING:
    from fedsift.client.site import Site
    from fedsift.strategies.base import Role

_LEAST_EXACT_ROWS = 50
_QUICK_EXACT_ROWS = 1500  # at one site, or as much work spread over several
_FEW_SITES, _FEW_ROWS = 10, 5000  # up to these, twice the features cost only seconds
_PASSES = 100  # that the penalty's schedule is made for; they are spread over the rounds


class Dpcls(CovarianceTrainer):
    """For candidate sets: rows whose sets are disjoint keep their neighbours apart."""

    infers_labels = True

    @classmethod
    def defaults(cls, config: Config, traits: Traits) -> dict[str, Any]:
        strategy, settings = config.strategy.name, cast(DpclsSettings, config.trainer)
        # A network can memorise its soft labels, so it guides them less well than a site's own
        # regression does, unless the site is tiny. A shared regression is better than either.
        sizes = np.array(list(traits.labelled.values()), float)
        local = strategy == "solo" or (strategy != "ridge" and sizes.mean() >= _LEAST_EXACT_ROWS)
        quick = (sizes**3).sum() <= _QUICK_EXACT_ROWS**3
        exact = config.flat().get("trainer.exact", bool(quick and (local or len(sizes) == 1)))
        defaults: dict[str, Any] = {"trainer.exact": exact}
        if strategy == "ridge":
            defaults |= {"rounds": _PASSES, "trainer.warm-up": 0}
            defaults["model.name"] = "linear" if settings.kernel == "linear" else "fourier"
            if exact:  # no Gram matrix is formed, so the features can be many
                defaults["model.hidden"] = min(2**14, 2**25 // int(np.prod(traits.shape)))
            else:  # the paper's values suit the exact form
                defaults |= {"trainer.alpha": 0.02, "trainer.ridge": 0.075}
                if len(sizes) <= _FEW_SITES and sizes.sum() <= _FEW_ROWS:
                    defaults["model.hidden"] = 4096
        return defaults

    @classmethod
    def check(cls, config: Config, traits: Traits) -> None:
        check_size(traits.labelled)
        site, rows = max(traits.labelled.items(), key=lambda item: item[1])
        if cast(DpclsSettings, config.trainer).exact and rows > MAX_EXACT_ROWS:
            raise InputError(
                f"trainer.exact: {site} has {rows:,} labelled rows, and the exact solver takes at "
                f"most {MAX_EXACT_ROWS:,}. Use the cross-site form: trainer.exact=false, best "
                "with strategy.name=ridge."
            )

    @cached_property
    def settings(self) -> DpclsSettings:
        return cast(DpclsSettings, self.config.trainer)

    def soft_labels(self, site: Site, role: Role) -> Array | None:
        if not is_ambiguous(site.evidence).any():
            return None
        known = is_informative(site.evidence)
        if self.settings.exact:
            if "soft" in site.state:
                return None
            confidences = self._solve(site, known)
        elif self.request.round > self.settings.warm_up * self.config.rounds:
            confidences = self._one_pass(site, known, role.opinion(site))
        else:
            return None
        soft = np.zeros(site.evidence.shape, np.float32)
        soft[known] = confidences
        return soft

    def _solve(self, site: Site, known: Candidates) -> Array:
        settings = self.settings
        regression = KernelRidge(site.flat_rows()[known], settings.kernel, settings.ridge)
        weights = nearest_graph(site, settings.neighbours, known)
        return disambiguate(
            site.evidence[known], regression.predict, weights, settings.alpha, settings.beta
        )

    def _one_pass(self, site: Site, known: Candidates, fitted: Array) -> Array:
        """The shared model stands for the regression, and has been fitted since the last pass."""
        settings, candidates = self.settings, site.evidence[known]
        sets, totals = self._sets(site, candidates, known)
        if stored := part("dpcls", site.state):
            variables = SetDissimilarity(**{name: t.numpy() for name, t in stored.items()})
        else:
            variables = SetDissimilarity.start(candidates, len(sets))
        variables = variables.step(
            (self.request.round - 1) * _PASSES // self.config.rounds,
            fitted[known],
            candidates,
            nearest_graph(site, settings.neighbours, known),
            sets,
            totals,
            settings.alpha,
            settings.beta,
        )
        arrays = {name: np.ascontiguousarray(a, np.float32) for name, a in vars(variables).items()}
        site.remember(under("dpcls", {name: torch.from_numpy(a) for name, a in arrays.items()}))
        return variables.confidences

    def _sets(self, site: Site, candidates: Candidates, known: Candidates) -> tuple[Any, Array]:
        """Return the federation's sets and their totals, or the site's own if it is alone."""
        if shared := part("sets", self.request.arrays):
            return shared["classes"].numpy() > 0, shared["totals"].numpy()
        sets = common_sets(candidates)[0][: self.settings.max_sets]
        return sets, membership(candidates, sets) @ site.memberships.numpy()[known]
