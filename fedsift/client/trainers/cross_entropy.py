"""Cross-entropy, extended to candidate sets."""

from torch import Tensor

from fedsift.client.trainers.base import Batch, Trainer
from fedsift.models.network import Network


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean of −log of the probability that each row's candidates have together."""
    candidates = logits.masked_fill(targets == 0, -float("inf"))
    return (logits.logsumexp(1) - candidates.logsumexp(1)).mean()


class CrossEntropy(Trainer):
    """Cross-entropy on the given label, or on the total probability of a candidate set."""

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return cross_entropy(network(batch.rows), batch.targets)
