"""The server's side of a deployed run: open it, or take it up again, as a `Job`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
from flwr.serverapp import Grid
from typing_extensions import override

from fedsift.config.pairs import possible_trainers
from fedsift.config.schema import Config
from fedsift.core.errors import InputError, RunError, some
from fedsift.core.federation import Federation
from fedsift.core.notes import add_notes, collect_notes
from fedsift.core.stats import SiteStats
from fedsift.data.columns.comparison import new_row_notes
from fedsift.data.columns.encoders import MatrixEncoder, TableEncoder
from fedsift.data.dataset import DataSchema
from fedsift.data.digests import data_digests
from fedsift.data.labels.coding import in_order
from fedsift.data.pipeline import read_test, scorable_rows
from fedsift.deploy.run.decisions import check_decisions
from fedsift.deploy.run.handover import hand_over
from fedsift.deploy.run.protocol import REFUSED, Joining, RunSpec, join
from fedsift.deploy.run.scoring import DeployedScorer
from fedsift.evaluation.scoring import Scorer
from fedsift.models.device import with_local_device
from fedsift.models.inference.frozen import FrozenEncoder
from fedsift.models.inference.site_offsets import sites_of_rows
from fedsift.models.networks.architecture import Architecture
from fedsift.models.spec import ModelSpec
from fedsift.models.training.trial import run_trial
from fedsift.runtime.federation import GridFederation
from fedsift.runtime.internals.link_grid import with_parcels
from fedsift.runtime.transport import Transport
from fedsift.server.agreement import ask_all
from fedsift.server.job import Job, Watcher
from fedsift.server.opening import Sites, Stats, open_run
from fedsift.sim.dataset import schema_of
from fedsift.store.claim import read_start
from fedsift.store.handover_file import read_handover
from fedsift.store.migrations import migrate_terms
from fedsift.store.start_file import Start

_GRACE_SECONDS = 60  # for sites to come back, before a run resumes without them


@contextmanager
def open_deployed(
    grid: Grid, config: Config, out: Path, watcher: Watcher, started: float, resume: bool
) -> Iterator[tuple[Job, Transport]]:
    """Open a run with the sites on the grid, hold its folder, and finally hand its model over.

    A new run needs every site. opening.json then keeps the `RunSpec` and the sites' totals, so that
    resuming needs only a quorum. Resuming a finished run brings its model to sites that lack it.
    """
    names = in_order(config.sites.names or ())
    local_config = with_local_device(config)
    transport = Transport(with_parcels(grid), deployed=names, timeout=config.sites.timeout)
    frozen = FrozenEncoder.of(local_config)
    earlier_start = read_start(out)
    with collect_notes() as notes:
        if earlier_start:
            start = earlier_start
        else:
            config, start = _open_new_run(transport, config, out.name, frozen)
        run = RunSpec.model_validate(migrate_terms(start.opening["terms"]))
        assert run.model
        transport.run = run.model_dump_json()
        server_scorer = _server_scorer(local_config, run.model, frozen)
    start.notes += notes
    server_data = config.data.model_copy(update={"path": None, "edges": None})
    start.digests = data_digests(server_data, {})

    members = start.opening["members"]
    stats = {name: SiteStats.model_validate(stored) for name, stored in members.items()}
    sites = _UncountedFederation.before_stats(transport, names, quorum=0, privacy=config.privacy)
    scorer = DeployedScorer(sites, config, server_scorer)
    job = Job(config, run.model, stats, scorer, start, out, watcher, started)
    with job.hold(resume):
        was_finished = job.finished
        if earlier_start and not was_finished:
            transport.hosts(names, len(names), _GRACE_SECONDS)
            sites.gather(join, Joining(resumed=True))
            sites.raise_refusals()
        # The device is set after `hold` has written config.toml, so that it is not stored there.
        job.config = config.model_copy(update={"device": local_config.device})
        yield job, transport

        # A site that has just failed to score is not waited for a second time.
        skipped = {*read_handover(out), *scorer.unscored}
        recipients = [site for site in names if site not in skipped]
        seconds = _GRACE_SECONDS if was_finished else 0
        connected = transport.hosts(recipients, len(recipients), seconds)
        hand_over(sites, out, list(connected), scorer.scored)


def _open_new_run(
    transport: Transport, config: Config, name: str, frozen: FrozenEncoder | None
) -> tuple[Config, Start]:
    """Open a run and have all sites join it. Return its settings, and what it starts with."""
    start = Start()
    run = RunSpec(name=name, id=start.id, given=config.flat())
    transport.run = run.model_dump_json()
    federation = _UncountedFederation.before_stats(transport, transport.deployed, 1, config.privacy)
    check_decisions(federation, config)
    opened = open_run(config, _DeployedSites(federation, config), frozen)

    run.model = opened.spec
    run.settings = opened.config.flat()
    transport.run = run.model_dump_json()
    ask_all(federation, join, Joining(resumed=False))
    start.opening = {
        "terms": run.model_dump(mode="json"),
        "members": {site: stats.model_dump() for site, stats in opened.stats.items()},
    }
    return opened.config, start


class _UncountedFederation(GridFederation):
    """The sites before and after training. These exchanges are not counted in result.json."""

    def raise_refusals(self) -> None:
        """Raise an `InputError` if a site has refused the run."""
        for _, _, site, reason in self.ledger.failures:
            if reason.startswith(REFUSED):
                raise InputError(f"{site} refuses: {reason.removeprefix(REFUSED)}")

    @override
    def fail(self, purpose: str) -> NoReturn:
        self.raise_refusals()
        causes = some(f"{failure.site}: {failure.reason}" for failure in self.ledger.failures)
        raise RunError(f"A run needs every site to {purpose}. {causes}.")


@dataclass(frozen=True)
class _DeployedSites(Sites):
    """Sites on other machines. The server has none of their rows, and checks what they send."""

    federation: Federation
    config: Config

    @override
    def connect(self, schema: DataSchema) -> Federation:
        return self.federation

    @override
    def check(self, schema: DataSchema, stats: Stats) -> None:
        for name, site in stats.items():
            is_possible = site.trainer in possible_trainers(self.config) and not site.boundary
            counts_fit = site.rows and len(site.counts) == len(schema.classes)
            if not (is_possible and counts_fit):
                raise RunError(f"{name}'s totals are invalid.")
        if not any(site.labelled for site in stats.values()):
            raise InputError("No training row has a label.")

    @override
    def try_network(self, schema: DataSchema, spec: ModelSpec, config: Config) -> Architecture:
        return run_trial(spec.architecture, config)  # on random rows


def _server_scorer(config: Config, spec: ModelSpec, frozen: FrozenEncoder | None) -> Scorer:
    """Return a scorer for the rows of ``data.test``, which are the server's. There may be none."""
    if not config.data.test or config.data.validation_fraction:
        return Scorer(
            spec,
            config,
            features=np.zeros(0),
            labels=np.zeros(0, np.int64),
            test_sites=np.zeros(0, object),
            site_names=[],
        )
    encoder = spec.encoder
    assert not isinstance(encoder, MatrixEncoder)
    if frozen:
        frozen.suit_images(encoder, config.model.resolution)
    image_column = getattr(encoder, "column", None)
    table, labels, _ = read_test(config.data, schema_of(spec), image_column, spec.classes, None)
    rows = scorable_rows(labels)
    if isinstance(encoder, TableEncoder):
        add_notes(new_row_notes(table, encoder))
    scored = table.take(rows)
    features = encoder.encode(scored, frozen)
    site_names = list(config.sites.names or ())
    return Scorer(spec, config, features, labels[rows], sites_of_rows(scored, spec), site_names)
