"""The interval of one model's lead over another."""

import numpy as np
import pytest

from fedsift.evaluation.metrics.paired import Paired


@pytest.mark.parametrize("rows", [10, 40, 400])
def test_the_interval_of_a_lead_covers_it(rows):
    trials = np.random.default_rng(0).multinomial(rows, [0.75, 0.1, 0.04, 0.11], 20_000)
    leads = [Paired(*counts).lead for counts in trials]
    assert np.mean([lead["low"] <= 0.06 <= lead["high"] for lead in leads]) > 0.94
    assert np.mean([lead["high"] - lead["low"] for lead in leads]) < 2 / rows**0.5
