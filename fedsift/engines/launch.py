"""Run a simulation: start its engine's workers, and run the ServerApp against them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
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
    """Run a simulation to its end.

    Args:
        simulation: The settings, the sites and the scorer.
        out: The run folder.
        watcher: Is told of the run's progress.
        started: When the run began, by `time.monotonic`.
        resume: Whether to go on from the run that ``out`` holds.
    """
    pa.default_memory_pool().release_unused()  # the workers need the memory that reading took
    simulation = with_engine(simulation)
    if simulation.config.engine == "ray":
        require("A run on Ray", "ray")
    # Scoring runs beside the workers. On one thread, its whole cost would fall on one of them.
    if simulation.config.device == "cpu" and simulation.config.engine != "local":
        simulation.scorer.threads = min(worker_count(simulation), joblib.cpu_count())
    with ExitStack() as stack:
        job = stack.enter_context(simulation.job(out, watcher, started).hold(resume))
        job.config = simulation.driver_config()  # config.toml keeps the workers' device
        grid = WorkerGrid([]) if job.finished else stack.enter_context(_grid(simulation, out))
        context = Context(grid.run.run_id, SERVER_NODE, {}, RecordDict(), {})
        server_app = create_server_app(lambda *_: nullcontext((job, Transport(grid))))
        server_app(grid, context)


def _grid(simulation: Simulation, out: Path) -> AbstractContextManager[WorkerGrid]:
    """Return a context that starts the engine's workers, gives a grid over them, and ends them."""
    engine = simulation.config.engine
    if engine == "ray":
        from fedsift.engines.on_ray import ray_grid  # no other run imports Ray

        return ray_grid(simulation, out)
    if engine in ("spawn", "auto"):
        return _spawned_grid(simulation, out)
    worker = Worker(simulation.config.flat(), simulation.spec, simulation.sites, out)
    if engine == "local":
        return nullcontext(WorkerGrid([lambda message: partial(worker.handle, message)]))
    return _forked_grid(simulation, worker)


@contextmanager
def _spawned_grid(simulation: Simulation, out: Path) -> Iterator[WorkerGrid]:
    with closing(SpawnedWorkers(simulation, out, worker_count(simulation))) as workers:
        if simulation.config.engine == "spawn":
            workers.start_now()
        yield workers.grid()


@contextmanager
def _forked_grid(simulation: Simulation, worker: Worker) -> Iterator[WorkerGrid]:
    start_worker = partial(fork_worker, worker.handle)
    pool = WorkerPool(start_worker, simulation.config.sites.timeout, replace_dead=False)
    with closing(pool):
        pool.start(worker_count(simulation))
        yield WorkerGrid([partial(pool.call, slot) for slot in pool.slots()], pool.slots)
