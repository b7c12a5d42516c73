"""Propagation along the edges that cross sites, when ``sites.crossing`` is ``honour``.

Propagation is linear, so a node needs only the weighted sum of its neighbours' values. In each
exchange, a site adds what its nodes offer to one row for each of their neighbours elsewhere. The
server returns the totals, from which each site reads the inflow to its own nodes.

The stage is "labels" before training, and "scores" when the final model predicts.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

import torch

from fedsift.config.registry import TRAINERS
from fedsift.messages.courier import Courier
from fedsift.messages.records import Answer, Request

if TYPE_CHECKING:
    from fedsift.client.site import Site
    from fedsift.strategies.base import Role


def relay(courier: Courier, stage: str, carrier: Request, classes: int) -> None:
    """Exchange until every site has ended. ``carrier`` brings the model, if the stage needs it."""
    boundary = max(member.boundary for member in courier.members.values())
    stages = {s for member in courier.members.values() for s in TRAINERS[member.trainer].relays}
    if not boundary or stage not in stages:
        return
    request = replace(carrier, task="relay", expects={"boundary": [boundary, classes]})
    request = replace(request, tells=["ended"])
    for step in count():
        options = request.options | {"stage": stage, "step": step}
        reply = courier.exchange(replace(request, options=options))
        if all(figures["ended"] for figures in reply.figures.values()):
            return
        request = replace(request, arrays={"boundary": reply.sums["boundary"].float()})


def relay_step(site: Site, role: Role) -> Answer:
    assert site.graph
    totals = role.request.arrays.get("boundary")
    inflow = None if totals is None else site.graph.slots @ totals.numpy()
    offered, ended = site.trainer.relay(site, role, inflow)
    return Answer({"boundary": torch.from_numpy(site.graph.outer.T @ offered)}, {"ended": ended})
