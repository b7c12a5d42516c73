"""Score a model on the test rows, and the method's work and the audits against the true labels.

The scorer stands outside the federation. It reads what the sites wrote into their folders, and
nothing that it sees affects training. In a deployment, each site has one for its own rows, and
`fedsift.deploy.run.scoring` adds up their counts.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from fedsift.auditing.tasks.alone import PREDICTED, PROBABILITIES, TEST_LABELS
from fedsift.config.schema import Config
from fedsift.core.arrays import FloatArray, Indices
from fedsift.core.evidence import NO_LABEL, Evidence, Labels
from fedsift.core.lazy_rows import Rows, as_rows
from fedsift.core.stats import SiteStats
from fedsift.core.tensors import Tensors, to_device_if_fits
from fedsift.data.array_types import Features, Names
from fedsift.evaluation.method_work import MethodTracker, WrongRows, count_proposals
from fedsift.evaluation.metrics.curves import Counts, class_figures, count_by_probability
from fedsift.evaluation.metrics.model_figures import MIN_TEST_ROWS, SiteScores, has_learned
from fedsift.evaluation.metrics.paired import Paired, PairedBrier
from fedsift.evaluation.metrics.relabels import (
    LabelCounts,
    Measured,
    measured,
    memorisation_figures,
    values_or_none,
)
from fedsift.evaluation.metrics.site_accuracy import Tally, site_accuracies
from fedsift.evaluation.metrics.suspicions import site_auroc
from fedsift.evaluation.outcomes import (
    Truth,
    audit_figures,
    label_figures,
    read_outcome,
    site_label_figures,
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
        candidates: n × C, if test rows may have several labels. A prediction is then right if it is
            among them, and ``labels`` has one that is drawn at random.
        node_candidates: The same for each site of a graph, beside ``test_nodes``.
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
    candidates: Evidence | None = None
    node_candidates: dict[str, Evidence] = field(default_factory=dict)
    threads: int = 1
    # The state that `_model` holds, and its n × C scores of the test rows once they are known.
    _loaded_state: Tensors | None = None
    _loaded_precision: str = ""
    _test_scores: torch.Tensor | None = None

    @cached_property
    def _model(self) -> Model:
        return Model(self.spec.architecture).to(self.config.device)

    @cached_property
    def _rows_on_device(self) -> Rows:
        return to_device_if_fits(as_rows(self.features), self.config.device)

    @cached_property
    def _tracker(self) -> MethodTracker:
        return MethodTracker(self.truths)

    @cached_property
    def _wrong_sample(self) -> WrongRows:
        return WrongRows.sample(self.truths, self.config)

    @cached_property
    def _numbers_by_name(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.site_names)}

    @cached_property
    def _test_site_numbers(self) -> Indices:
        """For each of the `predictions`, the number of the site that it is reported for, or -1."""
        if len(self.labels) or not self.test_nodes:
            numbers = site_numbers(self.test_sites, self.site_names)
        else:
            node_counts = [(labels != NO_LABEL).sum() for labels in self.test_nodes.values()]
            numbers = np.repeat(
                [self._numbers_by_name[name] for name in self.test_nodes], node_counts
            )
        return np.full_like(numbers, -1) if self.config.privacy.epsilon else numbers

    def accuracy(self, state: Tensors) -> dict[str, float | None]:
        """Return a model's accuracy, plain and as the mean over classes, on the test rows."""
        if not len(self.labels):
            return {"accuracy": None, "balanced_accuracy": None}
        return accuracies(*self._round_predictions(state))

    def site_accuracies(self, state: Tensors, sites: Mapping[str, SiteStats]) -> dict[str, float]:
        """Return a model's accuracy at these sites, as `metrics.site_accuracy` defines it."""
        if not len(self.labels):
            return {}
        return self._site_accuracies(*self._round_predictions(state), sites)

    def memorised(self, state: Tensors, site: str | None = None) -> Measured:
        """Return the share of the wrong labels that a model predicts, measured on a sample.

        With ``site``, only the sample's rows at that site count.

        A graph's predictions are made at its sites, so only `final` has this figure for a graph.
        """
        sample = self._wrong_sample if site is None else self._wrong_sample.at(site)
        if self.test_nodes:
            return 0.0, 0
        return self._memorised_by_model(state, sample)

    def memorised_at_end(self, state: Tensors, wrong: WrongRows, folder_of: FolderOf) -> Measured:
        """Return the share of these wrong labels that the finished model predicts."""
        if not (self.test_nodes and wrong.rows):
            return self._memorised_by_model(state, wrong)
        by_site = [
            self._predicted_nodes(folder_of, name)[rows] for name, rows in wrong.rows.items()
        ]
        predicted = np.concatenate(by_site)
        return measured((predicted == wrong.labels).sum(), (predicted != NO_LABEL).sum())

    def method_figures(
        self, versions: dict[str, int], site_suspicions: Mapping[str, float], folder_of: FolderOf
    ) -> dict[str, Any]:
        """Return ``labels`` and ``suspicion`` for a line of metrics.jsonl, if the truth is known.

        Args:
            versions: By site, the version of its state to score.
            site_suspicions: The method's suspicion of each site that it has judged.
            folder_of: Gives a site's folder, which holds its states.
        """
        if not self.truths:
            return {}

        def load(name: str, version: int) -> Tensors:
            return folder_of(name).load_state(version) if version else {}

        labels = values_or_none(self._tracker.figures(versions, load))
        is_noisy = {name: self.truths[name].is_noisy for name in site_suspicions}
        suspicion = {
            "row_auroc": labels.pop("row_auroc"),
            "site_auroc": site_auroc(is_noisy, site_suspicions),
        }
        return {"labels": labels, "suspicion": suspicion}

    def relabel_precision(self, versions: dict[str, int], folder_of: FolderOf) -> float | None:
        """Return the share of right labels among the changes that the sites' states propose."""
        counts = [
            count_proposals(self.truths[name], folder_of(name).load_state(version))
            for name, version in versions.items()
            if name in self.truths
        ]
        if not counts:
            return None
        return values_or_none(LabelCounts(*np.sum(counts, 0)).figures())["relabel_precision"]

    def final(
        self,
        state: Tensors,
        temperature: float,
        site_offsets: SiteOffsets,
        sites: Mapping[str, SiteStats],
        folder_of: FolderOf,
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Score the finished model and the audits.

        Args:
            state: The model's tensors.
            temperature: What its scores are divided by, before the softmax.
            site_offsets: By site, what is then added to the C scores of its rows.
            sites: The statistics of the sites that trained.
            folder_of: Gives a site's folder, which holds its state and its audit.

        Returns:
            result.json's figures for all sites together, and then those of each site, by name.
            The former has the `class_figures` under ``by class``, for the caller to unpack.
        """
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
            overall["labels"] = values_or_none(label_figures(outcome))
            memorised = self.memorised_at_end(state, self._wrong_sample, folder_of)
            overall["labels"] |= memorisation_figures(memorised)
            overall["audit"] = values_or_none(audit_figures(outcome))
            label_shares = site_label_figures(outcome, len(self.truths))
            for name, shares in zip(self.truths, label_shares, strict=True):
                by_site[name] = values_or_none(shares)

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
        for name, accuracy in self._site_accuracies(predicted, labels, sites).items():
            by_site.setdefault(name, {})["site_accuracy"] = accuracy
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
            is_in_label_set = labels < len(self.spec.classes)  # which open-set rows are not
            labels = np.where(is_in_label_set, labels, NO_LABEL)
            if (labels != NO_LABEL).any():
                by_accuracy = Paired.of(labels, *predicted)
        has_enough_rows = (labels != NO_LABEL).sum() >= MIN_TEST_ROWS
        may_leave_site = has_enough_rows and not self.config.privacy.epsilon
        if PROBABILITIES not in state or not may_leave_site:
            return by_accuracy, None
        shared, alone = state[PROBABILITIES].numpy()
        return by_accuracy, PairedBrier.of(labels, shared, alone, self.config.privacy.least_rows)

    def predictions(self, model: FinalModel, folder_of: FolderOf) -> tuple[Labels, Labels]:
        """Return the predictions for the test rows, or for a graph's test nodes, and the labels."""
        if len(self.labels):
            predicted = self.probabilities(model).argmax(1)
            return predicted, _labels_to_score(predicted, self.labels, self.candidates)
        no_nodes = np.zeros(0, np.int64)
        predicted_by_site = [no_nodes]
        labels_by_site = [no_nodes]
        for name, test_labels in self.test_nodes.items():
            predicted = self._predicted_nodes(folder_of, name)
            labels = _labels_to_score(predicted, test_labels, self.node_candidates.get(name))
            is_test_node = test_labels != NO_LABEL
            predicted_by_site.append(predicted[is_test_node])
            labels_by_site.append(labels[is_test_node])
        return np.concatenate(predicted_by_site), np.concatenate(labels_by_site)

    def outcome(self, folder_of: FolderOf, *names: str) -> pd.DataFrame:
        """Return, for each row of these sites, its true, given and final label and suspicion."""
        audits = [folder_of(name).audit_path for name in names]
        return read_outcome([self.truths[name] for name in names], audits, self.spec.classes)

    def _round_predictions(self, state: Tensors) -> tuple[Labels, Labels]:
        """Return `predictions` for the test rows under a round's model, in the run's precision."""
        predicted = self._scores(state, self.config.precision).argmax(1).numpy()
        return predicted, _labels_to_score(predicted, self.labels, self.candidates)

    def _predicted_nodes(self, folder_of: FolderOf, name: str) -> Labels:
        """Return the class that a site of a graph has predicted for each of its nodes."""
        no_predictions = torch.full(self.test_nodes[name].shape, NO_LABEL)  # if it has failed
        return folder_of(name).load_state().get("predicted", no_predictions).numpy()

    def _site_accuracies(
        self, predicted: Labels, labels: Labels, sites: Mapping[str, SiteStats]
    ) -> dict[str, float]:
        """Return the accuracies at these sites, from the result of `predictions`."""
        if self.config.is_pooled:  # the accuracy of its one site would pass for the worst site's
            return {}
        is_right = predicted == labels
        by_class = Tally.of(is_right, labels, len(self.spec.classes))
        # A last, empty tally stands for any site that this scorer does not know.
        right, rows = Tally.of(is_right, self._test_site_numbers, len(self.site_names) + 1)
        numbers = [self._numbers_by_name.get(name, -1) for name in sites]
        # A site's mix must be of the same kind of labels as the recalls are, true or given.
        truths = {} if self.config.data.has_noisy_validation() else self.truths
        class_counts = {
            name: truths[name].class_counts if name in truths else stats.counts
            for name, stats in sites.items()
        }
        return site_accuracies(class_counts, by_class, Tally(right[numbers], rows[numbers]))

    def _memorised_by_model(self, state: Tensors, wrong: WrongRows) -> Measured:
        if not wrong.rows:
            return 0.0, 0
        model = self._model_with(state, self.config.precision)
        predicted = infer(model, as_rows(wrong.features), threads=self.threads).argmax(1).numpy()
        return measured((predicted == wrong.labels).sum(), len(predicted))

    def _scores(self, state: Tensors, precision: str) -> torch.Tensor:
        """Return the test rows' n × C scores. Asking again for the same model costs nothing."""
        model = self._model_with(state, precision)
        if self._test_scores is None:
            self._test_scores = infer(model, self._rows_on_device, threads=self.threads)
        return self._test_scores

    def _model_with(self, state: Tensors, precision: str) -> Model:
        """Return the scorer's only model, after loading this state if it holds another."""
        if state is not self._loaded_state or precision != self._loaded_precision:
            self._model.network.placed(self.config.device, precision)
            self._model.load_state_dict(state)
            self._loaded_state = state
            self._loaded_precision = precision
            self._test_scores = None
        return self._model


def _labels_to_score(predicted: Labels, labels: Labels, candidates: Evidence | None) -> Labels:
    """Return the n labels, with a row's prediction in its place if that is among its candidates."""
    if candidates is None:
        return labels
    is_candidate = (predicted != NO_LABEL) & candidates[np.arange(len(labels)), predicted]
    return np.where(is_candidate, predicted, labels)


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
        "scored_rows": int(counts.sum()),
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
