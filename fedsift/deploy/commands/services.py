"""The hidden commands, which are the services that `deploy.services.definition` defines.

Compose files that users have stored name them and their options, so those must stay.
"""

import logging
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from fedsift.core.errors import InputError
from fedsift.deploy.commands.options import ResumeOption, RunOption

app = typer.Typer(rich_markup_mode=None)

TextOption = Annotated[str, typer.Option()]
RepeatedOption = Annotated[list[str] | None, typer.Option()]
PortOption = Annotated[int, typer.Option()]
KeysOption = Annotated[Path | None, typer.Option()]
InsecureOption = Annotated[bool, typer.Option("--insecure")]


@app.command("superlink", hidden=True)
def superlink_command(
    host: TextOption, port: PortOption, keys: KeysOption = None, insecure: InsecureOption = False
) -> None:
    """Run Flower's SuperLink at --host and --port, and a ServerApp for each run that it gets."""
    from fedsift.deploy.folder.manifest import LOOPBACK
    from fedsift.deploy.services.executor import start_executor
    from fedsift.runtime.internals.superlink import run_superlink

    _check_security_options(keys, insecure)
    options = start_executor(f"{LOOPBACK[0]}:{port}", keys / "ca.pem" if keys else None)
    run_superlink(host, port, keys, options)


@app.command("gate", hidden=True)
def gate_command(
    host: TextOption,
    port: PortOption,
    link: TextOption,
    keys: KeysOption = None,
    insecure: InsecureOption = False,
) -> None:
    """Listen for sites at --host and --port, and forward their calls to the SuperLink at --link."""
    from fedsift.deploy.network.gate import serve_gate

    _check_security_options(keys, insecure)
    serve_gate(host, port, link, keys)


@app.command("submit", hidden=True)
def submit_command(
    link: TextOption,
    runs: TextOption,
    words: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE ...]")] = None,
    run: RunOption = "main",
    resume: ResumeOption = False,
    keys: KeysOption = None,
    insecure: InsecureOption = False,
) -> None:
    """Start a run on the SuperLink at --link, and follow it in its folder under --runs."""
    from fedsift.config.sources import gather_with_empty_values
    from fedsift.deploy.services.submit import submit
    from fedsift.runtime.internals.control import ControlClient
    from fedsift.store.claim import named_run

    _check_security_options(keys, insecure)
    with closing(ControlClient(link, keys)) as control:
        settings = gather_with_empty_values(*words or [])
        run_folder = named_run(Path(runs), run, resume)
        submit(control, settings, run_folder, resume)


@app.command("site", hidden=True)
def site_command(
    name: TextOption,
    gate: TextOption,
    data: TextOption,
    folder: TextOption,
    port: PortOption,
    require: RepeatedOption = None,
    allow: RepeatedOption = None,
    keys: KeysOption = None,
    insecure: InsecureOption = False,
    demo: Annotated[bool, typer.Option("--demo")] = False,
) -> None:
    """Connect one site to the gate, and answer the server's calls until it is stopped."""
    from fedsift.config.sources import gather_with_empty_values
    from fedsift.deploy.inspection.start_check import check_at_start
    from fedsift.deploy.services.demo import write_site_data
    from fedsift.deploy.services.processes import exit_on_signals

    _log_with_times()
    _check_security_options(keys, insecure)
    if demo:
        write_site_data(name, Path(data))

    required = gather_with_empty_values(*require or [])
    check_at_start(Path(folder), Path(data), required)

    node_config = {"site": name, "data": data, "folder": folder}
    for key, value in required.items():
        node_config[f"require.{key}"] = value
    node_config["allow"] = ",".join(allow or ())
    # The modules that the site allows may be installed, or may lie in its code/ folder.
    sys.path.append(str(Path(folder, "code").absolute()))

    # This loads PyTorch, which a site that has just been refused is spared.
    from fedsift.deploy.services.site import SiteService

    exit_on_signals()
    SiteService(gate, port, keys, node_config).serve()


def _check_security_options(keys: Path | None, insecure: bool) -> None:
    """Require exactly one of the two, so that no service runs without TLS by an oversight."""
    if bool(keys) == insecure:
        raise InputError("Give either --keys or --insecure.")


def _log_with_times() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("fedsift")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
