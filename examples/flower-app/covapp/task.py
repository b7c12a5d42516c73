"""The app's own network and data."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLASSES, FEATURES, TEST_ROWS = 10, 32, 360


def network():
    """It ends in features, and has no layer for the classes."""
    return nn.Sequential(
        nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, FEATURES)
    )


def digits():
    rows, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return rows[order].float() / 16, labels[order]


def test_rows():
    return (part[:TEST_ROWS] for part in digits())


def loader(partition, partitions):
    """At every other node, 70% of the labels are drawn at random."""
    rows, labels = (part[TEST_ROWS + partition :: partitions] for part in digits())
    draws = torch.Generator().manual_seed(partition)
    hit = torch.rand(len(labels), generator=draws) < 0.7 * (partition % 2)
    labels = torch.randint(CLASSES, labels.shape, generator=draws).where(hit, labels)
    return DataLoader(TensorDataset(rows, labels), 32, shuffle=True, drop_last=True)
