"""Trainers that are only a loss. Below, p is the probability that the model gives the label.

Generalised cross-entropy is by Zhang and Sabuncu (NeurIPS 2018), symmetric cross-entropy by Wang
et al. (ICCV 2019), and mixup by Zhang et al. (ICLR 2018).
"""

from torch import Tensor, nn
from typing_extensions import override

from fedsift.client.trainers.base import SoftLabelTrainer
from fedsift.config.trainers import GceSettings, MixupSettings, SceSettings
from fedsift.core.evidence import is_ambiguous
from fedsift.core.trainer import Batch, Trainer
from fedsift.methods.losses import cross_entropy, mixup_loss, row_losses
from fedsift.models.networks.network import Network

LOG_ZERO = -4  # A, which stands for log 0 in symmetric cross-entropy


class CrossEntropy(Trainer):
    """Cross-entropy on the given label, or on the total probability of a candidate set."""

    @override
    def loss(self, network: Network, batch: Batch) -> Tensor:
        site = batch.site
        logits = network(batch.rows)
        has_candidate_sets = site.cached("has sets", lambda: is_ambiguous(site.evidence).any())
        if has_candidate_sets:
            return cross_entropy(logits, batch.targets)
        # For single labels this is the same loss, in one fused operation, which is faster.
        return nn.functional.cross_entropy(logits, batch.targets.argmax(1))


class Cova(SoftLabelTrainer):
    """The covariance loss: each class into few directions, and the classes apart."""


class Gce(Trainer):
    """(1 − p^q) / q, so that a label which the model finds unlikely pulls little."""

    settings: GceSettings

    @override
    def loss(self, network: Network, batch: Batch) -> Tensor:
        q = self.settings.q
        minus_log_p = row_losses(network(batch.rows), batch.targets)
        power_less_one = (-q * minus_log_p).expm1()  # p^q − 1
        return -power_less_one.mean() / q


class Sce(Trainer):
    """Cross-entropy, plus the same with label and prediction swapped, which is bounded."""

    settings: SceSettings

    @override
    def loss(self, network: Network, batch: Batch) -> Tensor:
        forward = row_losses(network(batch.rows), batch.targets)
        p = (-forward).exp()
        reverse = -LOG_ZERO * (1 - p)  # −Σ_c p_c log y_c, where y_c is 0 or 1
        return (self.settings.cross_entropy * forward + self.settings.reverse * reverse).mean()


class Mixup(Trainer):
    """Train on blends of two rows and of their labels."""

    settings: MixupSettings

    @override
    def loss(self, network: Network, batch: Batch) -> Tensor:
        return mixup_loss(network, batch.rows, batch.targets, self.settings.mixup, batch.rng)
