"""Score a model on the test rows, and the sites' audits against the true labels.

The scorer stands outside the federation. It reads what the sites wrote into the run folder,
which only a simulation can do; nothing that it sees travels in a message or affects training.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedsift.data.evidence import NO_LABEL, Evidence, Labels, is_informative, single_labels
from fedsift.data.site_data import Features, SiteData
from fedsift.models.card import ModelCard
from fedsift.models.network import Model, State, infer
from fedsift.store.audit_file import read_audit
from fedsift.store.run_folder import RunFolder


@dataclass(frozen=True)
class Truth:
    """One site's true labels, beside the evidence that it was given."""

    labels: Labels
    evidence: Evidence
    places: pd.Index  # of the rows in their source, as in audit.csv

    @classmethod
    def of(cls, site: SiteData, labels: Labels) -> Truth:
        return cls(labels, site.evidence, _places(site.rows, site.files))


def _places(rows: Any, files: Any) -> pd.Index:
    return pd.Index(rows) if files is None else pd.MultiIndex.from_arrays([files, rows])


class Scorer:
    def __init__(
        self,
        card: ModelCard,
        device: str,
        test_features: Features,
        test_labels: Labels,
        truths: dict[str, Truth],
        test_nodes: dict[str, Labels],
    ) -> None:
        """``test_nodes`` has a label for each row of each site; ``NO_LABEL`` but for test nodes."""
        self._test_nodes = test_nodes
        self._card = card
        self._device = device
        self._features = torch.tensor(test_features)
        self._labels = test_labels
        self._truths = truths

    @cached_property
    def _model(self) -> Model:
        return Model(self._card.architecture).to(self._device)

    def accuracy(self, state: State) -> dict[str, float | None]:
        """Return a model's accuracy, plain and as the mean over classes, on the test rows."""
        if not len(self._labels):
            return {"accuracy": None, "balanced_accuracy": None}
        return _accuracies(self._predicted(state), self._labels)

    def final(self, state: State, folder: RunFolder) -> tuple[dict[str, Any], dict[str, Any]]:
        """Score the model and the audits, for all sites together and for each."""
        outcomes = {name: self._outcome(folder, name) for name in self._truths}
        nodes, labels = self._node_predictions(folder)
        overall: dict[str, Any] = (
            _accuracies(nodes, labels) if len(labels) else self.accuracy(state)
        )
        overall["confusion"] = self._confusion(state, folder)
        if outcomes:
            together = pd.concat(outcomes.values())
            overall |= {"labels": _label_figures(together), "audit": _audit_figures(together)}
        return overall, {name: _label_figures(outcome) for name, outcome in outcomes.items()}

    def _confusion(self, state: State, folder: RunFolder) -> list[list[int]] | None:
        """Count the test rows or nodes by their label, then by the predicted class."""
        classes = len(self._card.classes)
        predicted, labels = self._node_predictions(folder)
        if len(self._labels):
            predicted, labels = self._predicted(state), self._labels
        known = (labels < classes) & (predicted != NO_LABEL)
        if not known.any():
            return None
        counts = np.bincount((labels * classes + predicted)[known], minlength=classes**2)
        return list(counts.reshape(classes, classes).tolist())

    def _predicted(self, state: State) -> Labels:
        self._model.load_state_dict(state)
        return infer(self._model, self._features).argmax(1).numpy()

    def _node_predictions(self, folder: RunFolder) -> Labels:
        """Return the predictions that their sites made for a graph's test nodes, and the labels."""
        pairs = [np.zeros((2, 0), np.int64)]
        for name, labels in self._test_nodes.items():
            failed = torch.full(labels.shape, NO_LABEL)
            predicted = folder.site(name).load_state().get("predicted", failed).numpy()
            pairs.append(np.stack([predicted, labels])[:, labels != NO_LABEL])
        return np.hstack(pairs)

    def _outcome(self, folder: RunFolder, name: str) -> pd.DataFrame:
        """Return, for each row of a site, its true, given and final label and its suspicion."""
        truth = self._truths[name]
        given = single_labels(truth.evidence)
        final, suspicion = given, np.zeros(len(given))
        if (path := folder.site(name).audit_path).exists():  # a failed site has none
            audit = read_audit(path)
            audit = audit.set_index(_places(audit["row"], audit.get("file"))).loc[truth.places]
            changed = audit["action"].isin(["relabel", "fill"])
            suggested = pd.Index(self._card.classes).get_indexer(audit["suggested"])
            final, suspicion = np.where(changed, suggested, given), audit["suspicion"]
        return pd.DataFrame(
            {
                "true": truth.labels,
                "given": given,
                "final": final,
                "suspicion": np.asarray(suspicion),
                "candidates": truth.evidence.sum(1) * is_informative(truth.evidence),
            }
        )


def _accuracies(predicted: Labels, labels: Labels) -> dict[str, float | None]:
    right = pd.Series(predicted == labels)
    return {
        "accuracy": float(right.mean()),
        "balanced_accuracy": float(right.groupby(labels).mean().mean()),
    }


def _mean(values: pd.Series) -> float | None:
    return float(values.mean()) if len(values) else None


def _scorable(outcome: pd.DataFrame) -> pd.DataFrame:
    return outcome[(outcome["true"] != NO_LABEL) & (outcome["given"] != NO_LABEL)]


def _label_figures(outcome: pd.DataFrame) -> dict[str, float | None]:
    single = _scorable(outcome)
    open_rows = outcome[outcome["given"] == NO_LABEL]
    filled = open_rows[(open_rows["true"] != NO_LABEL) & (open_rows["final"] != NO_LABEL)]
    return {
        "wrong_before": _mean(single["given"] != single["true"]),
        "wrong_after": _mean(single["final"] != single["true"]),
        "missing": _mean(outcome["candidates"] == 0),
        "ambiguous": _mean(outcome["candidates"] > 1),
        "filled_right": _mean(filled["final"] == filled["true"]),
    }


def _audit_figures(outcome: pd.DataFrame) -> dict[str, float | None]:
    from sklearn.metrics import average_precision_score, roc_auc_score  # slow to import

    single = _scorable(outcome)
    wrong, suspicion = single["given"] != single["true"], single["suspicion"]
    if wrong.nunique() < 2:
        return {"auroc": None, "average_precision": None}
    return {
        "auroc": float(roc_auc_score(wrong, suspicion)),
        "average_precision": float(average_precision_score(wrong, suspicion)),
    }
