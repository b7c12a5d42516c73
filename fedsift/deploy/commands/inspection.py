"""The ``fedsift deploy`` commands that only look: ``check`` and ``status``."""

import sys
from typing import Annotated

import typer

from fedsift.core.errors import BAD_INPUT_STATUS

app = typer.Typer(rich_markup_mode=None)

FolderArgument = Annotated[
    str, typer.Argument(metavar="DIR", help="A site's folder, or the server's.")
]


@app.command("check")
def check_command(folder: FolderArgument = ".") -> None:
    """Check a site's data and keys, and whether it reaches the server."""
    from fedsift.deploy.inspection.site_check import check

    result = check(folder)
    print(result)
    if result.problems:
        sys.exit(BAD_INPUT_STATUS)


@app.command("status")
def status_command(folder: FolderArgument = ".") -> None:
    """Show who is connected, and how far the latest run is."""
    from fedsift.deploy.inspection.status_report import status

    print(status(folder))
