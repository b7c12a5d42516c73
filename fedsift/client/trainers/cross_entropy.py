"""Cross-entropy, extended to candidate sets."""

from torch import Tensor, nn

from fedsift.client.trainers.base import Trainer


class CrossEntropy(Trainer):
    """Cross-entropy on the given label, or on the total probability of a candidate set."""

    def loss(self, network: nn.Module, rows: Tensor, memberships: Tensor) -> Tensor:
        logits: Tensor = network(rows)
        candidates = logits.masked_fill(memberships == 0, -float("inf"))
        return (logits.logsumexp(1) - candidates.logsumexp(1)).mean()
