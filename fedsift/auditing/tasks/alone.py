"""Did federating help this site? All of this happens there, on its own held-out rows."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from fedsift.auditing.tasks.site_regression import judged_inputs
from fedsift.client.context import AuditContext, TaskContext
from fedsift.client.shared_model import SharedModel
from fedsift.core.arrays import Array
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.lazy_rows import as_rows
from fedsift.core.stats import SPARSE
from fedsift.core.tensors import Tensors
from fedsift.core.trainer import Batch
from fedsift.data.array_types import Mask
from fedsift.evaluation.metrics.model_figures import brier_scores
from fedsift.evaluation.metrics.paired import Alone, Paired, PairedBrier
from fedsift.models.networks.network import Network, infer, state_of

# In a site's state, from which the scorer compares the two models again:
PREDICTED = "alone.predicted"  # 2 × held classes, by the shared model and by the site's own
PROBABILITIES = "alone.probabilities"  # 2 × held × C, only where a class is rare
TEST_LABELS = "alone.labels"  # held, beside those

_MIN_TEST_ROWS = 5
_RARE_RATIO = 3  # a class is rare if the commonest has more than this many times its rows
_VALIDATION_SHARE = 0.25  # of the training rows, on which the site chooses its model
_MIN_TREE_ROWS = 100
_MAX_TREE_VALUES = 2000  # features × classes
_ADAPTING_EPOCHS, _ADAPTING_RATE = 3, 0.25  # times those of a first round


def compare_alone(context: AuditContext, model: SharedModel, shared: Array) -> None:
    """Set the context's ``alone``, and its ``adapted`` weights if those win.

    Args:
        context: That of a site with held-out rows.
        model: The shared model, which the site also adapts.
        shared: Its probabilities for the held-out rows alone, held × C.
    """
    site = context.site
    trained = len(context.training.site.evidence)
    labels = site.given.numpy()
    test_labels = labels[trained:]
    if site.decisions:
        test_labels = np.where(site.decisions.dropped[trained:], NO_LABEL, test_labels)
    rows = np.flatnonzero(labels[:trained] != NO_LABEL)
    if (test_labels != NO_LABEL).sum() < _MIN_TEST_ROWS or not len(rows):
        return

    inputs = judged_inputs(site)
    if site.features.ndim > 2:  # the judge's features of pixels have no common scale
        inputs = (inputs - inputs[rows].mean(0)) / (inputs[rows].std(0) + 1e-3)
    groups = site.groups.firsts[rows] if site.groups else rows
    is_validation = site.rng("alone").random(trained)[groups] < _VALIDATION_SHARE
    name, alone = best_alone(
        inputs[rows], labels[rows], is_validation, inputs[trained:], shared.shape[1]
    )
    both = np.stack([shared, alone]).astype(np.float32)
    predicted = both.argmax(2)
    site.store({PREDICTED: torch.from_numpy(predicted)})
    comparison = Alone(name, Paired.of(test_labels, *predicted), adapted=None)

    by_brier = has_rare_class(labels[rows])
    min_rows = context.limits.min_rows
    if by_brier:
        site.store({PROBABILITIES: torch.from_numpy(both), TEST_LABELS: torch.tensor(test_labels)})
        brier = PairedBrier.of(test_labels, both[0], both[1], min_rows)
        comparison = comparison._replace(brier=brier)

    weights = _adapted(context.training, model, site.given[:trained])
    if weights:
        network = context.training.network(weights)
        scores = infer(network, as_rows(site.features[trained:]))
        adapted = (scores.double() / context.temperature).softmax(1).numpy()
        by_accuracy = Paired.of(test_labels, adapted.argmax(1), predicted[0])
        comparison = comparison._replace(adapted=by_accuracy)
        if by_brier:
            brier = PairedBrier.of(test_labels, adapted, both[0], min_rows)
            comparison = comparison._replace(adapted_brier=brier)
        if comparison.adapted_wins:
            context.adapted = network.layout.to_state(state_of(network, network.layout.roles))
    context.alone = comparison


def has_rare_class(labels: Labels) -> bool:
    """Say whether one of these labels' classes is rare. If there is only one, the others are."""
    counts = np.unique(labels, return_counts=True)[1]
    return bool(len(counts) == 1 or counts.max() > _RARE_RATIO * counts.min())


def best_alone(
    rows: Array, labels: Labels, is_validation: Mask, test_rows: Array, class_count: int
) -> tuple[str, Array]:
    """Choose a model on a site's own rows, and then train it on all of them.

    The choice is by accuracy or, where a class is rare, by the Brier score.

    Args:
        rows: n × d features.
        labels: n.
        is_validation: n, the rows on which to choose.
        test_rows: m × d features.
        class_count: C, which may be more than the site has.

    Returns:
        The kind of model, and its m × C probabilities for the test rows.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier  # slow to import
    from sklearn.linear_model import LogisticRegression

    models = [("logistic regression", LogisticRegression(C=c, max_iter=200)) for c in (1, 0.03, 30)]
    if len(rows) >= _MIN_TREE_ROWS and rows.shape[1] * len(set(labels)) <= _MAX_TREE_VALUES:
        # Half the default's trees at twice its rate, on coarser bins: as accurate, and faster.
        trees = HistGradientBoostingClassifier(
            max_iter=50, learning_rate=0.2, max_bins=63, early_stopping=False, random_state=0
        )
        models.append(("gradient boosting", trees))
    elif np.count_nonzero(rows) < SPARSE * rows.size:
        rows = sparse.csr_array(rows)

    def fit_and_predict(model: Any, is_training: Mask, new_rows: Any) -> Array:
        probabilities = np.zeros((new_rows.shape[0], class_count))
        classes = np.unique(labels[is_training])
        if len(classes) == 1:
            probabilities[:, classes] = 1
        else:
            model.fit(rows[is_training], labels[is_training])
            probabilities[:, classes] = model.predict_proba(new_rows)
        return probabilities

    def validation_loss(named_model: tuple[str, Any]) -> float:
        probabilities = fit_and_predict(named_model[1], ~is_validation, rows[is_validation])
        if has_rare_class(labels):
            return float(brier_scores(probabilities, labels[is_validation]).mean())
        return float((probabilities.argmax(1) != labels[is_validation]).mean())

    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        name, best = models[0]
        if is_validation.any() and not is_validation.all():
            name, best = min(models, key=validation_loss)
        return name, fit_and_predict(best, np.ones(len(labels), bool), test_rows)


def _adapted(context: TaskContext, model: SharedModel, labels: Tensor) -> Tensors | None:
    """Train the shared network a little more. Corrected labels would undo the site's own rule."""
    weights, settings = model.weights_at(context), context.config.trainer
    if type(model) is not SharedModel and not model.is_adaptable:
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
