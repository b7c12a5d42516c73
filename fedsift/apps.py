"""The ServerApp and ClientApp over simulated sites, as ``flwr run`` loads them."""

import json
import logging
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

from flwr.app import Context

from fedsift.client.app import create_client_app
from fedsift.client.node import Node
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.models.network import starting_weights
from fedsift.server.app import create_server_app
from fedsift.server.job import Job, Watcher
from fedsift.sim.simulation import Simulation, simulate
from fedsift.store.claim import claim, free_folder
from fedsift.store.run_folder import RunFolder
from fedsift.store.summary import headline

log = logging.getLogger("flwr")


def open_job(simulation: Simulation, out: Path, watcher: Watcher, started: float) -> Job:
    """Claim the run folder, and hand the server all of a simulation but its sites."""
    config, card, notes = simulation.config, simulation.card, simulation.notes
    weights = starting_weights(card.architecture, config)  # the last thing that can be refused
    claim(out, config)
    folder = RunFolder(out, list(simulation.sites))
    job = Job(config, card, weights, folder, simulation.scorer, notes, watcher, started)
    watcher.run_started(job)
    return job


class _FlowerLog(Watcher):
    def round_ended(self, metrics: dict[str, Any]) -> None:
        log.info("%s", json.dumps(metrics))

    def run_ended(self, result: dict[str, Any]) -> None:
        for line in result["notes"] + [": ".join(pair) for pair in headline(result)]:
            log.info("%s", line)


def _job_from_run_config(context: Context) -> Job:
    started = time.monotonic()
    settings = gather(context.run_config)
    if "config" in settings:
        settings = gather(Path(str(settings.pop("config"))), settings)
    out = free_folder(str(settings.pop("out", "")))
    log.info("The run folder is %s", out)
    return open_job(simulate(parse(settings)), out, _FlowerLog(), started)


@lru_cache(maxsize=1)
def _node_from_settings(settings: str, out: str) -> Node:
    """Every node builds the same sites from the seed, so any node can serve any site."""
    simulation = simulate(parse(json.loads(settings)))
    return Node(simulation.config, simulation.card, simulation.sites, Path(out))


server_app = create_server_app(_job_from_run_config)
client_app = create_client_app(_node_from_settings)
