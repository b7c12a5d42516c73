"""Propagation along the edges that cross sites, when ``sites.crossing`` is ``honour``.

Propagation is linear, so a node needs only the weighted sum of its neighbours' values. In each
exchange, a site adds what its nodes offer to one row for each of their neighbours elsewhere. The
server returns the totals, from which each site reads the inflow to its own nodes.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import StrictBool
from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.client.trainers.losses import SoftLabelTrainer
from fedsift.client.training import AnyModel, SharedModel
from fedsift.core.federation import Federation
from fedsift.core.site import Site, SiteGraph
from fedsift.core.task import Shape, task
from fedsift.core.tensors import Array
from fedsift.core.trainer import ModelOutputs

Stage = Literal["labels", "scores"]  # before training, and when the final model predicts


@dataclass(frozen=True)
class Step:
    stage: Stage
    boundary: int  # the nodes with an edge to another site
    number: int = 0
    model: AnyModel | None = None  # in the first step on scores
    totals: Tensor | None = None  # of the step before

    def inflow(self, graph: SiteGraph) -> Array | None:
        """Return what each of a site's nodes gets from its neighbours elsewhere."""
        return None if self.totals is None else graph.slots @ self.totals.numpy()


@dataclass(frozen=True)
class Outflow:
    """For each node on the boundary, C sums over its neighbours here; whether the walk goes on."""

    totals: Annotated[Tensor, Shape("boundary", "classes")]
    unfinished: StrictBool


@task
def relay(context: TaskContext, step: Step) -> Outflow:
    trainer, graph = context.trainer, context.site.graph
    assert isinstance(trainer, GraphTrainer)
    assert graph
    model = step.model.outputs_at(context) if step.model else None
    offered, ended = trainer.step(context.site, step, model)
    return Outflow(torch.from_numpy(graph.outer.T @ offered), not ended)


class GraphTrainer(SoftLabelTrainer):
    infers_labels = crosses_sites = True
    needs_labels = False
    tasks = (relay,)
    stages: ClassVar[tuple[Stage, ...]]

    @abstractmethod
    def step(self, site: Site, step: Step, model: ModelOutputs | None) -> tuple[Array, bool]:
        """Return the n × C values for the neighbours at other sites, and whether it has ended."""

    @classmethod
    def propagate(cls, federation: Federation, model: SharedModel | None) -> None:
        boundary = max(site.boundary for site in federation.sites.values())
        step = Step("scores" if model else "labels", boundary, model=model)
        if boundary and step.stage in cls.stages:
            while (summed := federation.sum(relay, step)) and summed.total.unfinished:
                totals = summed.total.totals.float()
                step = replace(step, number=step.number + 1, model=None, totals=totals)
