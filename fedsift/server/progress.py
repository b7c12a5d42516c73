"""How far a run has come: all that its checkpoint holds."""

import json
from dataclasses import is_dataclass
from operator import attrgetter
from typing import Any

from fedsift.messages.courier import Failure
from fedsift.models.network import State
from fedsift.server.job import Job
from fedsift.strategies.base import Strategy

_COURIER = ("courier.bytes", "courier.exchanges", "courier.versions", "courier.failures")


class Progress:
    def __init__(self, job: Job, strategy: Strategy) -> None:
        """Go on from the job's checkpoint, if it has one."""
        self._folder, self._strategy = job.folder, strategy
        self.weights: State = job.weights
        self._metrics = ""
        if job.checkpoint:
            self.weights, self._metrics = job.checkpoint["weights"], job.checkpoint["metrics"]
            for path, value in job.checkpoint["memory"].items():
                _restore(strategy, path, value)
            courier = strategy.courier
            courier.failures = [Failure(*failure) for failure in courier.failures]
            courier.checkpointed = dict(courier.versions)
            self._folder.write_metrics(self._metrics)
        self.history: list[dict[str, Any]] = list(map(json.loads, self._metrics.split("\n")[:-1]))

    def add(self, line: dict[str, Any], checkpoint: bool) -> None:
        """Take a round's line. Nothing shows it before any checkpoint has been written."""
        strategy = self._strategy
        self.history.append(line)
        self._metrics += json.dumps(line, allow_nan=False, ensure_ascii=False) + "\n"
        if checkpoint:
            memory = {
                path: attrgetter(path)(strategy) for path in (*_COURIER, *strategy.memories())
            }
            state = {"weights": self.weights, "metrics": self._metrics, "memory": memory}
            self._folder.write_checkpoint(state)
            strategy.courier.checkpointed = dict(strategy.courier.versions)
        self._folder.write_metrics(self._metrics)


def _restore(strategy: Strategy, path: str, value: Any) -> None:
    parent, _, name = path.rpartition(".")
    owner = attrgetter(parent)(strategy) if parent else strategy
    kind: type = type(getattr(owner, name, None))
    setattr(owner, name, kind(**value) if is_dataclass(kind) else value)
