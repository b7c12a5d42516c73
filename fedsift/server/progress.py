"""How far a run has come: all that its checkpoint holds."""

import json
from dataclasses import is_dataclass
from operator import attrgetter
from typing import Any

from fedsift.messages.courier import Failure
from fedsift.models.network import State
from fedsift.server.job import Job
from fedsift.store.board import Board
from fedsift.strategies.base import Strategy

_COURIER = ("courier.bytes", "courier.exchanges", "courier.versions", "courier.failures")


class Progress:
    """A round is first stored, and later scored and shown."""

    def __init__(self, job: Job, strategy: Strategy, board: Board) -> None:
        """Go on from the job's checkpoint, if it has one."""
        self._job, self._strategy, self._board = job, strategy, board
        self.weights: State = job.weights
        self.history: list[dict[str, Any]] = []
        self._shown = ""  # the text of metrics.jsonl
        self._waiting = False  # whether the last round has yet to be shown
        if job.checkpoint:
            self.weights = job.checkpoint["weights"]
            for path, value in job.checkpoint["memory"].items():
                _restore(strategy, path, value)
            courier = strategy.courier
            courier.failures = [Failure(*failure) for failure in courier.failures]
            courier.checkpointed = dict(courier.versions)
            self.history = list(map(json.loads, job.checkpoint["metrics"].split("\n")[:-1]))
            self._shown = "".join(map(_text, self.history[:-1]))
            self._score()

    def add(self, line: dict[str, Any], checkpoint: bool) -> None:
        """Take a round's line. Nothing shows it before any checkpoint has been written."""
        strategy = self._strategy
        self.history.append(line)
        if checkpoint:
            memory = {
                path: attrgetter(path)(strategy) for path in (*_COURIER, *strategy.memories())
            }
            metrics = self._shown + _text(line)
            self._job.folder.write_checkpoint(
                {"weights": self.weights, "metrics": metrics, "memory": memory}
            )
            strategy.courier.checkpointed = dict(strategy.courier.versions)
        self._waiting = True

    def show(self) -> None:
        """Score and tell of the last round, unless that is done. Call it before the next ends."""
        if self._waiting:
            self._waiting = False
            self._score()
            self._board(self.history[-1])
            self._job.watcher.round_ended(self.history[-1])

    def _score(self) -> None:
        if (model := self._strategy.model(self.weights)) is not None:
            self.history[-1] |= self._job.scorer.accuracy(model)
        self._shown += _text(self.history[-1])
        self._job.folder.write_metrics(self._shown)


def _text(line: dict[str, Any]) -> str:
    return json.dumps(line, allow_nan=False, ensure_ascii=False) + "\n"


def _restore(strategy: Strategy, path: str, value: Any) -> None:
    parent, _, name = path.rpartition(".")
    owner = attrgetter(parent)(strategy) if parent else strategy
    kind: type = type(getattr(owner, name, None))
    setattr(owner, name, kind(**value) if is_dataclass(kind) else value)
