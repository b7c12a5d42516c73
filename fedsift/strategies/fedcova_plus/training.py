"""Step 5 of fedcova-plus: a site trains towards the common target, through its noise matrix.

It differs from training under FedAvg in five ways:

- The loss is corrected by the site's noise matrix and posterior (`_label_loss`).
- The logits are tilted to the site's mix of classes (`_tilt`).
- The class targets get no gradient (`_adjusted_forward`).
- The probe rows are left out of each batch (`_without_probe_rows`).
- The change is weighted by the site's share of right labels (`_reliability`).
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor, nn

from fedsift.auditing.stages.assessment import smoothed_shares
from fedsift.client.context import TaskContext
from fedsift.client.shared_model import ModelRequest
from fedsift.client.trainers.losses import CrossEntropy
from fedsift.client.training import infer_labels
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
    """A request to train.

    Attributes:
        class_shares: The C classes' shares over all sites.
        probe_share: The share of the labels that are `probe_rows`.
    """

    class_shares: list[float]
    probe_share: float


@dataclass(frozen=True, kw_only=True)
class WeightedUpdate(ScoredUpdate):
    """As under fedavg, but the change is times a weight: about its number of right labels."""

    weight: Annotated[Tensor, Shape(1), NON_NEGATIVE]


@task
def train(context: TaskContext, request: TrainRequest) -> WeightedUpdate:
    """Train the shared network, and weight the change by the reliability of the labels."""
    infer_labels(context, request.model)
    settings = context.settings
    tilt = _tilt(context, request.class_shares) if settings.tilt else None
    label_loss = _label_loss(context)
    is_probe = torch.from_numpy(probe_rows(context.site, request.probe_share))

    def loss(network: Network, batch: Batch) -> Tensor:
        with _adjusted_forward(network, tilt, settings.common_target):
            return label_loss(network, _without_probe_rows(batch, is_probe))

    update = update_on_device(context, request, loss)
    reliability = _reliability(context.site) if settings.weighting else 1.0
    for change in update.change.values():
        change.mul_(reliability)
    return WeightedUpdate(**vars(update), weight=torch.tensor([reliability * update.rows]))


def _without_probe_rows(batch: Batch, is_probe: Tensor) -> Batch:
    """Take the probe rows out of a batch, unless that would leave too few for BatchNorm."""
    kept = (~is_probe[batch.indices]).nonzero().flatten()
    if len(kept) < 2:
        return batch
    targets = batch.targets.index_select(0, kept.to(batch.targets.device, non_blocking=True))
    return replace(batch, indices=batch.indices[kept], targets=targets)


def _reliability(site: Site) -> float:
    """Return the expected share of the site's labels that is right. Candidate sets count as right.

    A very noisy site trains mostly on the network's own predictions, which teach it little.
    """
    rows = (site.given != NO_LABEL).nonzero().flatten()
    if POSTERIOR not in site.state or not len(rows):
        return 1.0
    chance_right = site.state[POSTERIOR][rows, site.given[rows]]
    expected_wrong = float((1 - chance_right).sum())
    labelled_rows = int(is_informative(site.evidence).sum())
    return 1 - expected_wrong / labelled_rows


def _tilt(context: TaskContext, class_shares: list[float]) -> Tensor:
    """Return the C log ratios of the site's mix of classes to the federation's.

    They are added to the logits in training, so that the network need not learn which classes this
    site happens to hold (Menon et al., ICLR 2021).
    """
    site_shares = smoothed_shares(class_weights(context.site).sum(0).numpy())
    ratios = torch.from_numpy(site_shares) / torch.tensor(class_shares)
    return ratios.log().float().to(context.config.device, non_blocking=True)


def _label_loss(context: TaskContext) -> Loss:
    """Return the noise-corrected loss, which replaces cross-entropy after the first correction.

    Any other trainer keeps its own loss. It gets each single label's likeliest class instead,
    through `Site.labels`.
    """
    site = context.site
    device = context.config.device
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
def _adjusted_forward(network: Network, tilt: Tensor | None, fix_targets: bool) -> Iterator[None]:
    """For one forward pass, add ``tilt`` to the logits, and give the class targets no gradient."""
    classifier = network.last_layer
    with ExitStack() as stack:
        if tilt is not None:
            source = classifier if isinstance(classifier, nn.Linear) else network
            hook = source.register_forward_hook(lambda module, inputs, logits: logits + tilt)
            stack.enter_context(hook)
        if fix_targets and isinstance(classifier, nn.Linear):
            classifier.weight.requires_grad_(False)
            stack.callback(classifier.weight.requires_grad_, True)
        yield
