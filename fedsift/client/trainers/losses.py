"""Trainers that are only a loss.

Generalised cross-entropy is by Zhang and Sabuncu (NeurIPS 2018), symmetric cross-entropy by Wang
et al. (ICCV 2019), and mixup by Zhang et al. (ICLR 2018).
"""

from functools import cached_property

from torch import Tensor, nn

from fedsift.config.registry import STRATEGIES
from fedsift.config.schema import Config
from fedsift.config.trainers import GceSettings, MixupSettings, SceSettings
from fedsift.core.evidence import is_ambiguous
from fedsift.core.trainer import Batch, Trainer
from fedsift.methods.losses import cross_entropy, mixup_loss, row_losses
from fedsift.models.networks.network import Network


class SoftLabelTrainer(Trainer):
    """The base of those that run under any strategy: on its own loss, with soft labels."""

    config: Config

    @cached_property
    def head(self) -> str:
        return STRATEGIES.line(self.config.strategy.name).head

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return self._head_loss(network(batch.rows), batch.targets)


class Cova(SoftLabelTrainer):
    """The covariance loss: each class into few directions, and the classes apart."""


LOG_ZERO = -4  # A, in symmetric cross-entropy


class CrossEntropy(Trainer):
    """Cross-entropy on the given label, or on the total probability of a candidate set."""

    def loss(self, network: Network, batch: Batch) -> Tensor:
        site, logits = batch.site, network(batch.rows)
        if site.cached("has sets", lambda: is_ambiguous(site.evidence).any()):
            return cross_entropy(logits, batch.targets)
        return nn.functional.cross_entropy(logits, batch.targets.argmax(1))  # the same, but fused


class Gce(Trainer):
    """(1 − p^q) / q, so that a label which the model finds unlikely pulls little."""

    settings: GceSettings

    def loss(self, network: Network, batch: Batch) -> Tensor:
        q = self.settings.q
        return -(-q * row_losses(network(batch.rows), batch.targets)).expm1().mean() / q


class Sce(Trainer):
    """Cross-entropy, plus the same with label and prediction swapped, which is bounded."""

    settings: SceSettings

    def loss(self, network: Network, batch: Batch) -> Tensor:
        settings = self.settings
        forward = row_losses(network(batch.rows), batch.targets)
        reverse = -LOG_ZERO * (1 - (-forward).exp())  # −Σ p log y, where y is 0 or 1
        return (settings.cross_entropy * forward + settings.reverse * reverse).mean()


class Mixup(Trainer):
    """Train on blends of two rows and of their labels."""

    settings: MixupSettings

    def loss(self, network: Network, batch: Batch) -> Tensor:
        alpha = self.settings.mixup
        return mixup_loss(network, batch.rows, batch.targets, alpha, batch.rng)
