"""FedELC (Jiang et al., CIKM 2024): noisy sites learn their labels along with the network.

Its warm-up, its detection of noisy sites and its weights in the mean are FedNoRo's. A clean site
goes on with cross-entropy, on logits to which its log class priors are added. A noisy site keeps C
*label logits* ỹ for each row, which start at K times the given label y. With q = softmax(ỹ) and
the network's prediction p, it minimises

    KL(p ‖ q) / C  +  α CE(q, y)  +  β H(p) / C

over both the network and ỹ, as PENCIL does (Yi and Wu, CVPR 2019). After its round of training, it
merges what both have learned: ỹ ← K (q + p) / 2. The label logits never leave the site.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from fedsift import plugin

_LABEL_SCALE = 10  # K
_LABEL_LOGITS = "label_logits"  # in a site's state


# At a site.


@dataclass(frozen=True, kw_only=True)
class CorrectionRequest(plugin.ModelRequest):
    """A request to train, in which the ``noisy`` sites also correct their labels."""

    noisy: list[str]


@plugin.task
def train(context: plugin.TaskContext, request: CorrectionRequest) -> plugin.Update:
    """Train as a noisy site or as a clean one."""
    site = context.site
    if site.name in request.noisy:
        return _train_and_correct(context, request)
    if request.noisy:  # the server has judged the sites, and trusts all labels of this one
        site.suspect(torch.zeros(len(site.evidence)))

    class_counts = site.memberships.sum(0)
    log_priors = (class_counts / class_counts.sum()).log().to(context.config.device)

    def adjusted_loss(network: plugin.Network, batch: plugin.Batch) -> Tensor:
        return plugin.cross_entropy(network(batch.rows) + log_priors, batch.targets)

    return plugin.local_update(context, request, adjusted_loss)


def _train_and_correct(context: plugin.TaskContext, request: CorrectionRequest) -> plugin.Update:
    """Train the network and the label logits, and keep their merged estimate for the next round."""
    site = context.site
    given = site.memberships
    initial = _LABEL_SCALE * (given > 0).float()
    label_logits = site.state.get(_LABEL_LOGITS, initial)
    if site.fixed is not None:  # a person's decision stands
        label_logits = initial.where(torch.tensor(site.fixed)[:, None], label_logits)

    loss = CorrectingLoss(context.settings, label_logits.to(context.config.device, copy=True))
    update = plugin.local_update(context, request, loss)
    if not update.rows:
        return update

    trained = plugin.apply_mean_change(request.model.weights, update.change, update.rows)
    merged = (loss.label_logits.cpu().softmax(1) + context.outputs(trained).softmax(1)) / 2
    is_kept = ~given.any(1)  # a row without a label does not train
    if site.fixed is not None:
        is_kept = is_kept | torch.tensor(site.fixed)
    merged = given.where(is_kept[:, None], merged)

    site.store({_LABEL_LOGITS: _LABEL_SCALE * merged})
    site.report_targets(merged)
    site.suspect((merged * (given == 0)).sum(1))
    return update


@dataclass
class CorrectingLoss:
    """A noisy site's loss in one round. Each call also takes a step on the batch's label logits.

    Attributes:
        settings: Has α, β and the labels' step size.
        label_logits: n × C, ỹ for all rows of the site, on the network's device.
    """

    settings: "FedElc.Settings"
    label_logits: Tensor

    def __call__(self, network: plugin.Network, batch: plugin.Batch) -> Tensor:
        """Return the batch's mean loss."""
        indices = batch.indices.to(self.label_logits.device, non_blocking=True)
        label_logits = self.label_logits[indices].requires_grad_()
        log_predicted = network(batch.rows).log_softmax(1)
        predicted = log_predicted.exp()
        class_count = predicted.shape[1]

        divergence = (predicted * (log_predicted - label_logits.log_softmax(1))).sum(1)
        compatibility = plugin.row_losses(label_logits, batch.targets)
        entropy = -(predicted * log_predicted).sum(1)
        losses: Tensor = (divergence + self.settings.entropy * entropy) / class_count
        losses = losses + self.settings.compatibility * compatibility

        # A row steps along the gradient of its own loss, so the batch's size does not matter.
        (gradient,) = torch.autograd.grad(losses.sum(), label_logits, retain_graph=True)
        self.label_logits[indices] -= self.settings.label_rate * gradient
        return losses.mean()


# At the server.


class FedElc(plugin.FedNoRo):
    """FedELC: find the noisy sites, which then learn their labels by gradient descent."""

    class Settings(plugin.StrategySettings):
        """The keys of FedELC."""

        warm_up: float = Field(1 / 6, ge=0, le=1)
        """The share of the rounds before the noisy sites are identified. It is at least one round.
        """
        compatibility: float = Field(0.5, ge=0)
        """The weight α that keeps a learned label close to the given one."""
        entropy: float = Field(0.2, ge=0)
        """The weight β of the predictions' entropy."""
        label_rate: float = Field(1000 / 64, ge=0)
        """The step size of a row's label logits. The authors' is 1000, for the mean loss of 64
        rows.
        """
        distillation: ClassVar[float] = 0  # FedNoRo's key, which FedELC does not have

    # FedNoRo's first task trains, and its others find the noisy sites.
    tasks = (train, *plugin.FedNoRo.tasks[1:])

    def collect(self, state: Any, number: int, sites: list[str]) -> plugin.Summed[Any] | None:
        """Have the sites train, and tell them which are noisy."""
        request = CorrectionRequest(**vars(self.request(state)), noisy=state.noisy)
        return self.gather(request, sites)
