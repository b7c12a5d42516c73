"""Score a deployed run, whose test rows and true labels stay at their sites.

Each site scores its own rows with the `Scorer` that a simulation has for all rows, and sends
counts. The server adds them up, and makes its figures with the same functions as that scorer. A
simulation does not go this way, because it can do better: it has each row, so it needs neither
coarse ranges of probability nor the mean of the sites' AUROCs, and it reads all audits in one pass.

This is the server's side, and `scoring_tasks` is the sites'.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedsift.config.schema import Config
from fedsift.core.errors import some
from fedsift.core.federation import Federation
from fedsift.core.stats import SiteStats
from fedsift.core.tensors import Tensors
from fedsift.deploy.run.scoring_tasks import EvalRequest, EvalResult, score, score_curves
from fedsift.evaluation.metrics.curves import Counts
from fedsift.evaluation.metrics.model_figures import SiteScores
from fedsift.evaluation.metrics.paired import Paired, PairedBrier
from fedsift.evaluation.metrics.relabels import (
    LABEL_FIGURES,
    Measured,
    memorisation_figures,
    pooled,
    values_or_none,
)
from fedsift.evaluation.metrics.site_accuracy import Tally, site_accuracies
from fedsift.evaluation.scoring import (
    FolderOf,
    Scorer,
    accuracies_by_counts,
    confusion_figures,
    site_figures,
)
from fedsift.models.inference.site_offsets import SiteOffsets

_AUDITED_LABEL_FIGURES = ("wrong_before", "wrong_after", "missing", "ambiguous", "filled_right")


@dataclass
class DeployedScorer:
    """The `fedsift.server.job.RunScorer` of a deployment.

    Attributes:
        sites: The sites, which are asked for their counts once the run has ended.
        config: The run's settings.
        server_scorer: The scorer for any rows of ``data.test``, which are the server's.
        scored: The sites that have scored the model for `final`, and so have it.
        unscored: Those that were asked to, and have not.
    """

    sites: Federation
    config: Config
    server_scorer: Scorer
    scored: list[str] = field(default_factory=list)
    unscored: list[str] = field(default_factory=list)

    def accuracy(self, state: Tensors) -> dict[str, float | None]:
        """Return a model's accuracy on the server's test rows."""
        return self.server_scorer.accuracy(state)

    def site_accuracies(self, state: Tensors, sites: Mapping[str, SiteStats]) -> dict[str, float]:
        """Return a model's accuracy at these sites, by the server's test rows."""
        return self.server_scorer.site_accuracies(state, sites)

    def memorised(self, state: Tensors, site: str | None = None) -> Measured:
        """Return no rows. The sites report this with their final scores."""
        return 0.0, 0

    def method_figures(
        self, versions: dict[str, int], site_suspicions: Mapping[str, float], folder_of: FolderOf
    ) -> dict[str, Any]:
        """Return nothing. The sites report these with their final scores."""
        return {}

    def relabel_precision(self, versions: dict[str, int], folder_of: FolderOf) -> None:
        """Return nothing, as the new labels stay at their sites."""

    def final(
        self,
        state: Tensors,
        temperature: float,
        site_offsets: SiteOffsets,
        sites: Mapping[str, SiteStats],
        folder_of: FolderOf,
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Score the finished model. Return result.json's overall figures, and each site's."""
        overall, by_site = self.server_scorer.final(
            state, temperature, site_offsets, sites, folder_of
        )
        if self.config.privacy.epsilon:
            return overall, {}

        self.sites.start_round(self.config.rounds)
        request = EvalRequest(state, temperature, list(site_offsets), len(self._classes))
        results, curves = self._ask_sites(request)
        self.scored = list(results)
        self.unscored = [site for site in self.sites.sites if site not in results]
        overall["notes"] = []
        overall |= self._model_figures(results, curves)
        overall |= _truth_figures(results.values())
        if self.unscored:
            overall["notes"].append(f"The scores lack {some(self.unscored)}, which sent none.")
        for site, result in results.items():
            figures = _site_figures(result, self._classes, overall["confusion"])
            by_site[site] = by_site.get(site, {}) | figures
        for site, accuracy in _site_accuracies(results, sites, len(self._classes)).items():
            by_site.setdefault(site, {})["site_accuracy"] = accuracy
        return overall, by_site

    @property
    def _classes(self) -> list[str]:
        return self.server_scorer.spec.classes

    def _ask_sites(self, request: EvalRequest) -> tuple[dict[str, EvalResult], Counts | None]:
        """Return each site's valid result, and the sum of their curves if that can be had.

        It cannot if too few sites are left for a masked sum. They are then asked without curves.
        """
        summed = self.sites.sum(score_curves, request)
        if summed:
            results = {site: EvalResult(**values) for site, values in summed.sites.items()}
            curves = summed.total.counts.round().numpy()
        else:
            results = self.sites.gather(score, request)
            curves = None

        size = len(self._classes) + 1
        valid_results = {
            site: result
            for site, result in results.items()
            if [len(row) for row in result.confusion] == [size] * size
        }
        if len(valid_results) < len(results):  # the curves would be of other rows than the counts
            curves = None
        return valid_results, curves

    def _model_figures(
        self, results: dict[str, EvalResult], curves: Counts | None
    ) -> dict[str, Any]:
        """Return the figures on the sites' test rows, or none if they have no such row."""
        class_count = len(self._classes)
        counts = np.zeros((class_count + 1, class_count + 1), int)
        for result in results.values():
            counts = counts + np.array(result.confusion)
        if not counts.any():
            return {}

        right = np.append(counts.diagonal()[:-1], 0)  # a label that is no class is never predicted
        figures: dict[str, Any] = accuracies_by_counts(right, counts.sum(1))
        figures |= confusion_figures(counts, curves, self._classes)
        if curves is None:
            figures["notes"] = [
                "ROC-AUC and calibration are unknown, as too few sites sent valid scores."
            ]
        return figures


