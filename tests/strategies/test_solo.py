"""The solo strategy, in which each site trains alone."""

import numpy as np
import pytest

SMALL = {"rounds": 4, "sites.count": 3, "data.limit": 300}


@pytest.mark.slow
def test_solo_sends_no_arrays_and_scores_each_sites_own_model(run):
    result = run(SMALL, "strategy.name=solo", "noise.kind=none", "sites.partition=iid", rounds=15)
    own = [site["accuracy"] for site in result["sites"]]
    assert result["bytes"] == {"up": 0, "down": 0}
    assert result["accuracy"] == pytest.approx(np.mean(own))
    assert len(set(own)) > 1
    assert min(own) > 0.6


def test_a_solo_site_that_never_trained_suggests_nothing(run, audits):
    noise = {"kind": "missing", "sites": 0.3, "rate": 1, "spread": "fixed"}
    result = run(SMALL, "strategy.name=solo", noise=noise)
    assert set(audits(result).query("given == ''")["action"]) == {"review"}
