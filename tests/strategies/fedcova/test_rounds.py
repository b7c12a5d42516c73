"""What FedCova's rounds take from the authors' code: the anchors' start, and augmented rows."""

import pytest
import torch

from fedsift import InputError
from fedsift.client.context import TaskContext
from fedsift.config.parse import parse
from fedsift.config.strategies import FedCovaSettings
from fedsift.methods.fedcova.covariance import Moments
from fedsift.strategies.fedcova.algorithm import moved_anchors


def test_an_anchor_starts_from_its_classs_first_covariance_and_then_moves_slowly():
    settings = FedCovaSettings()
    axes = torch.eye(2)
    only_class_0 = Moments.of(axes[:1], axes[:1])
    crossed = Moments.of(axes.flip(0), axes)
    first = moved_anchors(settings, torch.zeros(2, 2, 2), only_class_0)
    second = moved_anchors(settings, first, crossed)
    torch.testing.assert_close(first, torch.tensor([[1.0, 0], [0, 0]]).diag_embed())
    torch.testing.assert_close(second, torch.tensor([[0.7, 0.3], [1, 0]]).diag_embed())


def test_the_corrector_sees_the_augmented_rows_that_the_site_has_summed(run, monkeypatch):
    """With another draw, the site could not take its own part out of the total."""
    seen = {}

    def recorded(context, weights, rows, augmented_outputs=TaskContext.augmented_outputs):
        features = augmented_outputs(context, weights, rows)
        plain = context.outputs(weights)
        seen.setdefault((context.site.name, context.site.round), []).append((features, plain))
        return features

    monkeypatch.setattr(TaskContext, "augmented_outputs", recorded)
    run("rounds=3", "sites.count=3", "data.limit=150", "trainer.augment=crop", "strategy.sample=0")
    corrections = [calls for calls in seen.values() if len(calls) > 1]
    assert len(corrections) == 3
    for (summed, plain), (judged, _) in corrections:
        assert summed.equal(judged)
        assert not summed.allclose(plain, atol=0.01)


def test_one_key_gives_the_published_settings_and_any_other_key_wins():
    config = parse({"strategy.published": "true", "rounds": 7})
    assert (config.model.name, config.trainer.batch_size, config.rounds) == ("resnet18", 625, 7)
    assert (config.trainer.schedule, config.strategy.temperature) == ("constant", 10)
    assert parse({"strategy.published": False}).strategy.temperature is None
    with pytest.raises(InputError, match=r"strategy\.published"):
        parse({"strategy.published": True, "strategy.name": "fedavg"})
