"""Start a Ray of our own that stays on loopback and leaves nothing behind. Ray has no such mode."""

import logging
import os
import signal
import site
import sys
import tempfile
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._common.utils import get_system_memory
from ray._private import ray_constants, worker
from ray._private.utils import resolve_object_store_memory

from fedsift.core.errors import RunError
from fedsift.core.interrupts import sigterm_restored

_LONGEST_FOLDER = 34  # Ray's socket paths add 69 bytes to it, and on macOS may have 103
_SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_HOMES = ("HOME", "USERPROFILE")  # the second is Windows'


@contextmanager
def quiet_ray(cpus: int, store_bytes: int) -> Iterator[None]:
    """Run Ray for the length of the block. One that the caller has started is used as it is."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        home = stack.enter_context(_short_folder())
        stack.callback(_shut_down)
        # Unless it finds this file in HOME, Ray probes the metadata addresses of three clouds.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            **dict.fromkeys(_HOMES, str(home)),
            "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback only
            "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # silences a tip of Ray's
            # Else glibc returns each step's tensors to the system, and faults them in again.
            "MALLOC_MMAP_THRESHOLD_": str(2**25),
            "MALLOC_TRIM_THRESHOLD_": str(2**27),
        }
        # Workers need the user's own home, with its caches of models and data.
        homes = {name: os.environ.get(name) or os.path.expanduser("~") for name in _HOMES}  # noqa: PTH111
        # Ray refuses some sizes above its default: on macOS, and with little shared memory.
        most = resolve_object_store_memory(get_system_memory())
        # Ray has read these two from the environment already, when it was imported.
        constants = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
        with (
            _changed(os.environ, environment),
            _changed(vars(ray_constants), constants),
            without_rays_handlers(),
            _sigterm_blocked(),
        ):
            ray.init(
                address="local",
                num_cpus=cpus,
                object_store_memory=min(store_bytes, most),  # what does not fit goes to the disk
                runtime_env={"env_vars": homes},
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=str(home),  # else its logs and sockets stay in /tmp/ray
            )
        yield


@contextmanager
def without_rays_handlers() -> Iterator[None]:
    """Keep `ray.init` from taking over SIGTERM, at which it would print a native stack dump."""
    with sigterm_restored(), _changed(os.environ, {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}):
        yield


@contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Have the processes that start in the block inherit a mask against SIGTERM.

    A job scheduler sends it to all processes at once. If Ray's services ended before this one,
    its calls to them would hang, or end it without any clean-up.
    """
    if sys.platform == "win32":
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _shut_down() -> None:
    """Kill Ray's services outright. Ray would give each a second to obey the blocked SIGTERM."""
    node: Any = worker._global_node
    descendants: list[psutil.Process] = []  # a killed raylet does not end its agents
    if node is not None:
        for _, service in node.live_processes():
            with suppress(psutil.Error):
                descendants += psutil.Process(service.pid).children(recursive=True)
        kill_all = node.kill_all_processes
        node.kill_all_processes = lambda **_: kill_all(check_alive=False, wait=True)
    try:
        ray.shutdown()
    finally:
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def _short_folder() -> Iterator[Path]:
    """Make a temporary folder. If its path is too long for sockets, yield a short link to it."""
    with tempfile.TemporaryDirectory(prefix="fedsift-", ignore_cleanup_errors=True) as name:
        if sys.platform == "win32" or len(os.fsencode(name)) <= _LONGEST_FOLDER:
            yield Path(name)
            return
        if not (usable := [folder for folder in _SHORT_FOLDERS if os.access(folder, os.W_OK)]):
            raise RunError("Ray's sockets need a shorter TMPDIR. Set one, or use engine=local.")
        (link := Path(usable[0], Path(name).name)).symlink_to(name)
        try:
            yield link
        finally:
            link.unlink(missing_ok=True)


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
