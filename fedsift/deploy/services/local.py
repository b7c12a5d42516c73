"""``fedsift deploy up``: run a deployment's services as processes of this machine.

This does what Docker Compose would: it starts each service once those that it depends on are
healthy, restarts one that dies, and stops them all at the end.
"""

import os
import socket
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

import joblib
import psutil
from typing_extensions import override

from fedsift.core.errors import BAD_INPUT_STATUS, InputError, RunError
from fedsift.core.process import is_command
from fedsift.deploy.folder.manifest import LOOPBACK, Manifest
from fedsift.deploy.services import processes
from fedsift.deploy.services.definition import (
    ENVIRONMENT,
    SITE_FOLDER_TARGET,
    Mount,
    Platform,
    Service,
    define_services,
)
from fedsift.deploy.services.launcher import Launcher
from fedsift.deploy.services.proxy import proxy_exceptions
from fedsift.store.files import open_private_log

MAX_RESTARTS = 3  # of a service that never gets healthy
START_SECONDS = 600  # within which a service that others depend on must open its port

_STOP_SECONDS = 3
_POLL_SECONDS = 0.1
_STARTING_POLL_SECONDS = 0.02  # while a service waits for another


def up(manifest: Manifest, folder: Path, submit_arguments: Sequence[str]) -> int:
    """Run a manifest's services until the run has ended. A site alone runs until it is stopped.

    Args:
        manifest: The services to start.
        folder: The folder from which the manifest's paths start.
        submit_arguments: More settings and options for ``fedsift deploy submit``.

    Returns:
        The exit status for the command, which is that of the run.
    """
    with ExitStack() as reservations:
        platform = LocalPlatform(manifest, folder, reservations)
        services = define_services(manifest, platform, submit_arguments)
    _prepare_mounts(services, platform)

    children = {}
    for service in services:
        log = _log_path(service, folder) if manifest.server else None
        children[service.name] = ServiceProcess(service, log)

    if is_command():  # A calling program keeps its own handlers.
        processes.exit_on_signals()
    with tempfile.TemporaryDirectory(prefix="fedsift-", ignore_cleanup_errors=True) as flower_home:
        try:
            return supervise(children, Launcher(_environment(manifest, flower_home)))
        finally:
            started = [child.process for child in children.values() if child.process]
            processes.stop(started, _STOP_SECONDS)


class LocalPlatform(Platform):
    """Services share this machine, so each gets a free port, and files stay where they are.

    Only the gate listens beyond loopback, and only if the manifest has an outside address.

    Args:
        manifest: The deployment.
        folder: The folder from which the manifest's paths start.
        reservations: Keeps each chosen port bound, so that none is chosen twice. Close it before
            the services start.
    """

    def __init__(self, manifest: Manifest, folder: Path, reservations: ExitStack) -> None:
        self._folder = folder
        self._reservations = reservations
        self._is_public = manifest.host not in LOOPBACK
        self._ports: dict[str, int] = {}
        if manifest.server and not manifest.demo:
            self._reserve_port("gate", manifest.port)

    @override
    def path(self, mount: Mount) -> str:
        return str(self._folder / mount.source)

    @override
    def port(self, service: str) -> int:
        if service not in self._ports:
            self._reserve_port(service, 0)
        return self._ports[service]

    @override
    def host(self, service: str) -> str:
        return LOOPBACK[0]

    @override
    def interface(self, service: str) -> str:
        return "0.0.0.0" if service == "gate" and self._is_public else LOOPBACK[0]

    def _reserve_port(self, service: str, port: int) -> None:
        """Bind a port for a service. With 0, the system chooses a free one."""
        try:
            listener = socket.create_server((self.interface(service), port))
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise InputError(f"Cannot listen on port {port}: {reason}.") from None
        self._reservations.enter_context(listener)
        self._ports[service] = listener.getsockname()[1]


