"""The default network for tables, on skewed and on wide rows."""

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.slow


def test_the_table_model_finds_narrow_ranges_in_a_skewed_column(audit):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.lognormal(size=(3000, 4)), columns=list("abcd"))
    labels = (table["a"].rank(pct=True) * 6).astype(int) % 2
    accuracies = [
        audit(table, "sites.count=3", model, label=labels, rounds=20)["accuracy"]
        for model in ("model.name=auto", "model.name=mlp")
    ]
    assert accuracies[0] > max(0.93, accuracies[1] + 0.1)


def test_the_table_model_does_not_diverge_at_sites_of_a_few_wide_rows(audit, shared_data):
    table = pd.read_csv(shared_data / "crowd/music_genre_mturk.csv").drop(columns="id")
    result = audit(table, "audit.alone=false", label="class", site="annotator", rounds=5)
    assert not [note for note in result["notes"] if "diverged" in note]
