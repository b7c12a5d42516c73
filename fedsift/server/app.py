"""The ServerApp: it connects to the sites, trains, and concludes the run."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsift.core.errors import RunError, StoreError
from fedsift.models.device import repeatable
from fedsift.privacy.differential import protect_federation
from fedsift.runtime.federation import GridFederation
from fedsift.runtime.transport import Transport
from fedsift.server import fixed_tensors
from fedsift.server.job import Job
from fedsift.server.result import conclude
from fedsift.server.rounds import train
from fedsift.store.board import open_board
from fedsift.store.migrations import migrate_result
from fedsift.store.result_file import read_result
from fedsift.strategies.choice import strategy_for

Prepare = Callable[[Grid, Context], AbstractContextManager[tuple[Job, Transport]]]
"""Opens a run: it checks the settings and the data, and holds the run folder until the end."""


def create_server_app(prepare: Prepare) -> ServerApp:
    """Return the ServerApp. Simulations and deployments differ only in how they ``prepare``."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        with prepare(grid, context) as (job, transport):
            try:
                if not job.finished:
                    _run(job, transport)
            except StoreError as error:
                raise RunError(f"{error} Once that is mended, --resume goes on.") from error
            job.watcher.run_ended(migrate_result(read_result(job.out, job.out)))

    return app


def _run(job: Job, transport: Transport) -> None:
    config = job.config
    federation = _connect(job, transport)
    protected = protect_federation(federation, config)  # all that the strategy and the audit see
    board_folder = job.out / "tensorboard" if config.tensorboard else None
    with repeatable(config.device), open_board(board_folder) as board:
        strategy = strategy_for(config)(config, job.spec, protected)
        outcome, history = train(job, strategy, federation, board)
        conclude(job, protected, federation.ledger, outcome, history)

    final_versions = {name: federation.ledger.versions.get(name, 0) for name in job.folder.sites}
    job.folder.settle(final_versions)
    (job.out / fixed_tensors.FILE).unlink(missing_ok=True)


def _connect(job: Job, transport: Transport) -> GridFederation:
    """Return the federation once a node is there, so that no round's time includes its start."""
    privacy = job.config.privacy
    federation = GridFederation(transport, job.sites, job.config.sites.quorum, privacy)
    if privacy.transcript and not transport.deployed:  # a deployed site keeps its own transcript
        transport.listener = job.record
        for call, reply in job.opening:
            job.record(call, reply)
    if not transport.hosts(job.sites, 1):
        raise RunError(f"No node connected within {transport.timeout:g} seconds.")
    return federation
