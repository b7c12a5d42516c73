"""``fedsift deploy``, with its commands ``init`` and ``up``."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fedsift.core.errors import InputError
from fedsift.deploy.commands import inspection, members, services
from fedsift.deploy.commands.options import LabelOption, ResumeOption, RunOption

app = typer.Typer(
    help="Run with each site in a process of its own, on its own machine if need be.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
app.add_typer(inspection.app)
app.add_typer(members.app)
app.add_typer(services.app)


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
    from fedsift.deploy.folder.manifest import LOOPBACK
    from fedsift.deploy.setup.creation import create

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
            print(f"Note: only this machine can reach the server at {manifest.host}. To name")
            print(f"another address, run `fedsift deploy renew {out} --address HOST`.")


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
    """Run a deployment's services as local processes."""
    from fedsift.deploy.folder.manifest import Manifest
    from fedsift.deploy.services import demo, local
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


def _split_arguments(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the folders, of which there is one at most, and the KEY=VALUE settings."""
    settings = [word for word in words if "=" in word and not Path(word).is_dir()]
    folders = [word for word in words if word not in settings]
    if len(folders) > 1:
        raise InputError(f"Expected one folder and KEY=VALUE settings, not {folders[1]!r}.")
    return folders, settings
