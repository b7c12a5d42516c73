"""Start a Ray of our own that stays on loopback and leaves nothing behind. Ray has no such mode."""

import logging
import os
import shutil
import site
import tempfile
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants

_LONGEST_FOLDER = 38  # Ray's socket paths add 69 characters to it, and may have 107


@contextmanager
def quiet_ray(cpus: int, store_bytes: int) -> Iterator[None]:
    """Run Ray for the length of the block. One that the caller has started is used as it is."""
    if ray.is_initialized():
        yield
        return
    short = len(tempfile.gettempdir()) + len("/fedsift-12345678") <= _LONGEST_FOLDER
    with ExitStack() as stack:
        home = Path(tempfile.mkdtemp(prefix="fedsift-", dir=None if short else "/tmp"))
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        stack.callback(ray.shutdown)
        # Unless it finds this file in HOME, Ray probes the metadata addresses of three clouds.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "HOME": str(home),
            "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback only
            "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # silences a tip of Ray's
            # Else glibc returns each step's tensors to the system, and faults them in again.
            "MALLOC_MMAP_THRESHOLD_": str(2**25),
            "MALLOC_TRIM_THRESHOLD_": str(2**27),
        }
        # Ray has read these two from the environment already, when it was imported.
        constants = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
        with _changed(os.environ, environment), _changed(vars(ray_constants), constants):
            ray.init(
                address="local",
                num_cpus=cpus,
                object_store_memory=store_bytes,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=str(home),  # else its logs and sockets stay in /tmp/ray
            )
        yield


@contextmanager
def _changed(mapping: MutableMapping[str, Any], changes: dict[str, Any]) -> Iterator[None]:
    """Afterwards all is as before, also what Ray itself has set."""
    before = dict(mapping)
    mapping.update(changes)
    try:
        yield
    finally:
        for name in mapping.keys() - before.keys():
            del mapping[name]
        mapping.update(before)
