"""Score a model on the test rows, and the sites' audits against the true labels.

The scorer stands outside the federation. It reads what the sites wrote into their folders, and
nothing that it sees affects training. In a deployment, each site has one for its own rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedsift.auditing.tasks.alone import PREDICTED, PROBABILITIES, TEST_LABELS
from fedsift.config.schema import Config
from fedsift.core.arrays import FloatArray
from fedsift.core.evidence import NO_LABEL, Labels, single_labels
from fedsift.core.lazy_rows import Rows, as_rows
from fedsift.core.site import PROPOSED
from fedsift.core.tensors import Tensors, where_it_fits
from fedsift.data.pipeline.splits import Names
from fedsift.data.site_data import Features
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

_BINS = 4096  # of probability

FolderOf = Callable[[str], SiteFolder]


@dataclass(frozen=True)
class FinalModel:
    """A finished model. Its probabilities are softmax(scores / temperature + a site's offsets)."""

    state: Tensors
    temperature: float
    site_offsets: SiteOffsets


@dataclass
class Scorer:
    spec: ModelSpec
    config: Config
    features: Features  # of the test rows
    labels: Labels
    test_sites: Names  # each test row's site, or "" if that is not known
    site_names: list[str]  # those to score
    truths: dict[str, Truth] = field(default_factory=dict)
    test_nodes: dict[str, Labels] = field(default_factory=dict)  # ``NO_LABEL`` for any other node
    threads: int = 1
    _last: tuple[Tensors, str, torch.Tensor] | None = None  # a model, a precision and its scores
    # By site: a version of its state, and the wrong and all labels that it then trains on.
    _trained_on: dict[str, tuple[int, int, int]] = field(default_factory=dict)

    @cached_property
    def _model(self) -> Model:
        return Model(self.spec.architecture).to(self.config.device)

    @cached_property
    def _placed(self) -> Rows:
        return where_it_fits(as_rows(self.features), self.config.device)

    def accuracy(self, state: Tensors) -> dict[str, float | None]:
        """Return a model's accuracy, plain and as the mean over classes, on the test rows."""
        if not len(self.labels):
            return {"accuracy": None, "balanced_accuracy": None}
        return accuracies(self._scores(state, self.config.precision).argmax(1).numpy(), self.labels)

    def relabel_precision(self, versions: dict[str, int], folder_of: FolderOf) -> float | None:
        """Return the share that is right, of the changes that these states of sites propose."""
        right = []
        for name in versions.keys() & self.truths.keys():
            state, truth = folder_of(name).load_state(versions[name]), self.truths[name]
            count = len(proposed := state[PROPOSED].numpy())
            before = np.asarray(state.get("labels", single_labels(truth.evidence[:count])))
            changed = (proposed != before) & (proposed != NO_LABEL)
            right += (proposed == truth.labels[:count])[
                changed & (truth.labels[:count] >= 0)
            ].tolist()
        return fmean(right) if right else None

    def wrong_in_training(self, versions: dict[str, int], folder_of: FolderOf) -> float | None:
        """Return the share of wrong labels among those that these states of the sites train on."""
        for name, truth in self.truths.items():
            version = versions.get(name, 0)
            if name not in self._trained_on or self._trained_on[name][0] != version:
                state = folder_of(name).load_state(version) if version else {}
                self._trained_on[name] = version, *wrong_among_trained(truth, state)
        wrong = sum(wrong for _, wrong, _ in self._trained_on.values())
        rows = sum(rows for _, _, rows in self._trained_on.values())
        return wrong / rows if rows else None

    def final(
        self, state: Tensors, temperature: float, site_offsets: SiteOffsets, folder_of: FolderOf
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Score the model and the audits, for all sites together and for each."""
        model = FinalModel(state, temperature, site_offsets)
        predicted, labels = self.predictions(model, folder_of)
        overall: dict[str, Any] = accuracies(predicted, labels)
        counts = confusion(predicted, labels, len(self.spec.classes))
        overall["confusion"] = counts[:-1, :-1].tolist() if counts[:-1, :-1].any() else None
        overall["model_learned"] = None
        if overall["confusion"]:
            curves = self.by_probability(model, _BINS) if len(self.labels) else None
            overall["by class"] = class_figures(counts, curves, self.spec.classes)
            overall["model_learned"] = has_learned(counts, curves)
        by_site: dict[str, Any] = {name: {} for name in self.site_names}
        if self.truths:
            outcome = self.outcome(folder_of, *self.truths)
            overall |= {"labels": _means(label_figures(outcome))}
            overall |= {"audit": _means(audit_figures(outcome))}
            figures = site_label_figures(outcome, len(self.truths))
            by_site |= zip(self.truths, map(_means, figures), strict=True)
        if overall["confusion"]:
            for name, scores in self.site_scores(model).items():
                by_site[name] |= scores.figures(self.spec.classes, overall["confusion"])
        if not self.config.data.is_deployed():  # where the sites' folders are not the server's
            for name in by_site:
                for comparison in self.alone(folder_of, name):
                    by_site[name] |= comparison.figures() if comparison else {}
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
            if scores := SiteScores.of(probabilities[rows], self.labels[rows], min_class_rows):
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

    def alone(self, folder_of: FolderOf, name: str) -> tuple[Paired | None, PairedBrier | None]:
        """Compare the shared model with a site's own again, on its held-out rows.

        Returns:
            The comparison by accuracy, if the true labels are known; the audit has reported that
            on the given labels. Then that by the Brier score, if a class is rare at the site and
            its figures may leave it.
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
            labels = self.truths[name].labels[-predicted.shape[1] :]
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
            failed = torch.full(labels.shape, NO_LABEL)
            predicted = folder_of(name).load_state().get("predicted", failed).numpy()
            pairs.append(np.stack([predicted, labels])[:, labels != NO_LABEL])
        predicted, labels = np.hstack(pairs)
        return predicted, labels

    def _scores(self, state: Tensors, precision: str) -> torch.Tensor:
        if not (self._last and self._last[0] is state and self._last[1] == precision):
            self._model.network.placed(self.config.device, precision)
            self._model.load_state_dict(state)
            self._last = state, precision, infer(self._model, self._placed, threads=self.threads)
        return self._last[2]

    def outcome(self, folder_of: FolderOf, *names: str) -> pd.DataFrame:
        """Return, for each row of these sites, its true, given and final label and suspicion."""
        audits = [folder_of(name).audit_path for name in names]
        return read_outcome([self.truths[name] for name in names], audits, self.spec.classes)


def accuracies(predicted: Labels, labels: Labels) -> dict[str, float | None]:
    if not len(labels):
        return {"accuracy": None, "balanced_accuracy": None}
    right, (_, classes) = predicted == labels, np.unique(labels, return_inverse=True)
    by_class = np.bincount(classes, right) / np.bincount(classes)
    return {"accuracy": float(right.mean()), "balanced_accuracy": float(by_class.mean())}


def confusion(predicted: Labels, labels: Labels, classes: int) -> Labels:
    """Count rows by label, then prediction. A last row and column are for any other, or none."""
    counts = np.zeros((classes + 1, classes + 1), np.int64)
    np.add.at(counts, (labels.clip(max=classes), predicted), 1)
    return counts


def _means(figures: dict[str, Measured]) -> dict[str, float | None]:
    return {name: value if rows else None for name, (value, rows) in figures.items()}
