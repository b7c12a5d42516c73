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
from typing_extensions import override

from fedsift.client.node import Node, create_client_app
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.core.errors import InputError, RunError, tag_error
from fedsift.data.readers.python_objects import Inputs
from fedsift.deploy.run.host import serve_site
from fedsift.deploy.run.recording import recorded
from fedsift.deploy.run.server import open_deployed
from fedsift.messages import Call, Reply
from fedsift.models.device import with_local_device
from fedsift.privacy.masks import serve_simulated
from fedsift.reports.answers.findings import site_findings
from fedsift.reports.commands import Commands
from fedsift.reports.summary import four_answers, headline
from fedsift.runtime.transport import Transport
from fedsift.server.app import create_server_app
from fedsift.server.job import Job, Watcher
from fedsift.sim.simulation import simulate
from fedsift.store.claim import choose_run_folder, pop_resume, with_stored_settings
from fedsift.store.run_folder import RunFolder
from fedsift.strategies.choice import served

log = logging.getLogger("flwr")


class _FlowerLog(Watcher):
    """Writes a run's progress to Flower's log."""

    @override
    def round_ended(self, metrics: dict[str, Any]) -> None:
        log.info("%s", json.dumps(metrics))

    @override
    def run_ended(self, result: dict[str, Any]) -> None:
        summary = [": ".join(pair) for pair in headline(result)]
        answers = four_answers(result, site_findings(result), Commands.for_folder(None))
        for answer in answers:
            if not answer.steps:  # Their commands would need the reader's path to the folder.
                summary.append(f"{answer.question} {answer.headline} {answer.text}")
        for line in result["notes"] + summary:
            log.info("%s", line)


@contextmanager
def _open_job(grid: Grid, context: Context) -> Iterator[tuple[Job, Transport]]:
    """Open the run that Flower's run config describes, and hold its folder."""
    started = time.monotonic()
    settings = gather(context.run_config)
    watcher = _FlowerLog()
    try:
        if "config" in settings:
            config_file = Path(str(settings.pop("config")))
            settings = gather(config_file, settings)
        resume = pop_resume(settings)
        out = choose_run_folder(str(settings.pop("out", "")), resume)
        log.info("The run folder is %s", out)
        inputs = Inputs()
        config = parse(with_stored_settings(out, inputs.taken_from(settings)))
        if config.data.is_deployed():
            opening = open_deployed(grid, config, out, watcher, started, resume)
            with recorded(opening, out, config.sites.names or ()) as opened:
                yield opened
        else:
            simulation = simulate(config, inputs.frames, may_join=False)
            job = simulation.job(out, watcher, started)
            with job.hold(resume):
                run = {"given": settings, "settings": job.config.flat(), "out": str(out)}
                yield job, Transport(grid, json.dumps(run))
    except (InputError, RunError) as error:
        raise type(error)(tag_error(error)) from None


@lru_cache(maxsize=1)
def simulated_node(run_json: str) -> Node:
    """Build all sites of a simulated run. Every node does so, and so can serve any site."""
    run = json.loads(run_json)
    inputs = Inputs()
    inputs.taken_from(run["given"])  # loads the Python objects that the settings refer to
    config = with_local_device(parse(run["settings"]))
    simulation = simulate(config, inputs.frames, may_join=False)
    folder = RunFolder(Path(run["out"]), list(simulation.sites))
    tasks, model_type = served(simulation.config)
    return Node(
        simulation.config, simulation.spec, simulation.sites, folder.site, tasks, model_type
    )


def _serve(call: Call, context: Context) -> Reply:
    """Answer as a deployed site if the node's config names one, or else as simulated sites."""
    if "site" in context.node_config:
        return serve_site(call, context)
    node = simulated_node(call.run)
    return serve_simulated(node.config.seed, node.serve, call)


server_app = create_server_app(_open_job)
client_app = create_client_app(_serve)
