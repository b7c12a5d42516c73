"""The steps that the strategies' training tasks share, and the update that a site sends back.

A usual task calls `infer_labels` and then `local_update`. No loss is written here: it comes from
the site's trainer, or from the strategy.
"""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
import torch

from fedsift.client.context import TaskContext
from fedsift.client.shared_model import ModelRequest, SharedModel
from fedsift.config.registry import TRAINERS
from fedsift.core.result_fields import Like, Number, RowCount
from fedsift.core.tensors import Tensors, add_prefix, strip_prefix
from fedsift.core.trainer import Loss
from fedsift.methods.averaging import weighted_change

NEGLIGIBLE = 1e-12  # a weight whose square root and its gradient float32 can still hold


@dataclass(frozen=True, kw_only=True)
class Trained:
    """The rows that trained, and the sum of their losses."""

    rows: RowCount
    loss: Number


@dataclass(frozen=True, kw_only=True)
class Update(Trained):
    """The change to the network times the rows that trained, and their summed loss.

    Attributes:
        change: n_k (w_k − w), for a site that has trained the weights w to w_k on n_k rows.
        statistics: The site's part of the trainers' totals, from `statistics_at`.
    """

    change: Annotated[Tensors, Like("model.weights")]
    statistics: Annotated[Tensors, Like("trainer.totals")] = field(default_factory=dict)


def infer_labels(context: TaskContext, model: SharedModel) -> None:
    """Have the trainer bring the site's soft labels up to date. See `Site.memberships`."""
    site = context.site
    inferred = context.trainer.soft_labels(site, model.outputs_at(context))
    if inferred is None:
        return
    soft_labels = torch.from_numpy(np.where(inferred > NEGLIGIBLE, inferred, 0)).float()
    is_unchanged = "soft" in site.state and soft_labels.equal(site.state["soft"])
    if not is_unchanged:  # to store them costs a write to disk
        site.store({"soft": soft_labels.contiguous()})


def local_update(context: TaskContext, request: ModelRequest, loss: Loss | None = None) -> Update:
    """Train the shared network at a site for one round.

    Args:
        context: The task's context.
        request: Has the weights to start from.
        loss: Takes the network and a `Batch`. The default is the trainer's loss.

    Returns:
        The site's update. Its change stays on the device, where a node can sum it over its sites.
    """
    weights = request.model.weights_on(context.config.device)
    network = context.network(weights)
    row_count, summed_loss = context.fit(network, loss)
    trained = network.layout.to_weights(network.state_dict(), weights)
    change = weighted_change(weights, trained, row_count)
    statistics = statistics_at(context, request)
    return Update(rows=row_count, loss=summed_loss, change=change, statistics=statistics)


def statistics_at(context: TaskContext, request: ModelRequest) -> Tensors:
    """Return the site's `Trainer.statistics` for each trainer that keeps totals in this run.

    That includes the trainers which only other sites use. Each tensor's name starts with that of
    its trainer.
    """
    trainer_names = {key.partition(".")[0] for key in request.trainer.totals}
    all_statistics: Tensors = {}
    for name in trainer_names:
        constants = strip_prefix(name, request.trainer.constants)
        statistics = TRAINERS[name].statistics(context.site, context.config, constants)
        all_statistics |= add_prefix(name, statistics)
    return all_statistics
