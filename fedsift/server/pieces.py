"""Agree on the pieces into which the model ``piecewise`` cuts each number."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from fedsift.client.dataset import DataContext
from fedsift.core.arrays import FloatArray
from fedsift.core.federation import Federation
from fedsift.core.result_fields import Shape
from fedsift.core.stats import DatasetInfo
from fedsift.core.task import task
from fedsift.data.dataset import DataSchema
from fedsift.methods import quantiles
from fedsift.models.networks.heads import Pieces
from fedsift.privacy import hiding

_MAX_PIECES_PER_COLUMN = 16
_MAX_PIECES = 1024  # of all columns together

_MIN_CELLS = 4  # of one column's histogram
_MAX_CELLS = 64
_ROWS_PER_CELL = 8


@dataclass(frozen=True)
class HistogramRequest:
    """A request for a histogram of each numeric feature.

    Attributes:
        agreed: The schema by which the rows are encoded.
        places: The positions of the numeric features in an encoded row.
        edges: columns × (cells + 1), the edges of each histogram's cells.
        jitter: The standard deviation of the noise that the site adds to each count.
    """

    agreed: DataSchema
    places: list[int]
    edges: FloatArray
    jitter: float

    @property
    def columns(self) -> int:
        """The number of histograms."""
        return len(self.places)

    @property
    def cells(self) -> int:
        """The number of cells in each histogram."""
        return int(self.edges.shape[1]) - 1


@dataclass(frozen=True)
class Histograms:
    """For each number by itself, its rows in up to 64 ranges, with jitter."""

    counts: Annotated[Tensor, Shape("columns", "cells")]


@task
def histograms(context: DataContext, request: HistogramRequest) -> Histograms:
    """Count the site's training rows in each histogram's cells, and add jitter."""
    site = context.site_data(request.agreed)
    training_count = len(site.without_held())
    values = site.features[:training_count, request.places]
    counts = quantiles.histograms(values, request.edges)
    rng = hiding.private_generator("histograms", values, request.edges)
    jittered = counts + request.jitter * rng.normal(size=counts.shape)
    return Histograms(torch.from_numpy(jittered))


def agree_on_pieces(sites: Federation | None, schema: DataSchema, info: DatasetInfo) -> Pieces:
    """Choose the knots at which each numeric feature is cut, near its quantiles over all sites.

    Each piece is one more input, so there are only as many as the sites' rows can hide.

    Args:
        sites: The sites to ask for histograms. With None, each feature is taken to be normal.
        schema: How the rows are encoded.
        info: The sites' sizes, and which features are numeric.
    """
    places = list(info.numbers or ())
    if not places:
        return Pieces()
    anonymity_set = hiding.anonymity_set_size(list(info.rows.values()))
    spare_inputs = min(anonymity_set / 2 - math.prod(info.shape), _MAX_PIECES)
    piece_count = min(int(spare_inputs / len(places)), _MAX_PIECES_PER_COLUMN)
    if piece_count < 2:
        return Pieces()

    if sites:
        cell_count = min(max(int(anonymity_set / _ROWS_PER_CELL), _MIN_CELLS), _MAX_CELLS)
        jitter = len(info.sites) ** -0.5 / 2  # so that the sum over all sites has a deviation of ½
        first_edges = quantiles.first_edges(len(places), cell_count)
        request = HistogramRequest(schema, places, first_edges, jitter)
        by_column = _knots_from_histograms(sites, request, piece_count)
    else:
        by_column = [quantiles.normal_knots(piece_count)] * len(places)
    knots, means = zip(*by_column, strict=True)
    return Pieces(places, np.round(knots, 6).tolist(), np.round(means, 6).tolist())


def _knots_from_histograms(
    sites: Federation, request: HistogramRequest, piece_count: int
) -> list[tuple[FloatArray, FloatArray]]:
    """Return `quantiles.knots` for each column. A first histogram places the cells of a second."""
    coarse_counts = _sum_histograms(sites, request)
    edges = np.array(list(map(quantiles.refine_edges, request.edges, coarse_counts)))
    counts = _sum_histograms(sites, replace(request, edges=edges))
    return [
        quantiles.knots(column_edges, column_counts, piece_count)
        for column_edges, column_counts in zip(edges, counts, strict=True)
    ]


def _sum_histograms(sites: Federation, request: HistogramRequest) -> FloatArray:
    summed = sites.sum(histograms, request)
    if not summed:
        sites.fail("start")
    return summed.total.counts.numpy()
