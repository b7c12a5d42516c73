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
from fedsift.core.optional import callers_ray, is_installed
from fedsift.core.ownership import is_command
from fedsift.data.images.decoding import PictureReader
from fedsift.models.networks.backbones import backbone_of
from fedsift.runtime.workers.worker_process import can_spawn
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
    chosen = {"engine": engine, "workers": None if engine in ("local", "auto") else workers}
    return replace(simulation, config=config.model_copy(update=chosen))


def worker_count(simulation: Simulation) -> int:
    """Return ``workers``, or by default one for each core or GPU, and at most one for each site."""
    config = simulation.config
    # Each process on a GPU holds a context of its own, so sharing one is left as a choice.
    usable = torch.cuda.device_count() if config.device == "cuda" else joblib.cpu_count()
    if multiprocessing.parent_process() is not None:  # the caller's own pool fills the cores
        usable = 1
    return int(min(config.workers or usable, len(simulation.sites)))


def can_fork(config: Config) -> bool:
    """Only a process that has run nothing but fedsift is safe to fork.

    Even then, macOS's own libraries crash in the child, and so do CUDA and its autograd.
    """
    has_users_code = user_code.is_loaded() or bool(user_code.references_in(config.flat()))
    is_ours = is_command() and not has_users_code
    return is_ours and sys.platform == "linux" and not torch.cuda.device_count()


def _quickest_engine(simulation: Simulation) -> Engine:
    config = simulation.config
    if can_fork(config):
        return "fork"
    spawns = can_spawn(on_gpu=config.device == "cuda")
    if not _is_large(simulation):
        # In this process, the user's code can be debugged.
        return "auto" if spawns and not _runs_users_code(simulation) else "local"
    if spawns and not callers_ray():
        return "spawn"
    if is_installed("ray"):
        return "ray"
    log.warning("Ray is not installed, so the sites take turns on one core.")
    return "local"


def _is_large(simulation: Simulation) -> bool:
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
