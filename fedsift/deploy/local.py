"""``fedsift deploy up``: the services as processes of this machine."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

from fedsift.core.errors import InputError, RunError
from fedsift.deploy import processes
from fedsift.deploy.manifest import LOOPBACK, Manifest
from fedsift.deploy.services import ENVIRONMENT, Mount, Service, services
from fedsift.store.files import open_private_log

MOST_RESTARTS = 3  # of a service that never gets healthy
START_SECONDS = 600  # for a service that others wait for to open its port


class _LocalPlace:
    def __init__(self, manifest: Manifest, folder: Path, held: ExitStack) -> None:
        """Ports are ``held`` until all have been drawn, so that none is drawn twice."""
        self._folder, self._held = folder, held
        self._open = manifest.host not in LOOPBACK
        self._ports: dict[str, int] = {}
        if manifest.server and not manifest.demo:
            self._ports["gate"] = self._draw("gate", manifest.port)

    def path(self, mount: Mount) -> str:
        return str(self._folder / mount.source)

    def port(self, service: str) -> int:
        return self._ports.get(service) or self._ports.setdefault(service, self._draw(service, 0))

    def host(self, service: str) -> str:
        return LOOPBACK[0]

    def interface(self, service: str) -> str:
        return "0.0.0.0" if service == "gate" and self._open else LOOPBACK[0]

    def _draw(self, service: str, port: int) -> int:
        try:
            listener = socket.create_server((self.interface(service), port))
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise InputError(f"Cannot listen on port {port}: {reason}.") from None
        return int(self._held.enter_context(listener).getsockname()[1])


@dataclass
class _Running:
    service: Service
    log: Path | None  # None for the terminal
    process: "subprocess.Popen[bytes] | None" = None
    healthy: bool = False
    failures: int = 0  # since it was last healthy
    started: float = 0  # by `time.monotonic`

    def start(self, environment: dict[str, str]) -> None:
        with open_private_log(self.log) if self.log else nullcontext() as file:
            self.process = processes.start(self.service.command, environment, file)
        self.healthy, self.failures = False, self.failures + 1
        self.started = time.monotonic()
        where = f", logging to {self.log}" if self.log else ""
        print(f"Started {self.service.name} as process {self.process.pid}{where}", flush=True)

    def check(self) -> None:
        with socket.socket() as probe:
            if not probe.connect_ex((LOOPBACK[0], self.service.port)):
                self.healthy, self.failures = True, 0


def up(manifest: Manifest, folder: Path, words: Sequence[str]) -> int:
    """Run until the run has ended, and return its status. A site alone runs until it is stopped."""
    with ExitStack() as held:
        place = _LocalPlace(manifest, folder, held)
        listed = services(manifest, place, words)
    for mount in (mount for service in listed for mount in service.mounts):
        if mount.writable:
            Path(place.path(mount)).mkdir(parents=True, exist_ok=True)
        elif not Path(place.path(mount)).exists():
            raise InputError(f"{place.path(mount)} is missing. Mend its path in deployment.toml.")
    running = {s.name: _Running(s, _log_of(s, place) if manifest.server else None) for s in listed}
    processes.exit_on_signals()
    with tempfile.TemporaryDirectory(prefix="fedsift-", ignore_cleanup_errors=True) as home:
        direct = ",".join([*LOOPBACK, os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")])
        try:
            return _supervise(running, ENVIRONMENT | {"FLWR_HOME": home, "no_proxy": direct})
        finally:
            processes.stop([each.process for each in running.values() if each.process], 3)


def _log_of(service: Service, place: _LocalPlace) -> Path | None:
    """A site's log may quote its rows, so it stays in the site's folder."""
    if not service.port:
        return None
    own = [mount for mount in service.mounts if mount.target == "/site"]
    folder = Path(place.path(own[0] if own else Mount("server", "")))
    return folder / ("site.log" if own else f"{service.name}.log")


def _supervise(running: dict[str, _Running], environment: dict[str, str]) -> int:
    awaited = {name for each in running.values() for name in each.service.after}
    while True:
        for name in awaited:
            each = running[name]
            is_late = not each.healthy and time.monotonic() - each.started > START_SECONDS
            if each.process and each.process.poll() is None and is_late:
                raise RunError(f"{name} has not opened its port within {START_SECONDS} seconds.")
        for each in running.values():
            status = each.process.poll() if each.process else None
            if status is not None and (not each.service.port or (status == 2 and not each.log)):
                return status if status >= 0 else 1
            if status is not None and (each.failures > MOST_RESTARTS or status == 2):
                kind = InputError if status == 2 else RunError
                last = each.log.read_text(errors="replace").splitlines()[-1:] if each.log else []
                raise kind(" ".join([f"{each.service.name} cannot start.", *last]))
            if each.process and status is None:
                if each.service.port and not each.healthy:
                    each.check()
            elif each.process or all(running[name].healthy for name in each.service.after):
                each.start(environment)
        time.sleep(0.1)
