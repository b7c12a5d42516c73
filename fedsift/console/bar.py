"""The progress bar, which shows only on a terminal."""

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn


def bar(time_left: ProgressColumn, wanted: bool) -> Progress:
    # Names are text, not markup.
    console = Console(markup=False, emoji=False, highlight=False, quiet=not wanted)
    columns = TextColumn("{task.description}"), BarColumn(), time_left
    hidden = not (wanted and console.is_terminal)
    return Progress(*columns, console=console, transient=True, disable=hidden)
