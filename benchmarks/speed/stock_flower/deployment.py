"""Run the app on Flower's own ``flower-superlink`` and ``flower-supernode``, with TLS and keys."""

import json
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx

from benchmarks.deployed import free_port
from benchmarks.harness import ROOT
from fedsift.deploy.folder.keys import registered_sites
from fedsift.deploy.services import processes
from fedsift.deploy.services.definition import ENVIRONMENT
from fedsift.runtime.internals.control import ControlClient

_TIMEOUT_SECONDS = 900
_FASTEST_SETTINGS = {
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.1",  # in place of a second
    "OMP_NUM_THREADS": "1",
}


def time_stock_flower(
    deployment: Path, site_files: list[Path], shapes: dict[str, list], rounds: int
) -> list[dict]:
    """Return the ``seconds`` of a round, for each ``model`` and ``runner``.

    Args:
        deployment: A folder from ``fedsift deploy init``. Only its keys are used.
        site_files: Each site's .npz file, named as the site, with ``rows`` and ``labels``.
        shapes: Each model's two matrices, by its title.
        rounds: How many to time for each model and runner.
    """
    work = {"shapes": shapes, "sites": len(site_files), "rounds": rounds}
    (deployment / "work.json").write_text(json.dumps(work))
    keys = deployment / "server/keys"
    port = free_port()
    link = f"127.0.0.1:{port}"

    with ExitStack() as stack:
        control = stack.enter_context(closing(ControlClient(link, keys)))
        _start(_superlink_command(port, keys), deployment / "superlink", stack)
        _register_sites(control, keys)
        for file in site_files:
            site = deployment / "sites" / file.stem
            _start(_supernode_command(link, site / "keys", file), site / "supernode", stack)
        _run_app(control, deployment)
    return json.loads((deployment / "seconds.json").read_text())


def _superlink_command(port: int, keys: Path) -> list[str]:
    return [
        "flower-superlink",
        f"--port={port}",
        f"--ssl-ca-certfile={keys / 'ca.pem'}",
        f"--ssl-certfile={keys / 'server.pem'}",
        f"--ssl-keyfile={keys / 'server.key'}",
        "--enable-supernode-auth",
    ]


def _supernode_command(link: str, keys: Path, data: Path) -> list[str]:
    return [
        "flower-supernode",
        f"--superlink={link}",
        f"--port={free_port()}",
        f"--root-certificates={keys / 'ca.pem'}",
        f"--auth-supernode-private-key={keys / 'node.key'}",
        f"--node-config=data='{data}'",
    ]


def _start(command: list[str], home: Path, stack: ExitStack) -> None:
    """Start one of Flower's services with a new folder of its own, until the stack closes."""
    home.mkdir()
    environment = ENVIRONMENT | _FASTEST_SETTINGS
    environment |= {"FLWR_HOME": str(home), "PYTHONPATH": str(ROOT)}
    with (home / "log.txt").open("wb") as log:
        process = processes.start(command, environment, log)
    stack.callback(processes.stop, [process], timeout=0)


def _register_sites(control: ControlClient, keys: Path) -> None:
    """Register the sites' keys as soon as the SuperLink answers."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            for public_key, name in registered_sites(keys).items():
                if control.node_of(public_key) is None:
                    control.register(public_key, name)
            return
        time.sleep(0.2)
    raise SystemExit("Flower's SuperLink does not answer.")


def _run_app(control: ControlClient, folder: Path) -> None:
    """Submit the app, and wait until it has completed."""
    components = {
        "serverapp": f"{__package__}.server:app",
        "clientapp": f"{__package__}.client:app",
    }
    app = {"publisher": "fedsift", "components": components, "config": {"folder": str(folder)}}
    project = {"project": {"name": "stock", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    run_id = control.start_run(project)

    deadline = time.monotonic() + _TIMEOUT_SECONDS
    outcome = None
    while not outcome and time.monotonic() < deadline:
        time.sleep(1)
        outcome = control.run_outcome(run_id)
    if not outcome or outcome[0] != "completed":
        raise SystemExit(f"Flower's run has not completed: {outcome}")
