"""DPCLS, for candidate sets. The maths is in `methods.dpcls.solver` and `methods.dpcls.candidate_sets`.

In the cross-site form, each site first lists its common candidate sets. In every round, it adds up
its soft labels over the rows of each set that the server chose: the totals T.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, cast

import numpy as np
import torch
from pydantic import Field

from fedsift.client.context import TaskContext
from fedsift.client.trainers.losses import SoftLabelTrainer
from fedsift.client.trainers.on_graph import check_size, nearest_graph
from fedsift.config.schema import Config
from fedsift.config.trainers import DpclsSettings
from fedsift.core.arrays import FloatArray
from fedsift.core.errors import InputError
from fedsift.core.evidence import is_ambiguous, is_informative
from fedsift.core.federation import Federation
from fedsift.core.site import Site
from fedsift.core.stats import DatasetInfo, label_counts
from fedsift.core.task import ClassIndex, RowCount, task
from fedsift.core.tensors import Tensors, add_prefix, strip_prefix
from fedsift.core.trainer import ModelOutputs
from fedsift.methods.dpcls.candidate_sets import SetDissimilarity, distinct_sets, set_membership
from fedsift.methods.dpcls.solver import MAX_EXACT_ROWS, Candidates, KernelRidge, disambiguate

_LEAST_EXACT_ROWS = 50
_QUICK_EXACT_ROWS = 1500  # at one site, or as much work spread over several
_FEW_SITES, _FEW_ROWS = 10, 5000  # up to these, twice the features cost only seconds
_PASSES = 100  # that the penalty's schedule is made for; they are spread over the rounds


@dataclass(frozen=True)
class CommonSets:
    """In the cross-site form, its commonest candidate sets, each with its number of rows."""

    sets: list[tuple[Annotated[list[ClassIndex], Field(min_length=1)], RowCount]]


@task
def list_sets(context: TaskContext, request: None) -> CommonSets:
    settings, evidence = cast(DpclsSettings, context.config.trainer), context.site.evidence
    sets, rows = distinct_sets(evidence[is_informative(evidence)])
    sent = min(settings.max_sets, int((rows >= context.config.privacy.least_rows).sum()))
    return CommonSets([(np.flatnonzero(sets[n]).tolist(), int(rows[n])) for n in range(sent)])


class Dpcls(SoftLabelTrainer):
    """For candidate sets: rows whose sets are disjoint keep their neighbours apart."""

    settings: DpclsSettings
    infers_labels = True
    tasks = (list_sets,)

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        strategy, settings = config.strategy.name, cast(DpclsSettings, config.trainer)
        # A network can memorise its soft labels, so it guides them less well than a site's own
        # regression does, unless the site is tiny. A shared regression is better than either.
        sizes = np.array(list(info.labelled.values()), float)
        local = strategy == "solo" or (strategy != "ridge" and sizes.mean() >= _LEAST_EXACT_ROWS)
        quick = (sizes**3).sum() <= _QUICK_EXACT_ROWS**3
        exact = config.flat().get("trainer.exact", bool(quick and (local or len(sizes) == 1)))
        defaults: dict[str, Any] = {"trainer.exact": exact}
        if strategy == "ridge":
            defaults |= {"rounds": _PASSES, "trainer.warm-up": 0}
            defaults["model.name"] = "linear" if settings.kernel == "linear" else "fourier"
            if exact:  # no Gram matrix is formed, so the features can be many
                defaults["model.hidden"] = min(2**14, 2**25 // int(np.prod(info.shape)))
            else:  # the paper's values suit the exact form
                defaults |= {"trainer.alpha": 0.02, "trainer.ridge": 0.075}
                few = len(sizes) <= _FEW_SITES and sizes.sum() <= _FEW_ROWS
                if few and config.privacy.level == "open":
                    defaults["model.hidden"] = 4096
        return defaults

    @classmethod
    def check(cls, config: Config, info: DatasetInfo) -> None:
        check_size(info.labelled)
        site, rows = max(info.labelled.items(), key=lambda item: item[1])
        if cast(DpclsSettings, config.trainer).exact and rows > MAX_EXACT_ROWS:
            raise InputError(
                f"trainer.exact: {site} has {rows:,} labelled rows, and the exact solver takes at "
                f"most {MAX_EXACT_ROWS:,}. Use the cross-site form: trainer.exact=false, best "
                "with strategy.name=ridge."
            )

    @classmethod
    def init(cls, federation: Federation, config: Config) -> tuple[Tensors, Tensors]:
        if (settings := cast(DpclsSettings, config.trainer)).exact:
            return {}, {}
        rows: Counter[tuple[int, ...]] = Counter()
        for site in federation.gather(list_sets, None).values():
            rows.update({tuple(held): count for held, count in site.sets})
        chosen, classes = rows.most_common(settings.max_sets), len(label_counts(federation.sites))
        sets, totals = torch.zeros(2, len(chosen), classes)
        for place, (held, count) in enumerate(chosen):
            sets[place, list(held)], totals[place, list(held)] = 1, count / len(held)
        return {"sets": sets}, {"totals": totals}

    @classmethod
    def statistics(cls, site: Site, config: Config, constants: Tensors) -> Tensors:
        sets = constants["sets"].numpy() > 0
        inside = site.cached("sets", lambda: set_membership(site.evidence, sets))
        enough = inside.sum(1) >= config.privacy.least_rows
        return {"totals": torch.from_numpy(inside @ site.memberships.numpy() * enough[:, None])}

    def soft_labels(self, site: Site, model: ModelOutputs) -> FloatArray | None:
        if not is_ambiguous(site.evidence).any():
            return None
        known = is_informative(site.evidence)
        if self.settings.exact:
            if "soft" in site.state:
                return None
            confidences = self._solve(site, known)
        elif site.round > self.settings.warm_up * self.config.rounds:
            confidences = self._one_pass(site, known, model.probabilities())
        else:
            return None
        soft = np.zeros(site.evidence.shape, np.float32)
        soft[known] = confidences
        return soft

    def _solve(self, site: Site, known: Candidates) -> FloatArray:
        settings = self.settings
        regression = KernelRidge(site.flat_rows()[known], settings.kernel, settings.ridge)
        weights = nearest_graph(site, settings.neighbours, known)
        return disambiguate(
            site.evidence[known], regression.predict, weights, settings.alpha, settings.beta
        )

    def _one_pass(self, site: Site, known: Candidates, fitted: FloatArray) -> FloatArray:
        """The shared model stands for the regression, and has been fitted since the last pass."""
        own, candidates = self.settings, site.evidence[known]
        sets, totals = self._sets(site, candidates, known)
        if stored := strip_prefix("dpcls", site.state):
            variables = SetDissimilarity(**{name: t.numpy() for name, t in stored.items()})
        else:
            variables = SetDissimilarity.start(candidates, len(sets))
        passes = (site.round - 1) * _PASSES // self.config.rounds
        graph, alpha, beta = nearest_graph(site, own.neighbours, known), own.alpha, own.beta
        variables = variables.step(
            passes, fitted[known], candidates, graph, sets, totals, alpha, beta
        )
        arrays = {name: np.ascontiguousarray(a, np.float32) for name, a in vars(variables).items()}
        site.store(add_prefix("dpcls", {name: torch.from_numpy(a) for name, a in arrays.items()}))
        return variables.confidences

    def _sets(
        self, site: Site, candidates: Candidates, known: Candidates
    ) -> tuple[Any, FloatArray]:
        """Return the federation's sets and their totals, or the site's own if it is alone."""
        if (shared := self._inputs.constants.get("dpcls.sets")) is not None:
            return shared.numpy() > 0, self._inputs.totals["dpcls.totals"].numpy()
        sets = distinct_sets(candidates)[0][: self.settings.max_sets]
        return sets, set_membership(candidates, sets) @ site.memberships.numpy()[known]
