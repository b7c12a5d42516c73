"""The ServerApp."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsift.core.errors import RunError, StoreError
from fedsift.core.federation import Federation
from fedsift.models.device import repeatable
from fedsift.privacy.row_level import RowPrivateFederation
from fedsift.privacy.site_level import PrivateFederation
from fedsift.runtime.federation import GridFederation
from fedsift.runtime.transport import Transport
from fedsift.server import fixed_tensors
from fedsift.server.job import Job
from fedsift.server.result import conclude
from fedsift.server.rounds import train
from fedsift.store.board import open_board
from fedsift.store.result_file import read_result
from fedsift.strategies.choice import strategy_for

Prepare = Callable[[Grid, Context], AbstractContextManager[tuple[Job, Transport]]]
"""Checks the settings and the data, and holds the run folder."""


def create_server_app(prepare: Prepare) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        with prepare(grid, context) as (job, transport):
            try:
                if not job.finished:
                    _run(job, transport)
            except StoreError as error:
                raise RunError(f"{error} Once that is mended, --resume goes on.") from error
            job.watcher.run_ended(read_result(job.out, job.out))

    return app


def _run(job: Job, transport: Transport) -> None:
    config = job.config
    federation = GridFederation(transport, job.sites, config.sites.quorum, config.privacy)
    if config.privacy.transcript and not transport.deployed:  # where each site keeps its own
        transport.listener = job.record
        for message in job.opening:
            job.record(*message)
    if not transport.hosts(job.sites, 1):  # the nodes start up here, and not in the first round
        raise RunError(f"No node connected within {transport.timeout:g} seconds.")
    wrapped: Federation = federation
    if config.privacy.per_site:
        wrapped = PrivateFederation(federation, config)
    elif config.privacy.per_row:
        wrapped = RowPrivateFederation(federation, config.privacy)
    logs = job.out / "tensorboard" if config.tensorboard else None
    with repeatable(config.device), open_board(logs) as board:
        strategy = strategy_for(config)(config, job.spec, wrapped)
        outcome, history = train(job, strategy, federation, board)
        conclude(job, wrapped, federation.ledger, outcome, history)
    job.folder.settle({name: federation.ledger.versions.get(name, 0) for name in job.folder.sites})
    (job.out / fixed_tensors.FILE).unlink(missing_ok=True)
