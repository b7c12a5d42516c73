"""Add noise to a graph's structure, and cut it into the parts that sites hold."""

import numpy as np
from scipy import sparse

from fedsift.core.evidence import Labels
from fedsift.core.site import SiteGraph
from fedsift.data.graph import Adjacency, undirected
from fedsift.data.tables import Indices


def rewire(graph: Adjacency, labels: Labels, share: float, rng: np.random.Generator) -> Adjacency:
    """Move one end of a share of the edges to a random node of another class than the other end."""
    edges = sparse.triu(graph).tocoo()
    swap = rng.random(edges.nnz) < 0.5
    kept, moved = np.where(swap, edges.row, edges.col), np.where(swap, edges.col, edges.row)
    by_class = labels.argsort(kind="stable")
    starts, ends = (np.searchsorted(labels[by_class], labels[kept], s) for s in ("left", "right"))
    others = len(labels) - (ends - starts)
    chosen = rng.permutation(edges.nnz)[: round(share * edges.nnz)]
    chosen = chosen[others[chosen] > 0]
    # Counting on from the end of a class, round to its start, passes every other node.
    moved[chosen] = by_class[(ends[chosen] + rng.integers(others[chosen])) % len(labels)]
    return undirected(kept, moved, edges.data, len(labels), "noise.edges")


def share_between(graph: Adjacency, groups: Indices) -> float:
    """Return the share of the edges whose ends are in different groups."""
    edges = graph.tocoo()
    return float((groups[edges.row] != groups[edges.col]).sum() / max(1, edges.nnz))


def site_graphs(graph: Adjacency, site_rows: list[Indices], honour: bool) -> list[SiteGraph]:
    """Return each site's part. ``site_rows`` has each site's nodes, in its own order."""
    owners, places = np.zeros((2, graph.shape[0]), np.int32)
    for site, nodes in enumerate(site_rows):
        owners[nodes], places[nodes] = site, np.arange(len(nodes))
    on_boundary = np.zeros(len(owners), bool)
    if honour:
        edges = graph.tocoo()
        on_boundary[edges.row[owners[edges.row] != owners[edges.col]]] = True
    slots, boundary = on_boundary.cumsum(dtype=np.int32) - 1, int(on_boundary.sum())

    parts = []
    for site, nodes in enumerate(site_rows):
        edges, count = graph[nodes].tocoo(), len(nodes)
        inside = owners[edges.col] == site
        crossing, own = ~inside & honour, np.flatnonzero(on_boundary[nodes])
        inner = edges.data[inside], (edges.row[inside], places[edges.col[inside]])
        outer = edges.data[crossing], (edges.row[crossing], slots[edges.col[crossing]])
        marks = np.ones(len(own), np.float32), (own, slots[nodes[own]])
        wide = (Adjacency(each, shape=(count, boundary)) for each in (outer, marks))
        parts.append(SiteGraph(Adjacency(inner, shape=(count, count)), *wide))
    return parts
