"""Run the apps on a simulation's engine."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import joblib
import pyarrow as pa
from flwr.app import Context, RecordDict

from fedsift.core.optional import require
from fedsift.engines.choice import with_engine, worker_count
from fedsift.engines.spawned import SpawnedWorkers
from fedsift.engines.worker import Worker
from fedsift.runtime.grid import WorkerGrid
from fedsift.runtime.internals.flower import SERVER_NODE
from fedsift.runtime.transport import Transport
from fedsift.runtime.workers.worker_pool import WorkerPool
from fedsift.runtime.workers.worker_process import fork_worker
from fedsift.server.app import create_server_app
from fedsift.server.job import Watcher
from fedsift.sim.simulation import Simulation


def launch(
    simulation: Simulation, out: Path, watcher: Watcher, started: float, resume: bool = False
) -> None:
    pa.default_memory_pool().release_unused()  # what reading took, before workers need it
    simulation = with_engine(simulation)
    if simulation.config.engine == "ray":
        require("A run on Ray", "ray")
    # On one thread, scoring would hold up one worker alone.
    if simulation.config.device == "cpu" and simulation.config.engine != "local":
        simulation.scorer.threads = min(worker_count(simulation), joblib.cpu_count())
    with ExitStack() as stack:
        job = stack.enter_context(simulation.job(out, watcher, started).hold(resume))
        job.config = simulation.driver_config()  # config.toml keeps the workers' device
        grid = WorkerGrid([]) if job.finished else stack.enter_context(_grid(simulation, out))
        context = Context(grid.run.run_id, SERVER_NODE, {}, RecordDict(), {})
        create_server_app(lambda *_: nullcontext((job, Transport(grid))))(grid, context)


@contextmanager
def _grid(simulation: Simulation, out: Path) -> Iterator[WorkerGrid]:
    config = simulation.config
    if config.engine == "ray":
        from fedsift.engines.on_ray import ray_grid  # no other run imports Ray

        with ray_grid(simulation, out) as grid:
            yield grid
        return
    if config.engine in ("spawn", "auto"):
        with closing(SpawnedWorkers(simulation, out, worker_count(simulation))) as workers:
            if config.engine == "spawn":
                workers.start_now()
            yield workers.grid()
        return
    worker = Worker(config.flat(), simulation.spec, simulation.sites, out)
    if config.engine == "local":
        yield WorkerGrid([lambda message: partial(worker.handle, message)])
        return
    pool = WorkerPool(partial(fork_worker, worker.handle), config.sites.timeout, replace_dead=False)
    with closing(pool):
        pool.start(worker_count(simulation))
        yield WorkerGrid([partial(pool.call, slot) for slot in pool.slots()], pool.slots)
