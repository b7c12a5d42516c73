"""Choose an engine, and run the apps on it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import joblib
import pyarrow as pa
import torch
from flwr.app import Context, RecordDict

from fedsift.config.own_code import references_in
from fedsift.core.lazy_rows import LazyRows
from fedsift.core.optional import callers_ray, is_installed, require
from fedsift.data.images import PictureReader
from fedsift.models.backbones import backbone_of
from fedsift.models.device import repeatable
from fedsift.runtime.fork_pool import ForkPool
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

log = logging.getLogger(__name__)


def launch(
    simulation: Simulation, out: Path, watcher: Watcher, started: float, resume: bool = False
) -> None:
    pa.default_memory_pool().release_unused()  # what reading took, before workers need it
    simulation = _with_engine(simulation)
    if simulation.config.engine == "ray":
        require("A run on Ray", "ray")
    if simulation.config.device == "cpu":  # on one thread, scoring would hold up one worker alone
        simulation.scorer.threads = min(simulation.config.workers or 1, joblib.cpu_count())
    with ExitStack() as stack:
        job = stack.enter_context(simulation.job(out, watcher, started).hold(resume))
        job.config = simulation.driver_config()  # config.toml keeps the workers' device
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
    workers, engine = min(config.workers or usable, len(simulation.sites)), config.engine
    if engine == "fork" and not _can_fork():  # as in a config.toml from another machine
        log.warning("engine=fork needs Linux without a GPU, so this run takes engine=auto.")
        engine = "auto"
    if engine == "auto":
        engine = _quickest_engine(simulation) if workers > 1 else "local"
    chosen = {"engine": engine, "workers": None if engine == "local" else workers}
    return replace(simulation, config=config.model_copy(update=chosen))


def _can_fork() -> bool:
    """macOS's own libraries crash in a copy of a process, and so do CUDA and its autograd."""
    return sys.platform == "linux" and not torch.cuda.device_count()


def _quickest_engine(simulation: Simulation) -> Literal["fork", "ray", "local"]:
    config, rows = simulation.config, [site.features for site in simulation.sites.values()]
    passes = config.rounds * config.trainer.epochs * config.sites.fraction
    work = sum(own.size for own in rows) * passes * backbone_of(config.model.name).cost
    large = config.workers or work > _WORTH_RAY
    if not large and references_in(config.flat()):  # here, the user's code can be debugged
        return "local"
    # Copies of a user's data set would share the positions of its open files.
    foreign = any(isinstance(own, LazyRows) and type(own.read) is not PictureReader for own in rows)
    if _can_fork() and not (foreign or (large and callers_ray())):
        return "fork"
    if large and not is_installed("ray"):
        log.warning("Ray is not installed, so the sites take turns on one core.")
        return "local"
    return "ray" if large else "local"


@contextmanager
def _grid(simulation: Simulation, out: Path) -> Iterator[WorkerGrid]:
    config = simulation.config
    if config.engine == "ray":
        from fedsift.sim.on_ray import ray_grid  # no other run imports Ray

        with ray_grid(simulation, out) as grid:
            yield grid
        return
    worker = Worker(config.flat(), simulation.spec, simulation.sites, out)
    if config.engine == "local":
        yield WorkerGrid([lambda message: partial(worker.handle, message)])
        return
    with closing(ForkPool()) as pool:
        with repeatable():  # the copies stay so: a pool's threads are not copied with it
            pool.start(worker.handle, config.workers or 1)
        yield WorkerGrid([partial(pool.call, place) for place in pool.present()], pool.present)
