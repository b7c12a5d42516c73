"""What the strategies' training tasks share: the model as it is sent, and a site's update."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import PlainValidator
from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.config.registry import TRAINERS
from fedsift.core.arrays import Array
from fedsift.core.codec import parse
from fedsift.core.lazy_rows import Rows
from fedsift.core.result_fields import Like, Number, RowCount
from fedsift.core.tensors import Tensors, add_prefix, sha256_of, strip_prefix
from fedsift.core.trainer import Loss, ModelOutputs, TrainerInputs
from fedsift.methods.averaging import weighted_change
from fedsift.models.networks.network import infer

NEGLIGIBLE = 1e-12  # a weight whose square root and its gradient float32 can still hold


@dataclass(frozen=True)
class SharedModel:
    """The model in a request. A strategy with more than a network subclasses it."""

    weights: Tensors
    has_priors: ClassVar[bool] = True  # whether `scores` favours the common classes
    is_adaptable: ClassVar[bool] = False  # for a subclass: whether its network alone classifies

    def weights_at(self, context: TaskContext) -> Tensors:
        return self.weights

    def weights_on(self, device: str) -> Tensors:
        """Return the weights there. They cross to a GPU once, for all sites of a node."""
        return self._weights_on_gpu if device == "cuda" else self.weights

    @cached_property
    def _weights_on_gpu(self) -> Tensors:
        return {name: tensor.to("cuda", non_blocking=True) for name, tensor in self.weights.items()}

    def scores(self, context: TaskContext) -> Tensor:
        """Return the n × C class scores of the site's rows."""
        if context.site.features.ndim <= 2:
            return context.outputs(self.weights_at(context))
        # A pass over images is slow, so this one also serves whoever wants their features.
        return self.scores_of(context, self.features(context))

    def scores_of(self, context: TaskContext, features: Tensor) -> Tensor:
        """Return the class scores of rows with these `features`."""
        classifier = context.network(self.weights_at(context)).last_layer
        with torch.no_grad():
            scores: Tensor = classifier(features.to(context.config.device)).cpu()
        return scores

    def features(self, context: TaskContext) -> Tensor:
        """Return the n × d inputs of the network's last layer. They are kept for these weights."""
        weights = self.weights_at(context)

        def infer_all() -> Tensor:
            rows = context.site.rows_on(context.config.device)
            return infer(context.network(weights), rows, "features")

        return context.site.cached("features", infer_all, version=sha256_of(weights))

    def probabilities(self, context: TaskContext) -> Array:
        return self.scores(context).softmax(1).numpy()

    def embeddings(self, context: TaskContext) -> Tensor:
        network = context.network(self.weights_at(context))
        return infer(network, context.site.rows_on(context.config.device), "embedding")

    def classify(self, context: TaskContext, rows: Rows) -> Tensor:
        """Return the class scores of rows that took no part in training."""
        return infer(context.network(self.weights_at(context)), rows)

    def head_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss on m × C soft labels."""
        return -(targets * outputs.log_softmax(1)).sum() / targets.sum()

    def outputs_at(self, context: TaskContext) -> ModelOutputs:
        return ModelOutputs(partial(self.probabilities, context), partial(self.embeddings, context))


AnyModel = Annotated[
    SharedModel, PlainValidator(lambda value, info: parse(info.context["model_type"], value))
]
"""In a request, the `Strategy.model_type` of the run."""


@dataclass(frozen=True, kw_only=True)
class ModelRequest:
    model: AnyModel
    trainer: TrainerInputs = field(default_factory=TrainerInputs)


@dataclass(frozen=True, kw_only=True)
class Trained:
    """The rows that trained, and the sum of their losses."""

    rows: RowCount
    loss: Number


@dataclass(frozen=True, kw_only=True)
class Update(Trained):
    """The change to the network times the rows that trained, and their summed loss."""

    change: Annotated[Tensors, Like("model.weights")]
    statistics: Annotated[Tensors, Like("trainer.totals")] = field(default_factory=dict)


def infer_labels(context: TaskContext, model: SharedModel) -> None:
    """Have the trainer bring the site's soft labels up to date."""
    site = context.site
    if (inferred := context.trainer.soft_labels(site, model.outputs_at(context))) is not None:
        soft = torch.from_numpy(np.where(inferred > NEGLIGIBLE, inferred, 0)).float()
        if "soft" not in site.state or not soft.equal(site.state["soft"]):
            site.store({"soft": soft.contiguous()})


def local_update(context: TaskContext, request: ModelRequest, loss: Loss | None = None) -> Update:
    """Train the shared network, on the trainer's loss or another.

    The change stays on the device, where a node can sum it over its sites.
    """
    weights = request.model.weights_on(context.config.device)
    network = context.network(weights)
    rows, summed = context.fit(network, loss)
    trained = network.layout.to_weights(network.state_dict(), weights)
    change = weighted_change(weights, trained, rows)
    statistics = statistics_at(context, request)
    return Update(rows=rows, loss=summed, change=change, statistics=statistics)


def statistics_at(context: TaskContext, request: ModelRequest) -> Tensors:
    """Return the site's part of the totals that trainers keep, its own or other sites'."""
    found: Tensors = {}
    for name in {key.partition(".")[0] for key in request.trainer.totals}:
        constants = strip_prefix(name, request.trainer.constants)
        own = TRAINERS[name].statistics(context.site, context.config, constants)
        found |= add_prefix(name, own)
    return found
