"""Any metric as a sweep's own, with intervals, tests and versions."""

import numpy as np
import pytest
import torch
from scipy import stats

import fedsift
from fedsift import InputError, plugin
from fedsift.sweeps import outputs
from fedsift.sweeps.tables import holm, interval, p_value

BASE = {"rounds": 2, "sites.count": 2, "data.limit": 100, "model.hidden": 16, "engine": "local"}


def test_intervals_and_tests_are_students():
    first, second = np.random.default_rng(0).normal([[0], [1]], size=(2, 5))
    test = stats.ttest_rel(first, second)
    assert interval(first - second) == pytest.approx(test.confidence_interval())
    assert p_value(first - second) == pytest.approx(test.pvalue)
    assert np.isnan([p_value(first[:1]), p_value(np.full(3, 0.1))]).all()


def test_holms_correction_skips_what_was_not_tested():
    np.testing.assert_allclose(holm([0.04, np.nan, 0.01, 0.03]), [0.06, np.nan, 0.03, 0.06])


class Sure(plugin.Trainer):
    def loss(self, network, batch):
        logits = network(batch.rows)
        batch.site.log(confidence=logits.softmax(1).amax(1).mean())
        return self.strategy_loss(logits, batch.targets)


@pytest.mark.slow
def test_a_methods_own_metric_makes_the_tables(tmp_path, no_figures, monkeypatch):
    seen = []
    plan = {"base": BASE | {"trainer.name": Sure}, "seeds": 3, "metric": "confidence"}
    plan["variants"] = {
        "slow": {"trainer.learning-rate": 0.01},
        "fast": {"trainer.learning-rate": 1},
    }
    runs = fedsift.sweep(plan, out=tmp_path, on_round=seen.append)
    slow, fast = runs["confidence"].to_numpy().reshape(2, 3)
    assert [s["confidence"] for s in seen if (s["method"], s["round"]) == ("fast", 2)] == [*fast]

    text, test = (tmp_path / "tables.md").read_text(), stats.ttest_rel(fast, slow)
    assert text.startswith("confidence: mean")
    assert f"| fast | {fast.mean():.4g} ± {fast.std(ddof=1):.4g} |" in text  # and none is bold
    low, high = test.confidence_interval()
    assert f"| fast | {low:+.4g} to {high:+.4g}, p = {test.pvalue:.3f} |" in text
    assert f"| torch | {torch.__version__.partition('+')[0]}" in text

    with pytest.raises(InputError, match="Did you mean 'confidence'"):
        outputs.rebuild(str(tmp_path), "confidense")
    monkeypatch.undo()  # figures are drawn again
    assert (
        "labels.wrong_after in percent"
        in outputs.rebuild(str(tmp_path), "labels.wrong_after").read_text()
    )
    assert (tmp_path / "figures/metric.svg").exists()
