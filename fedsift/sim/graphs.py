"""Add noise to a graph's structure, and cut it into the parts that sites hold."""

import numpy as np
from scipy import sparse

from fedsift.core.arrays import Indices
from fedsift.core.evidence import Labels
from fedsift.core.site import SiteGraph
from fedsift.data.graph import Adjacency, undirected


def rewire(graph: Adjacency, labels: Labels, share: float, rng: np.random.Generator) -> Adjacency:
    """Move one end of a share of the edges to a random node of another class than the other end."""
    edges = sparse.triu(graph).tocoo()
    swap = rng.random(edges.nnz) < 0.5
    fixed_ends = np.where(swap, edges.row, edges.col)
    moving_ends = np.where(swap, edges.col, edges.row)

    # With the nodes sorted by class, find the span of each fixed end's class.
    nodes_by_class = labels.argsort(kind="stable")
    sorted_labels = labels[nodes_by_class]
    class_starts = np.searchsorted(sorted_labels, labels[fixed_ends], "left")
    class_ends = np.searchsorted(sorted_labels, labels[fixed_ends], "right")
    outsider_counts = len(labels) - (class_ends - class_starts)

    chosen = rng.permutation(edges.nnz)[: round(share * edges.nnz)]
    chosen = chosen[outsider_counts[chosen] > 0]
    # Counting on from the end of a class, and wrapping around, passes every node outside it.
    steps = rng.integers(outsider_counts[chosen])
    moving_ends[chosen] = nodes_by_class[(class_ends[chosen] + steps) % len(labels)]
    return undirected(fixed_ends, moving_ends, edges.data, len(labels), "noise.edges")


def share_between(graph: Adjacency, groups: Indices) -> float:
    """Return the share of the edges whose ends are in different groups."""
    edges = graph.tocoo()
    return float((groups[edges.row] != groups[edges.col]).sum() / max(1, edges.nnz))


def site_graphs(graph: Adjacency, site_rows: list[Indices], honour: bool) -> list[SiteGraph]:
    """Cut a graph into each site's part.

    Args:
        graph: The edges between all nodes.
        site_rows: Each site's nodes, in the site's order.
        honour: Whether to keep the edges that cross sites. Otherwise they are dropped.
    """
    node_count = graph.shape[0]
    owners = np.zeros(node_count, np.int32)
    places = np.zeros(node_count, np.int32)  # each node's number at its site
    for site, nodes in enumerate(site_rows):
        owners[nodes] = site
        places[nodes] = np.arange(len(nodes))

    on_boundary = np.zeros(node_count, bool)
    if honour:
        edges = graph.tocoo()
        is_crossing = owners[edges.row] != owners[edges.col]
        on_boundary[edges.row[is_crossing]] = True
    slots = on_boundary.cumsum(dtype=np.int32) - 1  # each boundary node's number among them all
    boundary_size = int(on_boundary.sum())

    parts = []
    for site, nodes in enumerate(site_rows):
        edges = graph[nodes].tocoo()
        is_inside = owners[edges.col] == site
        inner_ends = edges.row[is_inside], places[edges.col[is_inside]]
        inner = Adjacency((edges.data[is_inside], inner_ends), shape=(len(nodes), len(nodes)))

        to_boundary = len(nodes), boundary_size
        is_crossing = ~is_inside & honour
        outer_ends = edges.row[is_crossing], slots[edges.col[is_crossing]]
        outer = Adjacency((edges.data[is_crossing], outer_ends), shape=to_boundary)

        boundary_places = np.flatnonzero(on_boundary[nodes])
        ones = np.ones(len(boundary_places), np.float32)
        slot_entries = boundary_places, slots[nodes[boundary_places]]
        parts.append(SiteGraph(inner, outer, Adjacency((ones, slot_entries), shape=to_boundary)))
    return parts
