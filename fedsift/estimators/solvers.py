"""The estimators that solve for their labels, and train no network."""

from typing import Any, Self

import numpy as np
from sklearn.neighbors import NearestNeighbors

from fedsift.config.parse import parse_section
from fedsift.config.trainers import DpclsSettings, LabelPropSettings
from fedsift.core.errors import InputError
from fedsift.core.evidence import is_ambiguous, is_informative, memberships
from fedsift.core.tensors import Array
from fedsift.data.graph import undirected
from fedsift.estimators.base import Classifier, checked_graph
from fedsift.methods.dpcls.solver import (
    MAX_EXACT_ROWS,
    KernelRidge,
    disambiguate,
    project_to_simplex,
)
from fedsift.methods.label_propagation import normalise_rows, propagate
from fedsift.methods.neighbours import neighbour_graph
from fedsift.models.device import repeatable


class DPCLS(Classifier):
    """For candidate sets (Jia, Yang and Dong, NeurIPS 2023), on up to 3,000 labelled rows.

    The arguments are the keys of ``trainer.name=dpcls``.

    Attributes:
        label_distributions_: n × C, each training row's share for its candidates.
        transduction_: The most probable class of each training row.
    """

    def __init__(
        self,
        *,
        kernel: str = "rbf",
        ridge: float = 0.05,
        alpha: float = 0.01,
        beta: float = 0.001,
        neighbours: int = 10,
    ) -> None:
        self.kernel, self.ridge, self.neighbours = kernel, ridge, neighbours
        self.alpha, self.beta = alpha, beta

    @repeatable()
    def fit(self, X: Any, y: Any) -> Self:
        own = parse_section(DpclsSettings, self.get_params())
        rows, evidence = self._training(X, y)
        known = is_informative(evidence)
        if known.sum() > MAX_EXACT_ROWS:
            raise InputError(
                f"DPCLS takes at most {MAX_EXACT_ROWS:,} labelled rows, not {known.sum():,}. For "
                "more, use fedsift.run with trainer.name=dpcls."
            )
        self._regression = KernelRidge(rows[known].astype(float), own.kernel, own.ridge)
        self._targets = memberships(evidence[known])
        if is_ambiguous(evidence).any():
            graph, regress = neighbour_graph(rows[known], own.neighbours), self._regression.predict
            self._targets = disambiguate(evidence[known], regress, graph, own.alpha, own.beta)
        self.label_distributions_ = self._probabilities(rows)
        self.label_distributions_[known] = self._targets
        self.transduction_ = self.classes_[self.label_distributions_.argmax(1)]
        return self

    def _probabilities(self, rows: Array) -> Array:
        scores = self._regression.predict(self._targets.astype(float), rows)
        return project_to_simplex(scores, np.ones(scores.shape, bool))


class LabelPropagation(Classifier):
    """For missing labels (Zhu and Ghahramani, 2002), over a graph or the nearest neighbours.

    A new row, or one that no label reaches, gets the mean of its nearest rows that one does.

    Attributes:
        label_distributions_: n × C, where a random walk from each training row ends.
        transduction_: The most probable class of each training row.
        reached_: Marks the training rows from which a walk can reach a label.
    """

    def __init__(self, *, neighbours: int = 10, solver: str = "iterative") -> None:
        self.neighbours, self.solver = neighbours, solver

    @repeatable()
    def fit(self, X: Any, y: Any, adjacency: Any = None) -> Self:
        """``adjacency`` is n × n, dense or sparse. Its edges count both ways."""
        own = parse_section(LabelPropSettings, self.get_params())
        rows, evidence = self._training(X, y)
        if adjacency is None:
            graph = neighbour_graph(rows, own.neighbours)
        else:
            edges = checked_graph(adjacency, len(rows)).tocoo()
            graph = undirected(edges.row, edges.col, edges.data, len(rows), "adjacency")
        shares = normalise_rows(propagate(graph, memberships(evidence), own.solver))
        self.reached_ = shares.any(1)
        self._shares = shares[self.reached_]
        count = min(own.neighbours, len(self._shares))
        self._nearest = NearestNeighbors(n_neighbors=count).fit(rows[self.reached_])
        if not self.reached_.all():
            shares[~self.reached_] = self._probabilities(rows[~self.reached_])
        self.label_distributions_, self.transduction_ = shares, self.classes_[shares.argmax(1)]
        return self

    def _probabilities(self, rows: Array) -> Array:
        distances, nearest = self._nearest.kneighbors(rows)
        weights = np.exp(-np.square(distances / distances[:, -1:].clip(min=1e-30)))
        return normalise_rows(np.einsum("nk,nkc->nc", weights, self._shares[nearest]))
