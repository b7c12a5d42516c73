"""``fedsift deploy``. Its hidden commands are the services that `deploy.services` starts."""

import logging
import shlex
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from fedsift.core.errors import InputError

app = typer.Typer(
    help="Run with each site in a process of its own, on its own machine if need be.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Words = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE ...]")]
Run = Annotated[str, typer.Option(metavar="NAME", help="The run's folder, under each runs/.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the run's last checkpoint.")]
Label = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="The column to train on: a name, or a number from 1."),
]
Text = Annotated[str, typer.Option()]
Port = Annotated[int, typer.Option()]
Keys = Annotated[Path | None, typer.Option()]
Insecure = Annotated[bool, typer.Option("--insecure")]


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
    label: Label = None,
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
    from fedsift.config.own_code import references_in
    from fedsift.config.sources import gather
    from fedsift.deploy.creation import create
    from fedsift.deploy.manifest import LOOPBACK

    folder = Path(out).expanduser().absolute()
    manifest = create(words or [], label, remote or [], address, folder)
    print(f"Wrote {folder}. Start it with `fedsift deploy up {out}`, or with docker compose there.")
    print("Each site's deployment.toml says what it requires. Unless that is privacy.level=masked,")
    print("the server can name a method that shows it the site's own sums, such as krum.")
    if own := references_in(gather(folder / "server/run.toml")):
        print(f"Each site's deployment.toml allows {', '.join(own)}. Install that code on every")
        print("machine, or at a site put its modules into code/, in the site's folder.")
    if remote:
        print(f"Move each remote site's folder from {folder / 'sites'} to its machine. It puts its")
        print("files into data/ there, and starts the folder in the same way.")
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
    run: Run = "main",
    resume: Resume = False,
) -> None:
    """Run a deployment's services as local processes, and stop them all at the end."""
    from fedsift.deploy import demo, local
    from fedsift.deploy.manifest import Manifest
    from fedsift.store.claim import named_run

    settings = [word for word in words or [] if "=" in word and not Path(word).is_dir()]
    if len(folders := [word for word in words or [] if word not in settings]) > 1:
        raise InputError(f"Expected one folder and KEY=VALUE settings, not {folders[1]!r}.")
    folder = Path(folders[0] if folders else "runs/deployed-demo").expanduser().absolute()
    manifest = Manifest.read(folder) if folders else demo.MANIFEST
    if manifest.server:
        named_run(folder / manifest.server.folder / "runs", run, resume)
    elif settings:
        raise InputError("A site takes its settings from the server.")
    try:
        status = local.up(manifest, folder, [*settings, f"--run={run}", *["--resume"] * resume])
    except SystemExit:  # at a signal
        again = shlex.join([*folders, *settings, f"--run={run}", "--resume"])
        if manifest.server:
            print(f"Stopped. To go on: fedsift deploy up {again}", file=sys.stderr)
        raise
    sys.exit(status)


@app.command("gate", hidden=True)
def gate_command(
    host: Text, port: Port, link: Text, keys: Keys = None, insecure: Insecure = False
) -> None:
    from fedsift.deploy.gate import serve_gate

    serve_gate(host, port, link, _keys(keys, insecure))


@app.command("submit", hidden=True)
def submit_command(
    link: Text,
    runs: Text,
    words: Words = None,
    run: Run = "main",
    resume: Resume = False,
    keys: Keys = None,
    insecure: Insecure = False,
) -> None:
    from fedsift.config.sources import merged
    from fedsift.deploy.submit import submit
    from fedsift.runtime.internals.superlink import Control
    from fedsift.store.claim import named_run

    with closing(Control(link, _keys(keys, insecure))) as control:
        submit(control, merged(*words or []), named_run(Path(runs), run, resume), resume)


@app.command("site", hidden=True)
def site_command(
    name: Text,
    gate: Text,
    data: Text,
    folder: Text,
    port: Port,
    require: Annotated[list[str] | None, typer.Option()] = None,
    allow: Annotated[list[str] | None, typer.Option()] = None,
    keys: Keys = None,
    insecure: Insecure = False,
    demo: Annotated[bool, typer.Option("--demo")] = False,
) -> None:
    from fedsift.config.sources import merged
    from fedsift.deploy.demo import write_share
    from fedsift.deploy.processes import exit_on_signals
    from fedsift.deploy.site import SiteService

    log = logging.getLogger("fedsift")
    log.addHandler(handler := logging.StreamHandler())
    log.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    if demo:
        write_share(name, Path(data))
    required = {f"require.{key}": value for key, value in merged(*require or []).items()}
    required["allow"] = ",".join(allow or ())
    sys.path.append(str(Path(folder, "code").absolute()))
    node_config = {"site": name, "data": data, "folder": folder} | required
    exit_on_signals()
    SiteService(gate, port, _keys(keys, insecure), node_config).serve()


def _keys(keys: Path | None, insecure: bool) -> Path | None:
    if bool(keys) == insecure:
        raise InputError("Give either --keys or --insecure.")
    return keys
