"""Cross-entropy, extended to candidate sets."""

from torch import Tensor, nn

from fedsift.core.evidence import is_ambiguous
from fedsift.core.trainer import Batch, Trainer
from fedsift.methods.losses import cross_entropy
from fedsift.models.network import Network


class CrossEntropy(Trainer):
    """Cross-entropy on the given label, or on the total probability of a candidate set."""

    def loss(self, network: Network, batch: Batch) -> Tensor:
        site, logits = batch.site, network(batch.rows)
        if site.cached("has sets", lambda: is_ambiguous(site.evidence).any()):
            return cross_entropy(logits, batch.targets)
        return nn.functional.cross_entropy(logits, batch.targets.argmax(1))  # the same, but fused
