"""Build the simulated sites from a config."""

from dataclasses import dataclass, replace

import numpy as np

from fedsift.config.schema import Config
from fedsift.data.arrays import Indices
from fedsift.data.evidence import NO_LABEL, is_informative, single_labels
from fedsift.data.labels import in_order
from fedsift.data.site_data import SiteData
from fedsift.errors import InputError, some
from fedsift.models.card import ModelCard
from fedsift.models.device import choose_device
from fedsift.models.network import Architecture
from fedsift.registry import STRATEGIES
from fedsift.seeds import generator
from fedsift.sim.graphs import rewire, share_between, site_graphs
from fedsift.sim.loading import load_pool
from fedsift.sim.noise import site_rates, spoil
from fedsift.sim.partitions import partition
from fedsift.sim.pool import Pool, PoolGraph
from fedsift.sim.scoring import Scorer, Truth
from fedsift.sim.suiting import suited

MAX_BOUNDARY_VALUES = 2**25


@dataclass(frozen=True)
class Simulation:
    config: Config
    card: ModelCard
    sites: dict[str, SiteData]  # those that hold rows
    scorer: Scorer  # alone in holding true labels
    notes: list[str]


def simulate(config: Config) -> Simulation:
    """Load, share out and spoil the data. Bad input is refused here, before anything starts."""
    config = config.model_copy(update={"device": choose_device(config.device)})
    notes: list[str] = []
    pool = _rewired(load_pool(config.data, config.seed, notes), config, notes)

    members = _members(pool, config)
    if empty := [name for name, rows in members.items() if not len(rows)]:
        notes.append(f"Skipped, as they hold no rows: {', '.join(empty)}.")
    members = {name: rows for name, rows in members.items() if len(rows)}
    rates = site_rates(config.noise, len(members), generator(config.seed, "noise rates"))
    sites = {}
    for (name, rows), rate in zip(members.items(), rates, strict=True):
        features = pool.features[rows]
        evidence = spoil(config.noise, rate, pool.evidence[rows], features, config.seed, name)
        files = None if pool.files is None else pool.files[rows]
        sites[name] = SiteData(name, features, evidence, pool.rows[rows], files)
    if pool.graph:
        sites = _with_graphs(sites, members, pool.graph, config, notes)
    _check_labels(list(sites.values()), pool, notes)
    config = suited(config, pool, sites, notes)

    # Labels that were spoiled on purpose are scored against what they were before.
    spoiled = pool.truth is None and config.noise.kind != "none"
    known = single_labels(pool.evidence) if spoiled else pool.truth
    truths = {
        n: Truth.of(sites[n], known[rows]) for n, rows in members.items() if known is not None
    }
    test_nodes = {n: pool.graph.test_labels[rows] for n, rows in members.items() if pool.graph}
    card = ModelCard(
        architecture=Architecture(
            **config.model.model_dump(exclude={"weights"}),
            shape=pool.features.shape[1:],
            head=STRATEGIES[config.strategy.name].head,
            classes=len(pool.classes),
        ),
        classes=pool.classes,
        encoder=pool.encoder,
    )
    scorer = Scorer(card, config.device, pool.test_features, pool.test_labels, truths, test_nodes)
    return Simulation(config, card, sites, scorer, notes)


def _rewired(pool: Pool, config: Config, notes: list[str]) -> Pool:
    if not (pool.graph and config.noise.edges):
        return pool
    edges = rewire(
        pool.graph.edges, pool.strata, config.noise.edges, generator(config.seed, "edges")
    )
    before, after = (share_between(graph, pool.strata) for graph in (pool.graph.edges, edges))
    notes.append(f"Rewiring took the edges between classes from {before:.1%} to {after:.1%}.")
    return replace(pool, graph=replace(pool.graph, edges=edges))


def _members(pool: Pool, config: Config) -> dict[str, Indices]:
    """Return the rows of each site."""
    if pool.sites is None:
        assert config.sites.count
        digits = len(str(config.sites.count - 1))
        names = [f"site-{number:0{digits}}" for number in range(config.sites.count)]
        edges = pool.graph and pool.graph.edges
        owners = partition(pool.strata, config.sites, generator(config.seed, "partition"), edges)
    else:
        names = in_order(set(pool.sites.tolist()))
        places = {name: place for place, name in enumerate(names)}
        owners = np.array([places[name] for name in pool.sites.tolist()])
    ends = np.bincount(owners, minlength=len(names)).cumsum()
    return dict(zip(names, np.split(owners.argsort(kind="stable"), ends[:-1]), strict=True))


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


def _check_labels(sites: list[SiteData], pool: Pool, notes: list[str]) -> None:
    evidence = np.concatenate([site.training_evidence() for site in sites])
    informative = is_informative(evidence)
    if not informative.any():
        raise InputError("No training row has a label. Lower noise.rate or raise data.limit.")
    if unlabelled := int((~is_informative(pool.evidence)).sum()):
        notes.append(f"{unlabelled:,} training rows have no label; the audit suggests one.")
    counts = evidence[informative].sum(0)
    for rows, words in enumerate(["no training row", "only one training row"]):
        if rare := [repr(pool.classes[j]) for j in np.flatnonzero(counts == rows)]:
            notes.append(f"Classes with {words}: {some(rare)}.")
    tested = pool.graph.test_labels if pool.graph else pool.test_labels
    if (tested == NO_LABEL).all():
        notes.append("There are no test rows, so accuracy is not measured.")
