"""The ServerApp."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsift.errors import RunError, StoreError
from fedsift.messages.courier import Courier
from fedsift.messages.link import Link
from fedsift.models.device import repeatable
from fedsift.server.job import Job
from fedsift.server.result import conclude
from fedsift.server.rounds import train
from fedsift.store.board import open_board
from fedsift.store.result_file import read_result
from fedsift.strategies.choice import strategy_for

Prepare = Callable[[Grid, Context], AbstractContextManager[tuple[Job, Link]]]
"""Checks the settings and the data, and holds the run folder."""


def create_server_app(prepare: Prepare) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        with prepare(grid, context) as (job, link):
            try:
                if not job.finished:
                    _run(job, link, grid)
            except StoreError as error:
                raise RunError(f"{error} Once that is mended, --resume goes on.") from error
            job.watcher.run_ended(read_result(job.folder.path, job.folder.path))

    return app


def _run(job: Job, link: Link, grid: Grid) -> None:
    courier = Courier(link, job.members, job.config.sites.quorum)
    if not link.hosts(job.members, 1):  # the nodes start up here, and not in the first round
        raise RunError(f"No node connected within {link.timeout:g} seconds.")
    logs = job.folder.path / "tensorboard" if job.config.tensorboard else None
    with repeatable(), open_board(logs) as board:
        strategy = strategy_for(job.config)(job.config, job.card, courier)
        conclude(job, strategy, *train(job, strategy, grid, board))
    job.folder.settle({name: courier.versions.get(name, 0) for name in job.folder.sites})
