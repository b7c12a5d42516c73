"""Choose an engine, and run the apps on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import joblib
import pyarrow as pa
import torch
from flwr.app import Context, RecordDict

from fedsift.models.backbones import backbone_of
from fedsift.runtime.grid import WorkerGrid
from fedsift.runtime.internals.flower import SERVER_NODE
from fedsift.runtime.transport import Transport
from fedsift.server.app import create_server_app
from fedsift.server.job import Watcher
from fedsift.sim.simulation import Simulation
from fedsift.sim.worker import Worker

# Work is counted in input values passed through the MLP. Below this, Ray's start costs more
# than a second worker saves.
_WORTH_RAY = 4e8


def launch(
    simulation: Simulation, out: Path, watcher: Watcher, started: float, resume: bool = False
) -> None:
    pa.default_memory_pool().release_unused()  # what reading took, before workers need it
    simulation = _with_engine(simulation)
    if simulation.config.device == "cpu":  # on one thread, scoring would hold up one worker alone
        simulation.scorer.threads = min(simulation.config.workers or 1, joblib.cpu_count())
    with ExitStack() as stack:
        job = stack.enter_context(simulation.job(out, watcher, started).hold(resume))
        grid = WorkerGrid([]) if job.finished else stack.enter_context(_grid(simulation, out))
        context = Context(grid.run.run_id, SERVER_NODE, {}, RecordDict(), {})
        create_server_app(lambda *_: nullcontext((job, Transport(grid))))(grid, context)


def _with_engine(simulation: Simulation) -> Simulation:
    """Fill in ``engine`` and ``workers``. Neither changes the result."""
    config = simulation.config
    if config.ray.cluster() and config.engine != "local":  # the cluster's size decides the rest
        return replace(simulation, config=config.model_copy(update={"engine": "ray"}))
    # Each process on a GPU holds a context of its own, so sharing one is left as a choice.
    usable = torch.cuda.device_count() if config.device == "cuda" else joblib.cpu_count()
    workers = min(config.workers or usable, len(simulation.sites))
    engine = config.engine
    if engine == "auto":
        values = sum(site.features.size for site in simulation.sites.values())
        passes = config.rounds * config.trainer.epochs * config.sites.fraction
        cost = backbone_of(config.model.name).cost
        worth_it = config.workers or values * passes * cost > _WORTH_RAY
        engine = "ray" if workers > 1 and worth_it else "local"
    chosen = {"engine": engine, "workers": workers if engine == "ray" else None}
    return replace(simulation, config=config.model_copy(update=chosen))


@contextmanager
def _grid(simulation: Simulation, out: Path) -> Iterator[WorkerGrid]:
    if simulation.config.engine == "local":
        worker = Worker(simulation.config.flat(), simulation.spec, simulation.sites, out)
        yield WorkerGrid([lambda message: partial(worker.handle, message)])
    else:
        from fedsift.sim.on_ray import ray_grid  # a local run never imports Ray

        with ray_grid(simulation, out) as grid:
            yield grid
