"""Propagation along the edges that cross sites, when ``sites.crossing`` is ``honour``.

Propagation is linear, so a node needs only the weighted sum of its neighbours' values. The B nodes
with an edge to another site form the boundary. One exchange makes one step:

1. For each boundary node, a site sums the values of that node's neighbours here: its *outflow*.
2. The server adds up the sites' outflows, B × C, and sends the totals with the next request.
3. Each site reads the rows of its own nodes from the totals: its *inflow*.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import torch
from numpy.typing import NDArray
from pydantic import StrictBool
from torch import Tensor
from typing_extensions import override

from fedsift.client.context import TaskContext
from fedsift.client.shared_model import AnyModel, SharedModel
from fedsift.client.trainers.base import SoftLabelTrainer
from fedsift.core.federation import Federation
from fedsift.core.result_fields import Shape
from fedsift.core.site import Site
from fedsift.core.task import task
from fedsift.core.trainer import ModelOutputs

Stage = Literal["labels", "scores"]
"""What is propagated: the labels before training, or the final model's scores."""

RELAYED: dict[Stage, str] = {"labels": "relayed.labels", "scores": "relayed.scores"}
"""For each stage, the key under which a site's state has the n × C result of its latest step."""


@dataclass(frozen=True)
class Step:
    """A request for one step of propagation.

    Attributes:
        stage: What is propagated.
        boundary: B, the number of nodes with an edge to another site.
        number: The step's number, from 0.
        model: The model whose scores are propagated. It is sent with the first step only.
        totals: B × C, the sum of the sites' outflows in the step before.
    """

    stage: Stage
    boundary: int
    number: int = 0
    model: AnyModel | None = None
    totals: Tensor | None = None

    def inflow(self, site: Site) -> NDArray[Any] | None:
        """Return the n × C sums over each node's neighbours elsewhere; None in the first step."""
        if self.totals is None:
            return None
        assert site.graph
        inflow: NDArray[Any] = site.graph.slots @ self.totals.numpy()
        return inflow


@dataclass(frozen=True)
class Outflow:
    """For each node on the boundary, C sums over its neighbours here; whether the walk goes on."""

    totals: Annotated[Tensor, Shape("boundary", "classes")]
    unfinished: StrictBool


@task
def relay(context: TaskContext, step: Step) -> Outflow:
    """Make one step of propagation at a site, and return what flows to the other sites."""
    trainer = context.trainer
    graph = context.site.graph
    assert isinstance(trainer, GraphTrainer)
    assert graph
    model = step.model.outputs_at(context) if step.model else None
    values, finished = trainer.step(context.site, step, model)
    return Outflow(torch.from_numpy(graph.outer.T @ values), unfinished=not finished)


class GraphTrainer(SoftLabelTrainer):
    """A trainer that propagates values over a graph, also across sites.

    Attributes:
        stages: What it propagates across sites.
    """

    infers_labels = True
    crosses_sites = True
    needs_labels = False
    tasks = (relay,)
    stages: ClassVar[tuple[Stage, ...]]

    @abstractmethod
    def step(self, site: Site, step: Step, model: ModelOutputs | None) -> tuple[NDArray[Any], bool]:
        """Make one step at a site.

        Returns:
            The n × C values that its nodes pass to neighbours elsewhere, and whether it is done.
        """

    @classmethod
    @override
    def propagate(cls, federation: Federation, model: SharedModel | None) -> None:
        """Relay steps until all sites are done, or an exchange falls short of the quorum."""
        boundary = max(site.boundary for site in federation.sites.values())
        step = Step("scores" if model else "labels", boundary, model=model)
        if not boundary or step.stage not in cls.stages:
            return
        while True:
            outflow = federation.sum(relay, step)
            if outflow is None or not outflow.total.unfinished:
                return
            totals = outflow.total.totals.float()
            step = replace(step, number=step.number + 1, model=None, totals=totals)
