"""Which sites and which rows FedCova's corrector relabels."""

import torch

from fedsift.strategies.fedcova.corrector import corrected_labels, noisiest_sites


def test_the_noisiest_half_is_rounded_up_and_ties_go_by_name():
    assert noisiest_sites({"d": 0.1, "c": 0.5, "b": 0.5, "a": 0.9, "e": 0.5}, 0.5) == [
        "a",
        "b",
        "c",
    ]


def test_only_the_more_confident_half_of_the_disputed_rows_changes():
    labels = torch.tensor([0, 0, 0, 0, 0, 0, 0, 1])
    probabilities = torch.tensor(
        [
            [0.10, 0.90, 0.00],  # disputed, and in the more confident half
            [0.20, 0.80, 0.00],  # the same
            [0.30, 0.70, 0.00],  # disputed, but in the other half
            [0.40, 0.60, 0.00],  # the same
            [0.00, 0.01, 0.99],  # the site does not hold class 2
            [0.30, 0.45, 0.25],  # below the threshold
            [0.00, 1.00, 0.00],  # not eligible
            [0.00, 1.00, 0.00],  # agrees
        ]
    )
    eligible = torch.arange(8) != 6
    assert corrected_labels(labels, probabilities, eligible, 0.5, 0.5).tolist() == [
        1,
        1,
        0,
        0,
        0,
        0,
        0,
        1,
    ]
    assert labels.tolist() == [0, 0, 0, 0, 0, 0, 0, 1]
