"""The ServerApp and ClientApp as Flower loads them, over simulated sites or deployed ones."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid

from fedsift.client.node import Node, create_client_app
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.core.errors import InputError, RunError, tagged
from fedsift.data.readers.python_objects import Inputs
from fedsift.deploy.host import serve_site
from fedsift.deploy.server import open_deployed
from fedsift.messages import Call, Reply
from fedsift.models.device import with_local_device
from fedsift.privacy.masks import serve_simulated
from fedsift.reports.summary import headline
from fedsift.runtime.transport import Transport
from fedsift.server.app import create_server_app
from fedsift.server.job import Job, Watcher
from fedsift.sim.simulation import simulate
from fedsift.store.claim import choose_run_folder, pop_resume, with_stored_settings
from fedsift.store.run_folder import RunFolder
from fedsift.strategies.choice import served

log = logging.getLogger("flwr")


class _FlowerLog(Watcher):
    def round_ended(self, metrics: dict[str, Any]) -> None:
        log.info("%s", json.dumps(metrics))

    def run_ended(self, result: dict[str, Any]) -> None:
        for line in result["notes"] + [": ".join(pair) for pair in headline(result)]:
            log.info("%s", line)


@contextmanager
def _opened(grid: Grid, context: Context) -> Iterator[tuple[Job, Transport]]:
    started, settings, watcher = time.monotonic(), gather(context.run_config), _FlowerLog()
    try:
        if "config" in settings:
            settings = gather(Path(str(settings.pop("config"))), settings)
        resume = pop_resume(settings)
        out = choose_run_folder(str(settings.pop("out", "")), resume)
        log.info("The run folder is %s", out)
        inputs = Inputs()
        if (
            config := parse(with_stored_settings(out, inputs.taken_from(settings)))
        ).data.is_deployed():
            with open_deployed(grid, config, out, watcher, started, resume) as opened:
                yield opened
        else:
            job = simulate(config, inputs.frames, may_join=False).job(out, watcher, started)
            with job.hold(resume):
                run = {"given": settings, "settings": job.config.flat(), "out": str(out)}
                yield job, Transport(grid, json.dumps(run))
    except (InputError, RunError) as error:
        raise type(error)(tagged(error)) from None


@lru_cache(maxsize=1)
def _simulated_node(run: str) -> Node:
    """Every node builds the same sites from the seed, so any node can serve any site."""
    given, inputs = json.loads(run), Inputs()
    inputs.taken_from(given["given"])
    simulation = simulate(
        with_local_device(parse(given["settings"])), inputs.frames, may_join=False
    )
    config, folder = simulation.config, RunFolder(Path(given["out"]), list(simulation.sites))
    return Node(config, simulation.spec, simulation.sites, folder.site, *served(config))


def _serve(call: Call, context: Context) -> Reply:
    if "site" in context.node_config:
        return serve_site(call, context)
    node = _simulated_node(call.run)
    return serve_simulated(node.config.seed, node.serve, call)


server_app = create_server_app(_opened)
client_app = create_client_app(_serve)
