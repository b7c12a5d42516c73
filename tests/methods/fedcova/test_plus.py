"""FedCova+'s class targets, and the weight of its corrections."""

import numpy as np
import pytest
import torch

from fedsift.methods.fedcova.plus import class_targets, score_weight


def test_class_targets_are_orthogonal_and_blind_to_what_all_features_share():
    targets = class_targets(5, 12, np.random.default_rng(0))
    torch.testing.assert_close(targets @ targets.T, 4 * torch.eye(5))
    torch.testing.assert_close(targets.sum(1), torch.zeros(5))
    crowded = class_targets(30, 12, np.random.default_rng(0))
    torch.testing.assert_close(crowded.norm(dim=1), torch.full((30,), 2.0))


def test_a_correction_weighs_less_the_more_the_network_has_memorised():
    rows = np.array([10_000, 500])
    honest = score_weight(3, np.array([4000, 200]), rows)
    assert honest == pytest.approx(9, rel=0.01)
    assert score_weight(3, np.array([3667, 200]), rows) == pytest.approx(honest / 2, rel=0.05)
    assert score_weight(3, np.array([0, 0]), np.array([10, 0])) == pytest.approx(9)
