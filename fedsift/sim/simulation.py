"""Build the simulated sites from a config."""

from dataclasses import dataclass, replace

import numpy as np

from fedsift.config.schema import Config
from fedsift.data.evidence import NO_LABEL, Evidence, is_informative, single_labels
from fedsift.data.reading import Frames
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Indices
from fedsift.data.traits import Member, Traits
from fedsift.errors import InputError, some
from fedsift.models.card import ModelCard
from fedsift.models.device import choose_device
from fedsift.models.frozen import Frozen, Progress
from fedsift.models.network import Architecture
from fedsift.registry import STRATEGIES
from fedsift.seeds import generator
from fedsift.sim.encoding import encoded
from fedsift.sim.graphs import rewire, share_between, site_graphs
from fedsift.sim.loading import load_pool
from fedsift.sim.members import members_of, with_sites
from fedsift.sim.noise import site_rates, spoil
from fedsift.sim.pool import Pool, PoolGraph
from fedsift.sim.references import cleaned, pooled
from fedsift.sim.scoring import Scorer, Truth
from fedsift.sim.suiting import check_room, suited
from fedsift.strategies.choice import trainer_for

MAX_BOUNDARY_VALUES = 2**25


@dataclass(frozen=True)
class Simulation:
    config: Config
    card: ModelCard
    sites: dict[str, SiteData]  # those that hold rows
    members: dict[str, Member]
    scorer: Scorer  # alone in holding true labels
    notes: list[str]


def simulate(
    config: Config, frames: Frames | None = None, progress: Progress = lambda done, total: None
) -> Simulation:
    """Load, share out and spoil the data. Bad input is refused here, before anything starts."""
    config = config.model_copy(update={"device": choose_device(config.device)})
    frozen = Frozen(config.model.backbone, config.device) if config.model.backbone else None
    notes: list[str] = []
    pool = _rewired(load_pool(config, frames, notes), config, notes)
    config = with_sites(config, pool, notes)
    members = members_of(pool, config, notes)
    pool = encoded(pool, members, config, frozen, progress, notes)

    evidence = _spoiled(pool, members, config)
    # Labels that were spoiled on purpose are scored against what they were before.
    spoiled = pool.truth is None and config.noise.kind != "none"
    known = single_labels(pool.evidence) if spoiled else pool.truth
    reference = STRATEGIES[config.strategy.name].reference
    if reference == "clean":
        evidence = cleaned(pool.evidence, known, notes)
    elif reference == "pooled":
        members = pooled(members, notes)

    sites = {name: _site(name, rows, pool, evidence) for name, rows in members.items()}
    if pool.graph:
        sites = _with_graphs(sites, members, pool.graph, config, notes)
    training = {name: site.training() for name, site in sites.items()}
    _check_labels(list(training.values()), pool, notes)
    told = {
        name: Member.of(site, trainer_for(config, training[name])) for name, site in sites.items()
    }
    traits = Traits(pool.features.shape[1:], pool.graph is not None, pool.mirrors, told)
    config = suited(config, traits, pool.settings, notes)

    truths = {
        n: Truth.of(sites[n], known[rows]) for n, rows in members.items() if known is not None
    }
    test_nodes = {n: pool.graph.test_labels[rows] for n, rows in members.items() if pool.graph}
    card = _card(pool, config, frozen)
    check_room(config, card.architecture, len(sites))
    scorer = Scorer(card, config.device, pool.test_features, pool.test_labels, truths, test_nodes)
    return Simulation(config, card, sites, told, scorer, notes)


def _rewired(pool: Pool, config: Config, notes: list[str]) -> Pool:
    if not (pool.graph and config.noise.edges):
        return pool
    edges = rewire(
        pool.graph.edges, pool.strata, config.noise.edges, generator(config.seed, "edges")
    )
    before, after = (share_between(graph, pool.strata) for graph in (pool.graph.edges, edges))
    notes.append(f"Rewiring took the edges between classes from {before:.1%} to {after:.1%}.")
    return replace(pool, graph=replace(pool.graph, edges=edges))


def _spoiled(pool: Pool, members: dict[str, Indices], config: Config) -> Evidence:
    """Return the evidence of all rows, after each site's noise. Decided labels are spared."""
    rates = site_rates(config.noise, len(members), generator(config.seed, "noise rates"))
    evidence = pool.evidence.copy()
    for (name, rows), rate in zip(members.items(), rates, strict=True):
        features = pool.features[rows]
        evidence[rows] = spoil(config.noise, rate, evidence[rows], features, config.seed, name)
    if pool.fixed is not None:
        evidence[pool.fixed] = pool.evidence[pool.fixed]
    return evidence


def _site(name: str, rows: Indices, pool: Pool, evidence: Evidence) -> SiteData:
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


def _card(pool: Pool, config: Config, frozen: Frozen | None) -> ModelCard:
    return ModelCard(
        architecture=Architecture(
            **config.model.model_dump(exclude={"weights", "backbone", "resolution"}),
            shape=pool.features.shape[1:],
            head=STRATEGIES[config.strategy.name].head,
            classes=len(pool.classes),
        ),
        classes=pool.classes,
        encoder=pool.encoder,
        backbone=frozen.card if frozen else None,
        layout=pool.cells.table.columns if pool.cells else [],
        unused=list(pool.cells.roles.values()) if pool.cells else [],
        graph=pool.graph is not None,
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


def _check_labels(sites: list[SiteData], pool: Pool, notes: list[str]) -> None:
    evidence = np.concatenate([site.training_evidence() for site in sites])
    informative = is_informative(evidence)
    if not informative.any():
        raise InputError("No training row has a label. Lower noise.rate or raise data.limit.")
    if unlabelled := int((~is_informative(pool.evidence[: pool.trained])).sum()):
        notes.append(f"{unlabelled:,} training rows have no label; the audit suggests one.")
    counts = evidence[informative].sum(0)
    for rows, words in enumerate(["no training row", "only one training row"]):
        if rare := [repr(pool.classes[j]) for j in np.flatnonzero(counts == rows)]:
            notes.append(f"Classes with {words}: {some(rare)}.")
    tested = pool.graph.test_labels if pool.graph else pool.test_labels
    if (tested == NO_LABEL).all():
        notes.append("There are no test rows, so accuracy is not measured.")
