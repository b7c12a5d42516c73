"""The app's own network and data."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLASSES = 10
FEATURES = 32
TEST_ROWS = 360


def network():
    """Return a network that ends in features, and has no layer for the classes."""
    return nn.Sequential(
        nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, FEATURES)
    )


def digits():
    """Return the n × 64 pixels and the n true labels, in a fixed random order."""
    rows, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return rows[order].float() / 16, labels[order]


def test_rows():
    """Return the rows and labels that the server tests on."""
    rows, labels = digits()
    return rows[:TEST_ROWS], labels[:TEST_ROWS]


def loader(partition, partitions):
    """Return a node's training rows. At every other node, 70% of the labels are drawn at random."""
    rows, true_labels = digits()
    node_rows = slice(TEST_ROWS + partition, None, partitions)
    rows = rows[node_rows]
    true_labels = true_labels[node_rows]

    noise_rate = 0.7 if partition % 2 else 0.0
    generator = torch.Generator().manual_seed(partition)
    is_redrawn = torch.rand(len(rows), generator=generator) < noise_rate
    random_labels = torch.randint(CLASSES, true_labels.shape, generator=generator)
    labels = torch.where(is_redrawn, random_labels, true_labels)
    return DataLoader(TensorDataset(rows, labels), 32, shuffle=True, drop_last=True)
