"""The round loop, and its checkpoints."""

import json
import time
from typing import Any

from fedsift.core.codec import parse
from fedsift.core.errors import InputError, RunError
from fedsift.core.strategy import Metrics, State, Strategy
from fedsift.runtime.federation import GridFederation, Ledger
from fedsift.server.job import Job
from fedsift.store.board import Board

PATIENCE = 3  # rounds in a row that do not count, before the run gives up


class Progress:
    """How far a run has come. A round is first stored, and scored while the next one runs."""

    def __init__(
        self, job: Job, strategy: Strategy[Any], federation: GridFederation, board: Board
    ) -> None:
        """Go on from the job's checkpoint, if it has one."""
        self._job, self._strategy, self._federation, self._board = job, strategy, federation, board
        self.state: State | None = None
        self.history: list[Metrics] = []
        self._shown = ""  # the text of metrics.jsonl
        self._waiting = False  # whether the last round has yet to be shown
        if stored := job.checkpoint:
            try:
                self.state = parse(strategy.state_type, stored["state"])
                federation.ledger = parse(Ledger, stored["ledger"])
            except (KeyError, ValueError):
                raise InputError("Cannot resume: the checkpoint is not this strategy's.") from None
            if any(
                job.weights[n].shape != t.shape
                for n, t in self.state.weights.items()
                if n in job.weights
            ):
                raise InputError(
                    "Cannot resume: the run had misread its files, which now give other classes or "
                    "features. Start it again."
                )
            federation.checkpointed = dict(federation.ledger.versions)
            self.history = list(map(json.loads, stored["metrics"].split("\n")[:-1]))
            self._shown = "".join(map(_text, self.history[:-1]))
            self._score()

    def add(self, state: State, line: Metrics, checkpoint: bool) -> None:
        """Take a round's outcome. Nothing shows it before any checkpoint has been written."""
        self.state, self._waiting, ledger = state, True, self._federation.ledger
        self.history.append(line)
        if checkpoint:
            content = {"state": state, "ledger": ledger, "metrics": self._shown + _text(line)}
            self._job.folder.write_checkpoint(content)
            self._federation.checkpointed = dict(ledger.versions)

    def show(self) -> None:
        """Score and tell of the last round, unless that is done. Call it before the next ends."""
        if self._waiting:
            self._waiting = False
            self._score()
            self._board(self.history[-1])
            self._job.watcher.round_ended(self.history[-1])

    def _score(self) -> None:
        if (model := self._strategy.model(self.state)) is not None:
            self.history[-1] |= self._job.scorer.accuracy(model)
        self._shown += _text(self.history[-1])
        self._job.folder.write_metrics(self._shown)


def train(
    job: Job, strategy: Strategy[Any], federation: GridFederation, board: Board
) -> tuple[State, list[Metrics]]:
    """Run the rounds that remain. Return the last state, and the lines of metrics.jsonl."""
    progress, idle = Progress(job, strategy, federation, board), 0
    failures, state = federation.ledger.failures, progress.state
    federation.meanwhile = progress.show
    for number in range(job.rounds_done + 1, job.config.rounds + 1):
        if state and state.done:
            break
        if federation.transport.deployed:  # where the next exchange may have to wait for a quorum
            progress.show()
        started, earlier = time.monotonic(), len(failures)
        if not state:
            state = strategy.init(job.weights)
        elif number == job.rounds_done + 1:
            strategy.resume(state)
        federation.start_round(number)
        federation.absent = job.absentees(number)
        try:
            state, metrics = strategy.round(state, number)
        finally:
            progress.show()
        line = {"round": number, **metrics}
        if not line.get("sites") or line.get("rows") == 0:
            line["note"] = f"{federation.shortfall or 'No site trained.'} The model is unchanged."
        if failed := {failure.site: failure.reason for failure in failures[earlier:]}:
            line["failed"] = failed
        line["seconds"], idle = time.monotonic() - started, 0 if line.get("sites") else idle + 1
        progress.add(state, line, checkpoint=not idle)  # so a resumed run tries those rounds again
        if idle == min(PATIENCE, job.config.rounds):
            progress.show()
            cause = federation.last_failure()
            raise RunError(f"Too few sites could train, for {idle} round(s) in a row. {cause}")
    progress.show()
    federation.absent = {}
    assert state
    return state, progress.history


def _text(line: Metrics) -> str:
    return json.dumps(line, allow_nan=False, ensure_ascii=False) + "\n"
