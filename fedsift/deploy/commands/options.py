"""The options that several commands take."""

from typing import Annotated

import typer

RunOption = Annotated[str, typer.Option(metavar="NAME", help="The run's folder, under each runs/.")]
ResumeOption = Annotated[
    bool, typer.Option("--resume", help="Go on from the run's last checkpoint.")
]
LabelOption = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="The column to train on: a name, or a number from 1."),
]