def _truth_figures(results: Iterable[EvalResult]) -> dict[str, Any]:
    """Return the figures on labels, audits and the method, over the sites that know the truth."""
    with_truth = [result for result in results if result.labels]
    if not with_truth:
        return {}
    labels = [result.labels for result in with_truth]
    audits = [result.audit for result in with_truth]
    methods = [result.method for result in with_truth]
    label_shares = _weighted_means(labels, _AUDITED_LABEL_FIGURES)
    label_shares |= _weighted_means(methods, LABEL_FIGURES)
    label_shares |= memorisation_figures(_pooled_figure(methods, "memorised"))
    return {
        "labels": label_shares,
        "suspicion": _weighted_means(methods, ["row_auroc"]),
        "audit": _weighted_means(audits, ("auroc", "average_precision")),
    }


def _site_figures(
    result: EvalResult, classes: list[str], overall_confusion: list[list[int]]
) -> dict[str, Any]:
    """Return a site's figures in result.json, without any that contradict its own counts."""
    scores = SiteScores(*result.scores) if result.scores else None
    if scores:
        fits_its_counts = scores.observed_rows <= scores.rows == np.sum(result.confusion)
        if not (scores.rows and fits_its_counts):
            scores = None
    by_accuracy = Paired(*result.alone) if result.alone and sum(result.alone) else None
    by_brier = PairedBrier(*result.alone_brier) if result.alone_brier else None
    labels = _weighted_means([result.labels], _AUDITED_LABEL_FIGURES) if result.labels else {}
    return labels | site_figures(scores, by_accuracy, by_brier, classes, overall_confusion)


def _site_accuracies(
    results: dict[str, EvalResult], sites: Mapping[str, SiteStats], class_count: int
) -> dict[str, float]:
    """Return each site's accuracy, by the test rows that the sites hold."""
    no_rows = np.zeros((class_count + 1, class_count + 1), int)
    confusions = np.array(
        [results[site].confusion if site in results else no_rows for site in sites]
    )
    right = confusions.diagonal(axis1=1, axis2=2)[:, :-1]  # S × C
    rows = confusions.sum(2)  # S × (C + 1)
    return site_accuracies(
        {site: stats.counts for site, stats in sites.items()},
        by_class=Tally(right.sum(0), rows[:, :-1].sum(0)),
        by_site=Tally(right.sum(1), rows.sum(1)),
    )


def _weighted_means(sites: list[dict[str, Measured]], names: Iterable[str]) -> dict[str, Any]:
    """Average each figure over the sites, by the rows that it was measured on."""
    return values_or_none({name: _pooled_figure(sites, name) for name in names})


def _pooled_figure(sites: list[dict[str, Measured]], name: str) -> Measured:
    return pooled(figures[name] for figures in sites if name in figures)
