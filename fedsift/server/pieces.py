"""Agree on the pieces into which the model `piecewise` cuts each number."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from fedsift.client.dataset import DataContext
from fedsift.core.arrays import FloatArray
from fedsift.core.federation import Federation
from fedsift.core.stats import DatasetInfo
from fedsift.core.task import Shape, task
from fedsift.data.dataset import DataSchema
from fedsift.methods import quantiles
from fedsift.models.networks.heads import Pieces
from fedsift.privacy import hiding

_MOST_PIECES, _MOST_IN_ALL = 16, 1024
_MOST_CELLS, _ROWS_A_CELL = 64, 8


@dataclass(frozen=True)
class Cells:
    agreed: DataSchema
    places: list[int]  # of the features
    edges: FloatArray  # places × (cells + 1)
    jitter: float

    @property
    def columns(self) -> int:
        return len(self.places)

    @property
    def cells(self) -> int:
        return int(self.edges.shape[1]) - 1


@dataclass(frozen=True)
class Histograms:
    """For each number by itself, its rows in up to 64 ranges, with jitter."""

    counts: Annotated[Tensor, Shape("columns", "cells")]


@task
def histograms(context: DataContext, request: Cells) -> Histograms:
    site = context.dataset.given(request.agreed).sites[context.site]
    values = site.features[: len(site.without_held()), request.places]
    counts = quantiles.histograms(values, request.edges)
    rng = hiding.private_generator("histograms", values, request.edges)
    return Histograms(torch.from_numpy(counts + request.jitter * rng.normal(size=counts.shape)))


def agree_on_pieces(sites: Federation | None, schema: DataSchema, info: DatasetInfo) -> Pieces:
    """There are no more than the rows can hide. Without ``sites``, numbers count as normal."""
    hidden, places = hiding.hidden_rows([*info.rows.values()]), list(info.numbers or ())
    room = min(hidden / 2 - math.prod(info.shape), _MOST_IN_ALL)
    if not places or (count := min(int(room / len(places)), _MOST_PIECES)) < 2:
        return Pieces()
    found = [quantiles.normal_knots(count)] * len(places)
    if sites:
        cells, jitter = (
            min(max(int(hidden / _ROWS_A_CELL), 4), _MOST_CELLS),
            len(info.sites) ** -0.5,
        )

        def counted(edges: FloatArray) -> FloatArray:
            summed = sites.sum(histograms, Cells(schema, places, edges, jitter / 2))
            return (summed or sites.fail("start")).total.counts.numpy()

        edges = quantiles.first_edges(len(places), cells)
        edges = np.array([*map(quantiles.refine_edges, edges, counted(edges))])
        found = [quantiles.knots(*own, count) for own in zip(edges, counted(edges), strict=True)]
    knots, means = (np.round(part, 6).tolist() for part in zip(*found, strict=True))
    return Pieces(places, knots, means)
