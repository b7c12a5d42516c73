"""The ``fedsift`` command."""

import io
import sys
from typing import Annotated

import typer

from fedsift.errors import InputError, RunError

app = typer.Typer(
    help="Train one model across sites with imperfect labels, and find the labels to fix.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command("run")
def run_command(
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG.toml] [KEY=VALUE ...]", help="`fedsift list` has the keys."
        ),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The run folder; by default a new one under runs/."),
    ] = None,
) -> None:
    """Train a model and audit each site's labels. With no settings, run the demo."""
    from fedsift.api import run

    run(*settings or [], out=out, progress=True)


@app.command("list")
def list_command() -> None:
    """Show the strategies, trainers, models, data sets and keys."""
    from fedsift.console.listing import show_listing

    show_listing()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fedsift")
    except (InputError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
