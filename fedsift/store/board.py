"""Log the lines of metrics.jsonl for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

Board = Callable[[dict[str, Any]], None]
"""Takes one round's line."""


@contextmanager
def open_board(folder: Path | None) -> Iterator[Board]:
    """Without a folder, nothing is logged."""
    if folder is None:
        yield lambda line: None
        return
    from tensorboardX import FileWriter
    from tensorboardX.summary import scalar

    def log(line: dict[str, Any]) -> None:
        labels = {f"labels.{name}": share for name, share in line.get("labels", {}).items()}
        for name, value in (line | labels).items():
            if name != "round" and isinstance(value, int | float):
                writer.add_summary(scalar(name, value), line["round"])

    with closing(FileWriter(str(folder), flush_secs=5)) as writer:
        yield log
