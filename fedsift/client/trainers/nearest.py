"""The graph of a site's nearest rows, for trainers that are given none."""

import numpy as np
from numpy.typing import NDArray

from fedsift.core.errors import InputError
from fedsift.core.site import Site
from fedsift.data.graph import Adjacency
from fedsift.methods.neighbours import neighbour_graph

MAX_ROWS = 200_000  # the search compares every pair


def check_size(rows: dict[str, int]) -> None:
    if (most := max(rows.values())) > MAX_ROWS:
        raise InputError(
            f"{max(rows, key=rows.__getitem__)} has {most:,} rows; nearest neighbours are sought "
            f"among at most {MAX_ROWS:,}. Set data.limit, or trainer.name=ce."
        )


def nearest_graph(site: Site, neighbours: int, among: NDArray[np.bool_] | None = None) -> Adjacency:
    """Return the graph over the site's rows, or over some of them."""
    chosen = slice(None) if among is None else among
    return site.cached("nearest", lambda: neighbour_graph(site.flat_rows()[chosen], neighbours))
