import numpy as np
import pytest
import torch
from sklearn.metrics import precision_score, recall_score, roc_auc_score

from fedsift.evaluation.metrics.curves import class_figures, count_by_probability
from fedsift.evaluation.metrics.paired import Paired
from fedsift.evaluation.scoring import confusion
from fedsift.methods import quantiles


def drawn(classes, rows=20_000):
    """Return probabilities, and labels that follow them."""
    rng = np.random.default_rng(0)
    chances = torch.from_numpy(2 * rng.normal(size=(rows, classes)) - np.arange(classes)).softmax(1)
    return chances.numpy(), (chances.cumsum(1).numpy() < rng.random((rows, 1))).sum(1)


@pytest.mark.parametrize(
    ("classes", "bins", "error"), [(2, 4096, 1e-5), (4, 4096, 1e-5), (2, 32, 0.01)]
)
def test_figures_from_counts_are_those_from_rows(classes, bins, error):
    chances, labels = drawn(classes)
    counts, predicted = count_by_probability(chances, labels, bins), chances.argmax(1)
    figures = class_figures(confusion(predicted, labels, classes), counts, list("abcd")[:classes])
    for number, own in enumerate(figures["by_class"]):
        truth = labels == number
        assert own["roc_auc"] == pytest.approx(roc_auc_score(truth, chances[:, number]), abs=error)
        assert own["precision"] == pytest.approx(precision_score(truth, predicted == number))
        assert own["recall"] == pytest.approx(recall_score(truth, predicted == number))
    for point in figures["calibration"]["points"]:
        assert point["observed"] == pytest.approx(point["predicted"], abs=0.04)
    assert ("thresholds" in figures) == (classes == 2)
    for own in figures.get("thresholds", ()):
        chosen = chances[:, 1] >= own["threshold"]
        assert own["recall"] == pytest.approx(recall_score(labels, chosen))
        assert own["precision"] == pytest.approx(precision_score(labels, chosen))


@pytest.mark.parametrize("rows", [10, 40, 400])
def test_the_interval_of_a_lead_covers_it(rows):
    trials = np.random.default_rng(0).multinomial(rows, [0.75, 0.1, 0.04, 0.11], 20_000)
    leads = [Paired(*counts).lead for counts in trials]
    assert np.mean([lead["low"] <= 0.06 <= lead["high"] for lead in leads]) > 0.94
    assert np.mean([lead["high"] - lead["low"] for lead in leads]) < 2 / rows**0.5


@pytest.mark.parametrize("zeros", [0, 0.9])
def test_knots_are_the_quantiles_beside_any_common_value(zeros):
    rng = np.random.default_rng(0)
    raw = rng.exponential(size=20_000) * (rng.random(20_000) >= zeros)
    values, edges = (
        ((raw - raw.mean()) / raw.std()).clip(-10, 10)[:, None],
        quantiles.first_edges(1, 64),
    )
    edges = quantiles.refine_edges(edges[0], quantiles.histograms(values, edges)[0])
    knots, means = quantiles.knots(edges, quantiles.histograms(values, edges[None])[0], 8)
    shares = np.histogram(values[raw > 0], knots)[0] / (raw > 0).sum()
    assert shares[2:-1].min() > 0.08
    assert shares.max() < 0.3
    ramps = ((values - knots[:-1]) / np.diff(knots)).clip(0, 1).mean(0)
    np.testing.assert_allclose(means[1:], ramps[1:], atol=0.01)  # the first starts within a cell
