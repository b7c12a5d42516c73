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

from fedsift.auditing.alone import PREDICTED
from fedsift.config.schema import Config
from fedsift.core.evidence import NO_LABEL, Labels, single_labels
from fedsift.core.lazy_rows import Rows, as_rows
from fedsift.core.site import PROPOSED
from fedsift.core.tensors import Tensors, where_it_fits
from fedsift.data.site_data import Features
from fedsift.data.splits import Names
from fedsift.methods.curves import Counts, class_figures, count_by_probability
from fedsift.methods.neighbours import Array
from fedsift.methods.paired import Paired
from fedsift.models.network import Model, infer
from fedsift.models.site_offsets import SiteOffsets, offsets_of_rows
from fedsift.models.spec import ModelSpec
from fedsift.sim.outcomes import (
    Measured,
    Truth,
    audit_figures,
    label_figures,
    read_outcome,
    site_label_figures,
)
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
    sites: Names  # the site that each test row names, or ""
    truths: dict[str, Truth] = field(default_factory=dict)
    test_nodes: dict[str, Labels] = field(default_factory=dict)  # ``NO_LABEL`` for any other node
    threads: int = 1
    _last: tuple[Tensors, str, torch.Tensor] | None = None  # a model, a precision and its scores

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

    def final(
        self, state: Tensors, temperature: float, site_offsets: SiteOffsets, folder_of: FolderOf
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Score the model and the audits, for all sites together and for each."""
        model = FinalModel(state, temperature, site_offsets)
        predicted, labels = self.predictions(model, folder_of)
        overall: dict[str, Any] = accuracies(predicted, labels)
        counts = confusion(predicted, labels, len(self.spec.classes))
        overall["confusion"] = counts[:-1, :-1].tolist() if counts[:-1, :-1].any() else None
        if overall["confusion"]:
            curves = self.by_probability(model, _BINS) if len(self.labels) else None
            overall["by class"] = class_figures(counts, curves, self.spec.classes)
        by_site: dict[str, Any] = {}
        if self.truths:
            outcome = self.outcome(folder_of, *self.truths)
            overall |= {"labels": _means(label_figures(outcome))}
            overall |= {"audit": _means(audit_figures(outcome))}
            figures = site_label_figures(outcome, len(self.truths))
            by_site = dict(zip(self.truths, map(_means, figures), strict=True))
        for name in by_site:
            by_site[name] |= paired.figures() if (paired := self.alone(folder_of, name)) else {}
        return overall, by_site

    def probabilities(self, model: FinalModel) -> Array:
        """Return the test rows' n × C probabilities, in full precision as `predict` has them."""
        class_count = len(self.spec.classes)
        if not len(self.labels):
            return np.zeros((0, class_count))
        logits = self._scores(model.state, "full").double() / model.temperature
        if model.site_offsets:
            offsets, _ = offsets_of_rows(self.sites, model.site_offsets, class_count)
            logits += torch.from_numpy(offsets)
        return logits.softmax(1).numpy()

    def by_probability(self, model: FinalModel, bins: int) -> Counts:
        """Count the test rows in ``bins`` ranges of each class's probability."""
        return count_by_probability(self.probabilities(model), self.labels, bins)

    def alone(self, folder_of: FolderOf, name: str) -> Paired | None:
        """Score the shared model and the site's own again, on its held-out rows' true labels."""
        audited = self.config.audit.alone and self.config.audit.all_rows
        if not audited or (stored := folder_of(name).load_state().get(PREDICTED)) is None:
            return None
        paired = Paired.of(self.truths[name].labels[-stored.shape[1] :], *stored.numpy())
        return paired if sum(paired) else None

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
