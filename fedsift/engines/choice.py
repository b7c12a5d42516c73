"""Choose where a simulation's sites run. The choice never changes the result."""

import logging
import multiprocessing
import sys
from dataclasses import replace
from typing import Literal

import joblib
import torch

from fedsift.config import user_code
from fedsift.config.schema import Config
from fedsift.core.lazy_rows import LazyRows
from fedsift.core.process import is_command, is_ray_running
from fedsift.data.images.decoding import PictureReader
from fedsift.models.networks.backbones import backbone_of
from fedsift.runtime.workers.worker_process import can_spawn, parallel_engine
from fedsift.sim.simulation import Simulation

Engine = Literal["auto", "fork", "spawn", "ray", "local"]

# Work is counted in input values passed through the MLP. A job with more is sure to repay the
# start of new processes.
_LARGE_WORK = 4e8

log = logging.getLogger(__name__)


def with_engine(simulation: Simulation) -> Simulation:
    """Fill in ``engine`` and ``workers``.

    ``engine`` stays ``auto`` for a job that starts in this process, and spawns workers if it lasts.
    """
    config = simulation.config
    engine: Engine = config.engine
    if config.ray.cluster() and engine != "local":  # the cluster's size decides the rest
        return replace(simulation, config=config.model_copy(update={"engine": "ray"}))
    # A config.toml may come from another machine, or from the command.
    if engine == "fork" and not can_fork(config):
        log.info("engine=fork is not safe here, so this run takes engine=auto.")
        engine = "auto"
    if engine == "spawn" and not can_spawn(on_gpu=config.device == "cuda"):
        log.info("engine=spawn is not possible here, so this run takes engine=auto.")
        engine = "auto"
    workers = worker_count(simulation)
    if engine == "auto":
        engine = _quickest_engine(simulation) if workers > 1 else "local"
    starts_here = engine in ("local", "auto")
    chosen = {"engine": engine, "workers": None if starts_here else workers}
    return replace(simulation, config=config.model_copy(update=chosen))


def worker_count(simulation: Simulation) -> int:
    """Return ``workers``, or by default one for each core or GPU, and at most one for each site."""
    config = simulation.config
    # Each process on a GPU holds a context of its own, so sharing one is left as a choice.
    available = torch.cuda.device_count() if config.device == "cuda" else joblib.cpu_count()
    if multiprocessing.parent_process() is not None:  # the caller's own pool fills the cores
        available = 1
    return int(min(config.workers or available, len(simulation.sites)))


def can_fork(config: Config) -> bool:
    """Say whether this process is safe to fork.

    It must have run nothing but fedsift. Even then, macOS's libraries crash in the child, and so
    do CUDA and its autograd.
    """
    has_users_code = user_code.is_loaded() or bool(user_code.references_in(config.flat()))
    runs_only_fedsift = is_command() and not has_users_code
    return runs_only_fedsift and sys.platform == "linux" and not torch.cuda.device_count()


def _quickest_engine(simulation: Simulation) -> Engine:
    config = simulation.config
    if can_fork(config):
        return "fork"
    may_spawn = can_spawn(on_gpu=config.device == "cuda")
    if not _is_large(simulation):
        # In this process, the user's code can be debugged.
        return "auto" if may_spawn and not _runs_users_code(simulation) else "local"
    engine = parallel_engine(may_spawn and not is_ray_running())
    if engine == "local":
        log.warning("Ray is not installed, so the sites take turns on one core.")
    return engine


def _is_large(simulation: Simulation) -> bool:
    """Say whether the user has asked for workers, or the job is sure to repay their start."""
    config = simulation.config
    values = sum(site.features.size for site in simulation.sites.values())
    passes = config.rounds * config.trainer.epochs * config.sites.fraction
    work = values * passes * backbone_of(config.model.name).cost
    return config.workers is not None or work > _LARGE_WORK


def _runs_users_code(simulation: Simulation) -> bool:
    """Say whether the sites run the user's network or method, or read the user's Dataset."""
    features: list[object] = [site.features for site in simulation.sites.values()]
    readers = [rows.read for rows in features if isinstance(rows, LazyRows)]
    has_dataset = any(type(reader) is not PictureReader for reader in readers)
    return has_dataset or bool(user_code.references_in(simulation.config.flat()))
