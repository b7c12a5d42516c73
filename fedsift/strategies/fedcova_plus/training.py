"""A site's training under fedcova-plus: towards the common target, and through its noise matrix."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor, nn

from fedsift.auditing.stages.assessment import smoothed_shares
from fedsift.client.context import TaskContext
from fedsift.client.trainers.losses import CrossEntropy
from fedsift.client.training import ModelRequest, infer_labels
from fedsift.core.evidence import NO_LABEL, is_informative
from fedsift.core.result_fields import NON_NEGATIVE, Shape
from fedsift.core.site import Site
from fedsift.core.task import task
from fedsift.core.trainer import Batch, Loss
from fedsift.methods.losses import noise_corrected_losses
from fedsift.models.networks.network import Network
from fedsift.strategies.fedavg import update_on_device
from fedsift.strategies.fedcova_plus.model import LIKELIHOODS, POSTERIOR, class_weights, probe_rows
from fedsift.strategies.stopping import ScoredUpdate


@dataclass(frozen=True, kw_only=True)
class TrainRequest(ModelRequest):
    class_shares: list[float]  # the federation's
    probe_share: float


@dataclass(frozen=True, kw_only=True)
class WeightedUpdate(ScoredUpdate):
    """As under fedavg, but the change is times a weight: about its number of right labels."""

    weight: Annotated[Tensor, Shape(1), NON_NEGATIVE]


@task
def train(context: TaskContext, request: TrainRequest) -> WeightedUpdate:
    infer_labels(context, request.model)
    settings = context.settings
    tilt = _tilt(context, request.class_shares) if settings.tilt else None
    loss_on_labels = _loss_on_labels(context)
    is_probe = torch.from_numpy(probe_rows(context.site, request.probe_share))

    def loss(network: Network, batch: Batch) -> Tensor:
        with _adjusted(network, tilt, settings.common_target):
            return loss_on_labels(network, _without(is_probe, batch))

    update = update_on_device(context, request, loss)
    reliability = _reliability(context.site) if settings.weighting else 1.0
    for change in update.change.values():
        change.mul_(reliability)
    return WeightedUpdate(**vars(update), weight=torch.tensor([reliability * update.rows]))


def _without(is_probe: Tensor, batch: Batch) -> Batch:
    """Take the probe rows out of a batch, unless that would leave too few for BatchNorm."""
    kept = (~is_probe[batch.indices]).nonzero().flatten()
    if len(kept) < 2:
        return batch
    targets = batch.targets.index_select(0, kept.to(batch.targets.device, non_blocking=True))
    return replace(batch, indices=batch.indices[kept], targets=targets)


def _reliability(site: Site) -> float:
    """Return the expected share of the site's labels that is right. Candidate sets count as right.

    A very noisy site trains mostly on what the network has told it, which teaches that little.
    """
    rows = (site.given != NO_LABEL).nonzero().flatten()
    if POSTERIOR not in site.state or not len(rows):
        return 1.0
    wrong_labels = (1 - site.state[POSTERIOR][rows, site.given[rows]]).sum()
    return 1 - float(wrong_labels) / int(is_informative(site.evidence).sum())


def _tilt(context: TaskContext, class_shares: list[float]) -> Tensor:
    """Return the C log ratios of the site's mix of classes to the federation's.

    They are added to the logits in training, so that the network need not learn which classes this
    site happens to hold (Menon et al., ICLR 2021).
    """
    site_shares = smoothed_shares(class_weights(context.site).sum(0).numpy())
    ratios = torch.from_numpy(site_shares) / torch.tensor(class_shares)
    return ratios.log().float().to(context.config.device, non_blocking=True)


def _loss_on_labels(context: TaskContext) -> Loss:
    """Cross-entropy gives way to the corrected loss. Any other trainer keeps its own.

    It then gets each single label's likeliest class, as `Site.labels`.
    """
    site, device = context.site, context.config.device
    if POSTERIOR not in site.state or not isinstance(context.trainer, CrossEntropy):
        return context.trainer.loss
    likelihoods = site.state[LIKELIHOODS].to(device, non_blocking=True)
    posterior = site.state[POSTERIOR].to(device, non_blocking=True)
    # The posterior counts for more as it gets better.
    blend = context.settings.blend * site.round / context.config.rounds

    def corrected_loss(network: Network, batch: Batch) -> Tensor:
        rows = batch.indices.to(device, non_blocking=True)
        logits = network(batch.rows)
        return noise_corrected_losses(logits, likelihoods[rows], posterior[rows], blend).mean()

    return corrected_loss


@contextmanager
def _adjusted(network: Network, tilt: Tensor | None, is_target_fixed: bool) -> Iterator[None]:
    """For one forward pass, add ``tilt`` to the logits, and give the class targets no gradient."""
    classifier = network.last_layer
    with ExitStack() as stack:
        if tilt is not None:
            source = classifier if isinstance(classifier, nn.Linear) else network
            stack.enter_context(source.register_forward_hook(lambda _, __, logits: logits + tilt))
        if is_target_fixed and isinstance(classifier, nn.Linear):
            classifier.weight.requires_grad_(False)
            stack.callback(classifier.weight.requires_grad_, True)
        yield
