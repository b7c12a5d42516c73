"""Did federating help this site? The site finds out on its own held-out rows.

`compare_alone` sets the shared model against two others:

- the best *local* model, which the site trains on its own rows alone (`best_alone`);
- an *adapted* model, which is the shared one after a little more training at this site.

They are compared by accuracy and, where a class is rare, by the Brier score, which then decides.
"""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from fedsift.auditing.tasks.inputs import judged_inputs
from fedsift.auditing.tasks.site_regression import group_ids
from fedsift.client.context import AuditContext, TaskContext
from fedsift.client.shared_model import SharedModel
from fedsift.core.arrays import Array, FloatArray, Indices, Mask
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.lazy_rows import as_rows
from fedsift.core.site import Site
from fedsift.core.stats import SPARSE
from fedsift.core.tensors import Tensors
from fedsift.core.trainer import Batch
from fedsift.evaluation.metrics.curves import count_by_probability
from fedsift.evaluation.metrics.model_figures import COARSE_BINS, brier_scores, has_learned
from fedsift.evaluation.metrics.paired import Alone, Paired, PairedBrier
from fedsift.models.networks.network import Network, infer, state_of

# Keys of a site's state, from which the scorer compares the models again. m rows are held out.

PREDICTED = "alone.predicted"
"""2 × m, the classes that the shared and the local model predict."""

PROBABILITIES = "alone.probabilities"
"""2 × m × C, their probabilities. They are stored only where a class is rare."""

TEST_LABELS = "alone.labels"
"""m, the labels that go with `PROBABILITIES`."""

_MIN_TEST_ROWS = 5
_RARE_RATIO = 3  # a class is rare if the commonest has more than this many times its rows
_VALIDATION_SHARE = 0.25  # of the training rows, on which the site chooses its local model
_MIN_TREE_ROWS = 100
_MAX_TREE_VALUES = 2000  # features × classes

# The adapted model's training, relative to a first round's.
_ADAPTING_EPOCHS = 3
_ADAPTING_RATE = 0.25


def compare_alone(context: AuditContext, model: SharedModel, shared: Array) -> None:
    """Set the context's ``alone``, and its ``adapted`` weights if those beat the shared model.

    Nothing is set if the site has too few labels to train on or to test with.

    Args:
        context: The task's context, at a site with m held-out rows.
        model: The shared model.
        shared: m × C, its probabilities for the held-out rows.
    """
    site = context.site
    training_count = len(context.training.site.evidence)
    labels = site.given.numpy()
    labelled_rows = np.flatnonzero(labels[:training_count] != NO_LABEL)
    test_labels = labels[training_count:]
    if site.decisions:
        test_labels = np.where(site.decisions.dropped[training_count:], NO_LABEL, test_labels)
    if (test_labels != NO_LABEL).sum() < _MIN_TEST_ROWS or not len(labelled_rows):
        return
    by_brier = _has_rare_class(labels[labelled_rows])
    min_rows = context.limits.min_rows

    # The shared model against the local one.
    model_name, local = _local_probabilities(site, labelled_rows, training_count)
    probabilities = np.stack([shared, local]).astype(np.float32)
    predicted = probabilities.argmax(2)
    site.store({PREDICTED: torch.from_numpy(predicted)})
    is_labelled = test_labels != NO_LABEL
    comparison = Alone(
        model_name,
        Paired.of(test_labels, *predicted),
        adapted=None,
        commonest_rows=int(np.bincount(test_labels[is_labelled]).max()),
        learned=_beats_guessing(probabilities[0, is_labelled], test_labels[is_labelled]),
    )
    if by_brier:
        site.store({PROBABILITIES: torch.from_numpy(probabilities)})
        site.store({TEST_LABELS: torch.tensor(test_labels)})
        brier = PairedBrier.of(test_labels, probabilities[0], probabilities[1], min_rows)
        comparison = comparison._replace(brier=brier)

    # The adapted model against the shared one.
    weights = _adapted_weights(context.training, model, site.given[:training_count])
    if weights:
        network = context.training.network(weights)
        logits = infer(network, as_rows(site.features[training_count:]))
        adapted = (logits.double() / context.temperature).softmax(1).numpy()
        by_accuracy = Paired.of(test_labels, adapted.argmax(1), predicted[0])
        comparison = comparison._replace(adapted=by_accuracy)
        if by_brier:
            brier = PairedBrier.of(test_labels, adapted, probabilities[0], min_rows)
            comparison = comparison._replace(adapted_brier=brier)
        if comparison.adapted_wins:
            context.adapted = network.layout.to_state(state_of(network, network.layout.roles))
    context.alone = comparison


