"""Did federating help this site? All of this happens there, on its own held-out rows."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from fedsift.auditing.site_judge import judged_inputs
from fedsift.client.context import AuditContext, TaskContext
from fedsift.client.training import SharedModel
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.lazy_rows import as_rows
from fedsift.core.stats import SPARSE
from fedsift.core.tensors import Tensors
from fedsift.core.trainer import Batch
from fedsift.methods.neighbours import Array
from fedsift.methods.paired import Alone, Paired
from fedsift.models.network import Network, infer, state_of

PREDICTED = "alone.predicted"  # in a site's state: 2 × held, by the shared model and by its own

_LEAST_ROWS = 5
_TREE_ROWS, _TREE_VALUES = 100, 2000  # the least rows; the most features × classes
_ADAPTING_EPOCHS, _ADAPTING_RATE = 3, 0.25  # times those of a first round


def compare_alone(context: AuditContext, model: SharedModel, predicted: Labels) -> None:
    """Set the context's ``alone``, and its ``adapted`` weights if those win."""
    site, count = context.site, len(context.training.site.evidence)
    labels, shared, inputs = site.given.numpy(), predicted[count:], judged_inputs(site)
    tested = labels[count:]
    if site.decisions:
        tested = np.where(site.decisions.dropped[count:], NO_LABEL, tested)
    rows = np.flatnonzero(labels[:count] != NO_LABEL)
    if (tested != NO_LABEL).sum() < _LEAST_ROWS or not len(rows):
        return
    if site.features.ndim > 2:  # the judge's features of pixels have no common scale
        inputs = (inputs - inputs[rows].mean(0)) / (inputs[rows].std(0) + 1e-3)
    groups = site.groups.firsts[rows] if site.groups else rows
    aside = site.rng("alone").random(count)[groups] < 0.25
    name, alone = best_alone(inputs[rows], labels[rows], aside, inputs[count:])
    site.store({PREDICTED: torch.from_numpy(np.stack([shared, alone]))})

    weights, against = _adapted(context.training, model, site.given[:count]), None
    if weights:
        scores = infer(context.training.network(weights), as_rows(site.features[count:]))
        against = Paired.of(tested, scores.argmax(1).numpy(), shared)
    context.alone = Alone(name, Paired.of(tested, shared, alone), against)
    if weights and context.alone.adapted_wins:
        network = context.training.network(weights)
        context.adapted = network.layout.to_state(state_of(network, network.layout.roles))


def best_alone(rows: Array, labels: Labels, aside: Any, new: Array) -> tuple[str, Labels]:
    """Name the model that does best on the rows set ``aside``, and predict ``new`` ones by it."""
    from sklearn.ensemble import HistGradientBoostingClassifier  # slow to import
    from sklearn.linear_model import LogisticRegression

    models = [("logistic regression", LogisticRegression(C=c, max_iter=200)) for c in (1, 0.03, 30)]
    if len(rows) >= _TREE_ROWS and rows.shape[1] * len(set(labels)) <= _TREE_VALUES:
        trees = HistGradientBoostingClassifier(early_stopping=False, random_state=0)
        models.append(("gradient boosting", trees))
    elif np.count_nonzero(rows) < SPARSE * rows.size:
        rows = sparse.csr_array(rows)

    def predict(model: Any, used: Any, asked: Any) -> Labels:
        if len(seen := np.unique(labels[used])) < 2:
            return np.resize(seen, asked.shape[0])
        return np.asarray(model.fit(rows[used], labels[used]).predict(asked))

    def accuracy(pair: tuple[str, Any]) -> int:
        return int((predict(pair[1], ~aside, rows[aside]) == labels[aside]).sum())

    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        name, best = max(models, key=accuracy) if aside.any() and not aside.all() else models[0]
        return name, predict(best, np.ones(len(labels), bool), new)


def _adapted(context: TaskContext, model: SharedModel, labels: Tensor) -> Tensors | None:
    """Train the shared network a little more. Corrected labels would undo the site's own rule."""
    weights, settings = model.weights_at(context), context.config.trainer
    if type(model) is not SharedModel:  # its network alone does not classify
        return None
    gentle = {"schedule": "constant", "learning_rate": _ADAPTING_RATE * settings.learning_rate}
    settings = settings.model_copy(update=gentle | {"epochs": _ADAPTING_EPOCHS * settings.epochs})

    def loss(network: Network, batch: Batch) -> Tensor:
        scores = network(batch.rows)
        own = labels[batch.indices].to(scores.device)
        return nn.functional.cross_entropy(
            scores, own, ignore_index=NO_LABEL, reduction="none"
        ).mean()

    config = context.config.model_copy(update={"trainer": settings})
    try:
        return replace(context, config=config).train(weights, loss)[0]
    except FloatingPointError:  # then there is none to offer
        return None
