"""From a pool and each site's rows to what the sites hold, and the scorer that knows better."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedsift.config.registry import STRATEGIES
from fedsift.config.schema import Config
from fedsift.data.evidence import Evidence, Labels, single_labels
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Indices
from fedsift.errors import InputError
from fedsift.models.card import ModelCard
from fedsift.seeds import generator
from fedsift.sim.graphs import site_graphs
from fedsift.sim.noise import site_rates, spoil
from fedsift.sim.pool import Pool, PoolGraph
from fedsift.sim.references import cleaned, pooled
from fedsift.sim.scoring import Scorer, Truth

MAX_BOUNDARY_VALUES = 2**25


@dataclass(frozen=True)
class Population:
    sites: dict[str, SiteData]
    truths: dict[str, Truth]
    test_nodes: dict[str, Labels]

    def scorer(self, pool: Pool, card: ModelCard, config: Config) -> Scorer:
        tested = pool.test_features, pool.test_labels
        return Scorer(card, config.device, *tested, self.truths, self.test_nodes, config.precision)


def populate(
    pool: Pool,
    members: dict[str, Indices],
    everyone: Sequence[str],
    config: Config,
    notes: list[str],
) -> Population:
    """``members`` are the rows of ``everyone``, or of one deployed site among them."""
    evidence = _spoiled(pool, members, everyone, config)
    # Labels that were spoiled on purpose are scored against what they were before.
    spoiled = pool.truth is None and config.noise.kind != "none"
    known = single_labels(pool.evidence) if spoiled else pool.truth
    reference = STRATEGIES[config.strategy.name].reference
    if reference == "clean":
        evidence = cleaned(pool.evidence, known, notes)
    elif reference == "pooled":
        members = pooled(members, notes)

    sites = {name: site_data(name, rows, pool, evidence) for name, rows in members.items()}
    if pool.graph:
        sites = _with_graphs(sites, members, pool.graph, config, notes)
    truths = {
        n: Truth.of(sites[n], known[rows]) for n, rows in members.items() if known is not None
    }
    test_nodes = {n: pool.graph.test_labels[rows] for n, rows in members.items() if pool.graph}
    return Population(sites, truths, test_nodes)


def _spoiled(
    pool: Pool, members: dict[str, Indices], everyone: Sequence[str], config: Config
) -> Evidence:
    """Return the evidence of all rows, after each site's noise. Decided labels are spared."""
    drawn = site_rates(config.noise, len(everyone), generator(config.seed, "noise rates"))
    rates = dict(zip(everyone, drawn, strict=True))
    evidence = pool.evidence.copy()
    for name, rows in members.items():
        rate, features = rates[name], pool.features[rows]
        evidence[rows] = spoil(config.noise, rate, evidence[rows], features, config.seed, name)
    if pool.fixed is not None:
        evidence[pool.fixed] = pool.evidence[pool.fixed]
    return evidence


def site_data(name: str, rows: Indices, pool: Pool, evidence: Evidence) -> SiteData:
    return SiteData(
        name,
        pool.features[rows],
        evidence[rows],
        pool.rows[rows],
        files=None if pool.files is None else pool.files[rows],
        fixed=None if pool.fixed is None else pool.fixed[rows],
        held=int((rows >= pool.trained).sum()),
        sheet=pool.cells.sheet(rows) if pool.cells else None,
    )


def _with_graphs(
    sites: dict[str, SiteData],
    members: dict[str, Indices],
    graph: PoolGraph,
    config: Config,
    notes: list[str],
) -> dict[str, SiteData]:
    honour = config.sites.crossing == "honour"
    parts = site_graphs(graph.edges, list(members.values()), honour)
    if crossing := (graph.edges.nnz - sum(part.inner.nnz for part in parts)) // 2:
        fate = "honoured" if honour else "dropped; sites.crossing=honour would use them"
        notes.append(f"{crossing:,} of {graph.edges.nnz // 2:,} edges cross sites and are {fate}.")
    values = parts[0].slots.shape[1] * next(iter(sites.values())).evidence.shape[1]
    if values > MAX_BOUNDARY_VALUES:
        raise InputError(
            f"sites.crossing=honour: boundary nodes × classes is {values:,}; "
            f"the limit is {MAX_BOUNDARY_VALUES:,}."
        )
    return {
        name: replace(site, graph=part, stopping=graph.stopping[members[name]])
        for (name, site), part in zip(sites.items(), parts, strict=True)
    }