@dataclass
class ServiceProcess:
    """A service and the state of its latest process.

    Attributes:
        service: What to run.
        log: The file for its output, or None for the terminal.
        process: None until it is first started.
        healthy: Whether this process has opened its port.
        attempts: How often it has been started since it was last healthy.
        started: When it was last started, by `time.monotonic`.
    """

    service: Service
    log: Path | None
    process: psutil.Process | None = None
    healthy: bool = False
    attempts: int = 0
    started: float = 0

    def start(self, launcher: Launcher) -> None:
        """Start a new process for the service, and say so on the terminal."""
        with open_private_log(self.log) if self.log else nullcontext() as log_file:
            self.process = launcher.start(self.service.command, log_file)
        self.healthy = False
        self.attempts += 1
        self.started = time.monotonic()
        where = f", logging to {self.log}" if self.log else ""
        print(f"Started {self.service.name} as process {self.process.pid}{where}", flush=True)

    def update_health(self) -> None:
        """Mark the service as healthy if it has opened its port."""
        if self.healthy or not self.service.port:
            return
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK[0], self.service.port)) == 0:
                self.healthy = True
                self.attempts = 0

    def check_start_timeout(self) -> None:
        """Raise `RunError` if the process is alive, but has taken too long to open its port."""
        is_alive = self.process is not None and processes.exit_status(self.process) is None
        if is_alive and not self.healthy and time.monotonic() - self.started > START_SECONDS:
            name = self.service.name
            raise RunError(f"{name} has not opened its port within {START_SECONDS} seconds.")

    def ends_deployment(self, status: int) -> bool:
        """Say whether the process's exit status is the result of the whole command.

        That holds for ``submit``, which has no port. It also holds for a site that runs alone
        and refuses its input, as that has printed its own error on the terminal.
        """
        return not self.service.port or (status == BAD_INPUT_STATUS and not self.log)

    def check_restartable(self, status: int) -> None:
        """Raise an error, with the last line of the log, if another start would be of no use."""
        if status != BAD_INPUT_STATUS and self.attempts <= MAX_RESTARTS:
            return
        message = [f"{self.service.name} cannot start."]
        if self.log:
            message += self.log.read_text(errors="replace").splitlines()[-1:]
        error_type = InputError if status == BAD_INPUT_STATUS else RunError
        raise error_type(" ".join(message))


def supervise(children: dict[str, ServiceProcess], launcher: Launcher) -> int:
    """Start and restart the services, by name, until one ends the deployment. Return its status.

    The caller stops those that are still running.
    """
    awaited = {name for child in children.values() for name in child.service.depends_on}
    while True:
        for name in awaited:
            children[name].check_start_timeout()

        for child in children.values():
            if child.process is None:
                if all(children[name].healthy for name in child.service.depends_on):
                    child.start(launcher)
                continue
            status = processes.exit_status(child.process)
            if status is None:
                child.update_health()
            elif child.ends_deployment(status):
                return status if status >= 0 else 1  # A negative one names a signal.
            else:
                child.check_restartable(status)
                child.start(launcher)
        all_started = all(child.process for child in children.values())
        time.sleep(_POLL_SECONDS if all_started else _STARTING_POLL_SECONDS)


def _prepare_mounts(services: Sequence[Service], platform: Platform) -> None:
    """Create the folders that the services write to, and check that what they read exists."""
    for service in services:
        for mount in service.mounts:
            path = Path(platform.path(mount))
            if mount.writable:
                path.mkdir(parents=True, exist_ok=True)
            elif not path.exists():
                raise InputError(f"{path} is missing. Mend its path in deployment.toml.")


def _log_path(service: Service, folder: Path) -> Path | None:
    """Return a service's log file, or None for ``submit``, which prints to the terminal."""
    if not service.port:
        return None
    for mount in service.mounts:
        if mount.target == SITE_FOLDER_TARGET:
            # A site's log may quote its rows, so it stays in the site's folder.
            return folder / mount.source / "site.log"
    return folder / "server" / f"{service.name}.log"


def _environment(manifest: Manifest, flower_home: str) -> dict[str, str]:
    """Return the services' variables. They reach each other directly, whatever proxy is set."""
    environment = ENVIRONMENT | proxy_exceptions(LOOPBACK, os.environ)
    environment["FLWR_HOME"] = flower_home
    if len(manifest.sites) > 1 and "OMP_NUM_THREADS" not in os.environ:
        # Otherwise each site's libraries would start a thread for every core.
        environment["OMP_NUM_THREADS"] = str(max(joblib.cpu_count() // len(manifest.sites), 1))
    return environment
