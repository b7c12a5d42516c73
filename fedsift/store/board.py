"""Log the lines of metrics.jsonl for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

Board = Callable[[dict[str, Any]], None]
"""A function that logs one round's line of metrics.jsonl."""


@contextmanager
def open_board(folder: Path | None) -> Iterator[Board]:
    """Yield a function that logs to this folder. Without a folder, the function does nothing."""
    if folder is None:
        yield lambda line: None
        return
    from tensorboardX import FileWriter
    from tensorboardX.summary import scalar

    def log(line: dict[str, Any]) -> None:
        metrics = dict(line)
        for name, share in line.get("labels", {}).items():
            metrics[f"labels.{name}"] = share
        for name, value in metrics.items():
            if name != "round" and isinstance(value, int | float):
                writer.add_summary(scalar(name, value), line["round"])

    with closing(FileWriter(str(folder), flush_secs=5)) as writer:
        yield log
