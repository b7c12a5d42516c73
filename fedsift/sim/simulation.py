"""Build the simulated sites from a config."""

from dataclasses import dataclass, replace

import numpy as np

from fedsift.config.schema import Config
from fedsift.data.evidence import NO_LABEL, is_informative
from fedsift.data.reading import Frames
from fedsift.data.site_data import SiteData
from fedsift.data.traits import Member, Traits
from fedsift.errors import InputError, some
from fedsift.models.card import ModelCard
from fedsift.models.device import choose_device
from fedsift.models.frozen import Frozen, Progress
from fedsift.seeds import generator
from fedsift.sim.encoding import encoded, simulated_encoder, through_frozen
from fedsift.sim.graphs import rewire, share_between
from fedsift.sim.loading import load_pool
from fedsift.sim.members import members_of, with_sites
from fedsift.sim.pool import Pool
from fedsift.sim.public import public_terms
from fedsift.sim.scoring import Scorer
from fedsift.sim.sites import populate
from fedsift.sim.suiting import model_card, suited, told
from fedsift.strategies.choice import trainer_for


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
    if config.data.is_deployed():
        raise InputError("These settings are a deployment's, whose data is at its sites.")
    config = config.model_copy(update={"device": choose_device(config.device)})
    frozen = Frozen.of(config, config.device)
    notes: list[str] = []
    public, typical = public_terms(config, frozen, notes) if config.privacy.public else (None, None)
    pool = _rewired(load_pool(config, frames, notes, public), config, notes)
    config = with_sites(config, pool, notes)
    rows = members_of(pool, config, notes)
    encoder = (public and public.encoder) or simulated_encoder(pool, rows, frozen, notes)
    pool = encoded(pool, rows, through_frozen(encoder, frozen, config), frozen, progress)

    population = populate(pool, rows, list(rows), config, notes)
    sites = population.sites
    _check_labels([site.training() for site in sites.values()], pool, notes)
    members = {
        name: (typical or Member.of(site, "")).model_copy(
            update={"trainer": trainer_for(config, site)}
        )
        for name, site in sites.items()
    }
    traits = Traits(pool.features.shape[1:], pool.graph is not None, pool.mirrors, members)
    config = suited(config, traits, pool.settings, notes)
    card = model_card(config, traits, pool.agreed(), frozen)
    scorer = population.scorer(pool, card, config)
    return Simulation(config, card, sites, told(config, members), scorer, notes)


def _rewired(pool: Pool, config: Config, notes: list[str]) -> Pool:
    if not (pool.graph and config.noise.edges):
        return pool
    edges = rewire(
        pool.graph.edges, pool.strata, config.noise.edges, generator(config.seed, "edges")
    )
    before, after = (share_between(graph, pool.strata) for graph in (pool.graph.edges, edges))
    notes.append(f"Rewiring took the edges between classes from {before:.1%} to {after:.1%}.")
    return replace(pool, graph=replace(pool.graph, edges=edges))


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
