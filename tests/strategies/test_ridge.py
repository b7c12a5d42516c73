"""The ridge strategy: one regression across sites, on candidate sets."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import Ridge

from fedsift.config.parse import parse
from fedsift.core.tensors import strip_prefix
from fedsift.engines.worker import Worker
from fedsift.messages import Reply
from fedsift.models.networks.heads import Fourier
from fedsift.sim.simulation import simulate

DIGITS = {"trainer.name": "dpcls", "noise.kind": "candidates", "noise.rate": 0.2, "rounds": 6}
DIGITS |= {"sites.count": 4, "noise.sites": 1, "data.limit": 300, "model.hidden": 128}
DIGITS |= {"trainer.ridge": 0.05}


@pytest.mark.parametrize(
    "words", ["sites.fraction=0.8", "trainer.kernel=linear", "sites.count=1 trainer.exact=true"]
)
def test_the_model_is_the_pooled_regression_on_the_sites_confidences(run, words):
    settings = DIGITS | dict(word.split("=") for word in words.split())
    result, sites = run(settings), simulate(parse(settings)).sites

    rows = np.concatenate([site.features for site in sites.values()]).reshape(300, -1) / 255
    folders = [Path(result["out"], site["folder"]) for site in result["sites"]]
    soft = torch.cat([load_file(folder / "state.safetensors")["soft"] for folder in folders])
    known = soft.any(1).numpy()
    head = strip_prefix("network.head", load_file(Path(result["out"], "model.safetensors")))
    features = rows
    if "sigma" in head:
        assert float(head["sigma"]) == pytest.approx(np.sqrt(2 * rows.var(0).sum()), rel=1e-5)
        (fourier := Fourier(64, 128, 10)).load_state_dict(head)
        features = fourier.features(torch.tensor(rows).float()).numpy()
    expected = Ridge(0.05).fit(features[known], soft[known]).predict(features)
    ours = features @ head["first.weight"].numpy().T + head["first.bias"].numpy()
    np.testing.assert_allclose(ours, expected, atol=2e-3)


@pytest.mark.slow
def test_a_set_that_two_rows_have_stays_at_its_site(run, blobs, saved, monkeypatch):
    table = blobs(["a|b", "c"] * 20).assign(site=np.repeat(["p", "q"], 20))
    table.loc[[0, 2, 20, 22, 24], "label"] = "a|c"  # twice at p, three times at q
    replies, handle = [], Worker.handle
    monkeypatch.setattr(Worker, "handle", lambda *a: replies.append(handle(*a)) or replies[-1])

    run(saved(table), "data.site=site", "data.test-fraction=0", "strategy.name=ridge", rounds=1)

    replies = [Reply.from_record(reply.content) for reply in replies]
    listed = next(reply.values for reply in replies if "sets" in reply.values["p"])
    assert [[rows for _, rows in listed[site]["sets"]] for site in "pq"] == [[10, 8], [10, 7, 3]]
    totals = next(t for r in replies for name, t in r.tensors.items() if "dpcls.totals" in name)
    np.testing.assert_allclose(totals.sum(1) / 2**24, [20, 15, 3], rtol=1e-5)


@pytest.mark.slow
def test_dissimilarity_across_sites_pays_on_real_candidate_sets(run, shared_data):
    lost = {"data.path": shared_data / "partial-labels/lost.mat", "trainer.name": "dpcls"}
    lost |= {"sites": {"count": 5, "partition": "dirichlet"}, "rounds": 40, "data.split": 3}
    lost |= {"model.hidden": 2048}
    across, without = run(lost), run(lost, "trainer.alpha=0")
    assert sum(site["rows"] for site in across["sites"]) == 561
    assert across["accuracy"] > max(0.68, without["accuracy"] + 0.02)
