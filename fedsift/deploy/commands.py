"""The ``fedsift deploy`` commands.

Users call ``init``, ``up`` and those of `deploy.member_commands`. The hidden commands are the
services that `deploy.services` defines. Compose files that users have stored name them and their
options, so those must stay.

Each command imports what it needs when it is called, so that ``--help`` is quick.
"""

import logging
import shlex
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from fedsift.core.errors import InputError
from fedsift.deploy import inspection_commands, member_commands

app = typer.Typer(
    help="Run with each site in a process of its own, on its own machine if need be.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
app.add_typer(inspection_commands.app)
app.add_typer(member_commands.app)

RunOption = Annotated[str, typer.Option(metavar="NAME", help="The run's folder, under each runs/.")]
ResumeOption = Annotated[
    bool, typer.Option("--resume", help="Go on from the run's last checkpoint.")
]
LabelOption = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="The column to train on: a name, or a number from 1."),
]
TextOption = Annotated[str, typer.Option()]
RepeatedOption = Annotated[list[str] | None, typer.Option()]
PortOption = Annotated[int, typer.Option()]
KeysOption = Annotated[Path | None, typer.Option()]
InsecureOption = Annotated[bool, typer.Option("--insecure")]

_DEMO_FOLDER = "runs/deployed-demo"


@app.command("init")
def init_command(
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder for the deployment.")],
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE...] [CONFIG.toml] [KEY=VALUE ...]",
            help="A table or a folder of images for each site on this machine, and any settings.",
        ),
    ] = None,
    label: LabelOption = None,
    remote: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A site that keeps its data elsewhere. May be repeated."),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST[:PORT]", help="Where sites reach this machine; by default, loopback."
        ),
    ] = None,
) -> None:
    """Write keys, compose files, and a folder to hand to each site."""
    from fedsift.config.sources import gather
    from fedsift.config.user_code import references_in
    from fedsift.deploy.creation import create
    from fedsift.deploy.manifest import LOOPBACK

    folder = Path(out).expanduser().absolute()
    manifest = create(words or [], label, remote or [], address, folder)
    print(f"Wrote {folder}. Start it with `fedsift deploy up {out}`, or with docker compose there.")
    print("Each site's deployment.toml says what it requires. Unless that is privacy.level=masked,")
    print("the server can name a method that shows it the site's own sums, such as krum.")

    user_code = ", ".join(references_in(gather(folder / "server/run.toml")))
    if user_code:
        print(f"Each site's deployment.toml allows {user_code}. Install that code on every")
        print("machine, or at a site put its modules into code/, in the site's folder.")
    if remote:
        print(f"Move each remote site's folder from {folder / 'sites'} to its machine. It puts its")
        print("files into data/ there, and starts the folder in the same way. It should then")
        print("run `fedsift deploy key`, for a key that this machine has never seen.")
        if manifest.host in LOOPBACK:
            print("Note: without --address, only this machine can reach the server.")


@app.command("up")
def up_command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[DIR] [KEY=VALUE ...]",
            help="A folder from `deploy init`, or one site's. Without one, the demo runs.",
        ),
    ] = None,
    run: RunOption = "main",
    resume: ResumeOption = False,
) -> None:
    """Run a deployment's services as local processes, and stop them all at the end."""
    from fedsift.deploy import demo, local
    from fedsift.deploy.manifest import Manifest
    from fedsift.store.claim import named_run

    folder_names, settings = _split_arguments(words or [])
    if folder_names:
        folder = Path(folder_names[0]).expanduser().absolute()
        manifest = Manifest.read(folder)
    else:
        folder = Path(_DEMO_FOLDER).absolute()
        manifest = demo.MANIFEST

    if manifest.server:
        # The submit service checks this too, but only once the SuperLink has started.
        named_run(folder / manifest.server.folder / "runs", run, resume)
    elif settings:
        raise InputError("A site takes its settings from the server.")

    submit_arguments = [*settings, f"--run={run}"]
    if resume:
        submit_arguments.append("--resume")
    try:
        status = local.up(manifest, folder, submit_arguments)
    except SystemExit:  # A signal has asked this process to end.
        if manifest.server:
            to_resume = shlex.join([*folder_names, *settings, f"--run={run}", "--resume"])
            print(f"Stopped. To go on: fedsift deploy up {to_resume}", file=sys.stderr)
        raise
    sys.exit(status)


@app.command("superlink", hidden=True)
def superlink_command(
    host: TextOption, port: PortOption, keys: KeysOption = None, insecure: InsecureOption = False
) -> None:
    """Run Flower's SuperLink at --host and --port, and a ServerApp for each run that it gets."""
    from fedsift.deploy.executor import start_executor
    from fedsift.deploy.manifest import LOOPBACK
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
    from fedsift.deploy.gate import serve_gate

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
    from fedsift.deploy.submit import submit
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
    from fedsift.deploy.demo import write_site_data
    from fedsift.deploy.processes import exit_on_signals
    from fedsift.deploy.start_check import check_at_start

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
    from fedsift.deploy.site import SiteService

    exit_on_signals()
    SiteService(gate, port, keys, node_config).serve()


def _split_arguments(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the folders, of which there is one at most, and the KEY=VALUE settings."""
    settings = [word for word in words if "=" in word and not Path(word).is_dir()]
    folders = [word for word in words if word not in settings]
    if len(folders) > 1:
        raise InputError(f"Expected one folder and KEY=VALUE settings, not {folders[1]!r}.")
    return folders, settings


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
