"""The ServerApp and ClientApp as Flower loads them, over simulated sites or deployed ones."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid

from fedsift.client.app import create_client_app
from fedsift.client.node import Node
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.data.digests import data_digests
from fedsift.errors import InputError, RunError, tagged
from fedsift.messages.link import Link
from fedsift.messages.records import Order, Reply
from fedsift.models.pretrained import starting_weights
from fedsift.remote.host import Host
from fedsift.remote.opening import open_deployed
from fedsift.server.app import create_server_app
from fedsift.server.job import Job, Watcher
from fedsift.sim.faults import absentees
from fedsift.sim.simulation import Simulation, simulate
from fedsift.store.claim import Start, claimed, resumed, run_folder, wants_resume
from fedsift.store.run_folder import RunFolder
from fedsift.store.summary import headline

log = logging.getLogger("flwr")


@contextmanager
def open_job(
    simulation: Simulation, out: Path, watcher: Watcher, started: float, resume: bool
) -> Iterator[Job]:
    """Hold the run folder, and hand the server all of a simulation but its sites."""
    config, card, members = simulation.config, simulation.card, simulation.members
    weights = starting_weights(card.architecture, config)  # the last thing that can be refused
    start = Start(notes=simulation.notes, digests=data_digests(config.data, simulation.sites))
    with claimed(out, config, start, resume) as start:
        folder = RunFolder(out, list(members))
        job = Job(
            config=config,
            card=card,
            members=members,
            weights=weights,
            folder=folder,
            scorer=simulation.scorer,
            notes=start.notes,
            watcher=watcher,
            started=started,
            checkpoint=folder.read_checkpoint(),
            absentees=partial(absentees, config, members),
        )
        watcher.run_started(job)
        yield job


class _FlowerLog(Watcher):
    def round_ended(self, metrics: dict[str, Any]) -> None:
        log.info("%s", json.dumps(metrics))

    def run_ended(self, result: dict[str, Any]) -> None:
        for line in result["notes"] + [": ".join(pair) for pair in headline(result)]:
            log.info("%s", line)


@contextmanager
def _prepare(grid: Grid, context: Context) -> Iterator[tuple[Job, Link]]:
    try:
        with _opened(grid, context) as opened:
            yield opened
    except (InputError, RunError) as error:
        raise type(error)(tagged(error)) from None


@contextmanager
def _opened(grid: Grid, context: Context) -> Iterator[tuple[Job, Link]]:
    started = time.monotonic()
    settings = gather(context.run_config)
    if "config" in settings:
        settings = gather(Path(str(settings.pop("config"))), settings)
    resume = wants_resume(settings)
    out = run_folder(str(settings.pop("out", "")), resume)
    log.info("The run folder is %s", out)
    config = parse(resumed(out, settings))
    if config.data.is_deployed():
        with open_deployed(grid, config, out, _FlowerLog(), started, resume) as opened:
            yield opened
        return
    with open_job(simulate(config), out, _FlowerLog(), started, resume) as job:
        yield job, Link(grid, json.dumps({"settings": job.config.flat(), "out": str(out)}))


@lru_cache(maxsize=1)
def _simulated_node(brief: str) -> Node:
    """Every node builds the same sites from the seed, so any node can serve any site."""
    told = json.loads(brief)
    simulation = simulate(parse(told["settings"]))
    folder = RunFolder(Path(told["out"]), list(simulation.sites))
    return Node(simulation.config, simulation.card, simulation.sites, folder.site)


@lru_cache(maxsize=16)
def _host(node_config: str) -> Host:
    return Host(json.loads(node_config))


def _serve(order: Order, context: Context) -> Reply:
    if "site" in context.node_config:
        return _host(json.dumps(context.node_config)).serve(order)
    return _simulated_node(order.brief).serve(order)


server_app = create_server_app(_prepare)
client_app = create_client_app(_serve)