def best_alone(
    rows: Array, labels: Labels, is_validation: Mask, test_rows: Array, class_count: int
) -> tuple[str, Array]:
    """Choose a local model on some of a site's rows, and then train it on all of them.

    The candidates are logistic regressions at three penalties and, for enough rows that are not
    too wide, gradient boosting. The choice is by accuracy or, where a class is rare, by the Brier
    score.

    Args:
        rows: n × d features.
        labels: n single labels.
        is_validation: n, marks the rows on which to choose.
        test_rows: m × d features.
        class_count: C, which may be more than the site has.

    Returns:
        The kind of model, and its m × C probabilities for the test rows.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier  # slow to import
    from sklearn.linear_model import LogisticRegression

    candidates = [
        ("logistic regression", LogisticRegression(C=inverse_penalty, max_iter=200))
        for inverse_penalty in (1, 0.03, 30)
    ]
    if len(rows) >= _MIN_TREE_ROWS and rows.shape[1] * len(set(labels)) <= _MAX_TREE_VALUES:
        # Half the default's trees at twice its rate, on coarser bins: as accurate, and faster.
        trees = HistGradientBoostingClassifier(
            max_iter=50, learning_rate=0.2, max_bins=63, early_stopping=False, random_state=0
        )
        candidates.append(("gradient boosting", trees))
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

    def validation_loss(candidate: tuple[str, Any]) -> float:
        _, model = candidate
        probabilities = fit_and_predict(model, ~is_validation, rows[is_validation])
        if _has_rare_class(labels):
            return float(brier_scores(probabilities, labels[is_validation]).mean())
        return float((probabilities.argmax(1) != labels[is_validation]).mean())

    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        name, best = candidates[0]
        if is_validation.any() and not is_validation.all():
            name, best = min(candidates, key=validation_loss)
        return name, fit_and_predict(best, np.ones(len(labels), bool), test_rows)


def _local_probabilities(site: Site, rows: Indices, training_count: int) -> tuple[str, Array]:
    """Apply `best_alone` to these rows. The rows from ``training_count`` on are its test rows."""
    inputs = judged_inputs(site)
    if site.features.ndim > 2:  # the judge's features of pixels have no common scale
        inputs = (inputs - inputs[rows].mean(0)) / (inputs[rows].std(0) + 1e-3)
    draws = site.rng("alone").random(training_count)
    is_validation = draws[group_ids(site, rows)] < _VALIDATION_SHARE  # a group stays together
    return best_alone(
        inputs[rows],
        site.given.numpy()[rows],
        is_validation,
        test_rows=inputs[training_count:],
        class_count=site.evidence.shape[1],
    )


def _beats_guessing(probabilities: FloatArray, labels: Labels) -> bool | None:
    """Apply `has_learned` to a model's m × C probabilities for rows with these m labels."""
    class_count = probabilities.shape[1]
    confusion = np.zeros((class_count + 1, class_count + 1), np.int64)
    np.add.at(confusion, (labels, probabilities.argmax(1)), 1)
    return has_learned(confusion, count_by_probability(probabilities, labels, COARSE_BINS))


def _has_rare_class(labels: Labels) -> bool:
    """Say whether one of these labels' classes is rare. If there is only one, the others are."""
    _, counts = np.unique(labels, return_counts=True)
    return bool(len(counts) == 1 or counts.max() > _RARE_RATIO * counts.min())


def _adapted_weights(context: TaskContext, model: SharedModel, labels: Tensor) -> Tensors | None:
    """Train the shared network a little more, on the site's given labels.

    Corrected labels would undo the site's own rule of labelling, which is what it is to adapt to.

    Returns:
        The new weights. None if the network does not classify by itself, or if training diverges.
    """
    weights = model.weights_at(context)
    if type(model) is not SharedModel and not model.is_adaptable:
        return None

    settings = context.config.trainer
    changes = {
        "schedule": "constant",
        "learning_rate": _ADAPTING_RATE * settings.learning_rate,
        "epochs": _ADAPTING_EPOCHS * settings.epochs,
    }
    config = context.config.model_copy(update={"trainer": settings.model_copy(update=changes)})

    def loss(network: Network, batch: Batch) -> Tensor:
        logits = network(batch.rows)
        batch_labels = labels[batch.indices].to(logits.device)
        losses = nn.functional.cross_entropy(
            logits, batch_labels, ignore_index=NO_LABEL, reduction="none"
        )
        return losses.mean()

    try:
        return replace(context, config=config).train(weights, loss)[0]
    except FloatingPointError:
        return None
