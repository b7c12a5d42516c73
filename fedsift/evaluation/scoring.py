"""Score a model on the test rows, and the sites' audits against the true labels.

The scorer stands outside the federation. It reads what the sites wrote into their folders, and
nothing that it sees affects training. In a deployment, each site has one for its own rows, and
`fedsift.deploy.scoring` adds up their counts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from fedsift.auditing.tasks.alone import PREDICTED, PROBABILITIES, TEST_LABELS
from fedsift.config.schema import Config
from fedsift.core.arrays import FloatArray
from fedsift.core.evidence import NO_LABEL, Labels, single_labels
from fedsift.core.lazy_rows import Rows, as_rows
from fedsift.core.site import PROPOSED
from fedsift.core.tensors import Tensors, to_device_if_fits
from fedsift.data.array_types import Features, Names
from fedsift.evaluation.metrics.curves import Counts, class_figures, count_by_probability
from fedsift.evaluation.metrics.model_figures import MIN_TEST_ROWS, SiteScores, has_learned
from fedsift.evaluation.metrics.paired import Paired, PairedBrier
from fedsift.evaluation.outcomes import (
    Measured,
    Truth,
    audit_figures,
    label_figures,
    read_outcome,
    site_label_figures,
    wrong_among_trained,
)
from fedsift.models.inference.site_offsets import SiteOffsets, offsets_of_rows, site_numbers
from fedsift.models.networks.network import Model, infer
from fedsift.models.spec import ModelSpec
from fedsift.store.site_folder import SiteFolder

_PROBABILITY_BINS = 4096

FolderOf = Callable[[str], SiteFolder]


@dataclass(frozen=True)
class FinalModel:
    """A finished model. Its probabilities are softmax(scores / temperature + a site's offsets)."""

    state: Tensors
    temperature: float
    site_offsets: SiteOffsets


class _CachedScores(NamedTuple):
    """The test rows' n × C scores under the model that was run last."""

    state: Tensors
    precision: str
    scores: torch.Tensor


class _LabelCounts(NamedTuple):
    """How many labels a site trains on in one version of its state, and how many are wrong."""

    version: int
    wrong: int
    total: int


@dataclass
class Scorer:
    """Scores a model and the audits, with the test rows and any true labels of one process.

    Attributes:
        spec: The model's description.
        config: The run's settings.
        features: The n encoded test rows.
        labels: Their n labels.
        test_sites: Each test row's site, or "" if that is not known.
        site_names: The sites to score.
        truths: The true labels of each site for which they are known.
        test_nodes: For a graph, each site's labels of test nodes, with ``NO_LABEL`` for the others.
        threads: The number of threads that run the model.
    """

    spec: ModelSpec
    config: Config
    features: Features
    labels: Labels
    test_sites: Names
    site_names: list[str]
    truths: dict[str, Truth] = field(default_factory=dict)
    test_nodes: dict[str, Labels] = field(default_factory=dict)
    threads: int = 1
    _cached: _CachedScores | None = None
    _label_counts: dict[str, _LabelCounts] = field(default_factory=dict)  # the latest, by site

    @cached_property
    def _model(self) -> Model:
        return Model(self.spec.architecture).to(self.config.device)

    @cached_property
    def _rows_on_device(self) -> Rows:
        return to_device_if_fits(as_rows(self.features), self.config.device)

    def accuracy(self, state: Tensors) -> dict[str, float | None]:
        """Return a model's accuracy, plain and as the mean over classes, on the test rows."""
        if not len(self.labels):
            return {"accuracy": None, "balanced_accuracy": None}
        predicted = self._scores(state, self.config.precision).argmax(1).numpy()
        return accuracies(predicted, self.labels)

    def relabel_precision(self, versions: dict[str, int], folder_of: FolderOf) -> float | None:
        """Return the share of right labels among the changes that the sites' states propose."""
        are_right: list[bool] = []
        for name in versions.keys() & self.truths.keys():
            state = folder_of(name).load_state(versions[name])
            truth = self.truths[name]
            proposed = state[PROPOSED].numpy()
            row_count = len(proposed)
            true_labels = truth.labels[:row_count]
            current = np.asarray(state.get("labels", single_labels(truth.evidence[:row_count])))
            is_change = (proposed != current) & (proposed != NO_LABEL)
            is_scored = is_change & (true_labels >= 0)
            are_right += (proposed == true_labels)[is_scored].tolist()
        return fmean(are_right) if are_right else None

    def wrong_in_training(self, versions: dict[str, int], folder_of: FolderOf) -> float | None:
        """Return the share of wrong labels among those that these states of the sites train on."""
        for name, truth in self.truths.items():
            version = versions.get(name, 0)
            if name not in self._label_counts or self._label_counts[name].version != version:
                state = folder_of(name).load_state(version) if version else {}
                self._label_counts[name] = _LabelCounts(version, *wrong_among_trained(truth, state))
        wrong = sum(counts.wrong for counts in self._label_counts.values())
        total = sum(counts.total for counts in self._label_counts.values())
        return wrong / total if total else None

    def final(
        self, state: Tensors, temperature: float, site_offsets: SiteOffsets, folder_of: FolderOf
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Score the model and the audits, for all sites together and for each."""
        model = FinalModel(state, temperature, site_offsets)
        classes = self.spec.classes
        predicted, labels = self.predictions(model, folder_of)
        overall: dict[str, Any] = accuracies(predicted, labels)
        overall |= {"confusion": None, "model_learned": None}
        counts = confusion(predicted, labels, len(classes))
        if counts[:-1, :-1].any():
            curves = self.by_probability(model, _PROBABILITY_BINS) if len(self.labels) else None
            overall |= confusion_figures(counts, curves, classes)

        by_site: dict[str, Any] = {name: {} for name in self.site_names}
        if self.truths:
            outcome = self.outcome(folder_of, *self.truths)
            overall["labels"] = _values_or_none(label_figures(outcome))
            overall["audit"] = _values_or_none(audit_figures(outcome))
            label_shares = site_label_figures(outcome, len(self.truths))
            for name, shares in zip(self.truths, label_shares, strict=True):
                by_site[name] = _values_or_none(shares)

        scores = self.site_scores(model) if overall["confusion"] else {}
        has_site_folders = not self.config.data.is_deployed()
        for name, figures in by_site.items():
            by_accuracy = None
            by_brier = None
            if has_site_folders:
                by_accuracy, by_brier = self.compare_with_local(folder_of, name)
            figures |= site_figures(
                scores.get(name), by_accuracy, by_brier, classes, overall["confusion"]
            )
        return overall, by_site

    def site_scores(self, model: FinalModel) -> dict[str, SiteScores]:
        """Score each site that has enough test rows. Under differential privacy, score none."""
        if self.config.privacy.epsilon:
            return {}
        probabilities = self.probabilities(model)
        numbers = site_numbers(self.test_sites, self.site_names)
        rows_by_number = pd.Series(numbers).groupby(numbers).indices
        min_class_rows = self.config.privacy.least_rows
        by_site = {}
        for number, name in enumerate(self.site_names):
            rows = rows_by_number.get(number, [])
            scores = SiteScores.of(probabilities[rows], self.labels[rows], min_class_rows)
            if scores:
                by_site[name] = scores
        return by_site

    def probabilities(self, model: FinalModel) -> FloatArray:
        """Return the test rows' n × C probabilities, in full precision as `predict` has them."""
        class_count = len(self.spec.classes)
        if not len(self.labels):
            return np.zeros((0, class_count))
        logits = self._scores(model.state, "full").double() / model.temperature
        if model.site_offsets:
            logits += torch.from_numpy(offsets_of_rows(self.test_sites, model.site_offsets))
        return logits.softmax(1).numpy()

    def by_probability(self, model: FinalModel, bins: int) -> Counts:
        """Count the test rows in ``bins`` ranges of each class's probability."""
        return count_by_probability(self.probabilities(model), self.labels, bins)

    def compare_with_local(
        self, folder_of: FolderOf, name: str
    ) -> tuple[Paired | None, PairedBrier | None]:
        """Compare the shared model with the one that a site trained alone, on its held-out rows.

        Returns:
            Two comparisons, each of which may be None. The first is by accuracy, if the true
            labels are known; the audit has reported that on the given labels. The second is by
            the Brier score, if a class is rare at the site and its figures may leave the site.
        """
        if not (self.config.audit.alone and self.config.audit.all_rows):
            return None, None
        state = folder_of(name).load_state()
        if PREDICTED not in state:
            return None, None
        by_accuracy = None
        labels = np.asarray(state.get(TEST_LABELS, []))
        if name in self.truths:
            predicted = state[PREDICTED].numpy()
            held_count = predicted.shape[1]  # a site's held-out rows come last
            labels = self.truths[name].labels[-held_count:]
            if (labels != NO_LABEL).any():
                by_accuracy = Paired.of(labels, *predicted)
        may_leave = (labels != NO_LABEL).sum() >= MIN_TEST_ROWS and not self.config.privacy.epsilon
        if PROBABILITIES not in state or not may_leave:
            return by_accuracy, None
        shared, alone = state[PROBABILITIES].numpy()
        return by_accuracy, PairedBrier.of(labels, shared, alone, self.config.privacy.least_rows)

    def predictions(self, model: FinalModel, folder_of: FolderOf) -> tuple[Labels, Labels]:
        """Return the predictions for the test rows, or for a graph's test nodes, and the labels."""
        if len(self.labels):
            return self.probabilities(model).argmax(1), self.labels
        pairs = [np.zeros((2, 0), np.int64)]
        for name, labels in self.test_nodes.items():
            no_predictions = torch.full(labels.shape, NO_LABEL)  # for a site that has failed
            predicted = folder_of(name).load_state().get("predicted", no_predictions).numpy()
            pairs.append(np.stack([predicted, labels])[:, labels != NO_LABEL])
        predicted, labels = np.hstack(pairs)
        return predicted, labels

    def _scores(self, state: Tensors, precision: str) -> torch.Tensor:
        """Return the test rows' n × C scores. Asking again for the same model costs nothing."""
        cached = self._cached
        if cached and cached.state is state and cached.precision == precision:
            return cached.scores
        self._model.network.placed(self.config.device, precision)
        self._model.load_state_dict(state)
        scores = infer(self._model, self._rows_on_device, threads=self.threads)
        self._cached = _CachedScores(state, precision, scores)
        return scores

    def outcome(self, folder_of: FolderOf, *names: str) -> pd.DataFrame:
        """Return, for each row of these sites, its true, given and final label and suspicion."""
        audits = [folder_of(name).audit_path for name in names]
        return read_outcome([self.truths[name] for name in names], audits, self.spec.classes)


def accuracies(predicted: Labels, labels: Labels) -> dict[str, float | None]:
    """Return the accuracy of these predictions, plain and as the mean over classes."""
    if not len(labels):
        return {"accuracy": None, "balanced_accuracy": None}
    _, classes = np.unique(labels, return_inverse=True)
    return accuracies_by_counts(np.bincount(classes, predicted == labels), np.bincount(classes))


def accuracies_by_counts(right: NDArray[Any], rows: NDArray[Any]) -> dict[str, float | None]:
    """Return `accuracies` from each class's number of right predictions, and of test rows."""
    tested = rows > 0
    return {
        "accuracy": float(right.sum() / rows.sum()),
        "balanced_accuracy": float((right[tested] / rows[tested]).mean()),
    }


def confusion_figures(counts: Labels, curves: Counts | None, classes: list[str]) -> dict[str, Any]:
    """Return what result.json says of a model by class.

    Args:
        counts: (C + 1) × (C + 1), as `confusion` gives them.
        curves: The test rows by probability, as `Scorer.by_probability` gives them, if known.
        classes: The C names.
    """
    return {
        "confusion": counts[:-1, :-1].tolist(),
        "by class": class_figures(counts, curves, classes),
        "model_learned": has_learned(counts, curves),
    }


def site_figures(
    scores: SiteScores | None,
    by_accuracy: Paired | None,
    by_brier: PairedBrier | None,
    classes: list[str],
    overall_confusion: list[list[int]],
) -> dict[str, Any]:
    """Return what result.json says of the model at one site.

    Args:
        scores: From `Scorer.site_scores`.
        by_accuracy: The first result of `Scorer.compare_with_local`.
        by_brier: The second result of that method.
        classes: The C names.
        overall_confusion: C × C, of the test rows of all sites.
    """
    figures: dict[str, Any] = {}
    if scores:
        figures |= scores.figures(classes, overall_confusion)
    if by_accuracy:
        figures |= by_accuracy.figures()
    if by_brier:
        figures |= by_brier.figures()
    return figures


def confusion(predicted: Labels, labels: Labels, classes: int) -> Labels:
    """Return the (C + 1) × (C + 1) counts of rows by label (row) and prediction (column).

    The last row is for labels that are no class, and the last column for rows without a prediction.
    """
    counts = np.zeros((classes + 1, classes + 1), np.int64)
    np.add.at(counts, (labels.clip(max=classes), predicted), 1)
    return counts


def _values_or_none(figures: dict[str, Measured]) -> dict[str, float | None]:
    """Drop the row counts. A figure that was measured on no row becomes None."""
    return {name: value if rows else None for name, (value, rows) in figures.items()}
