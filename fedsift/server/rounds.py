"""The round loop, and its checkpoints."""

import json
import math
import time
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from fedsift.core.codec import parse
from fedsift.core.errors import InputError, RunError
from fedsift.core.strategy import Metrics, Outcome, State, Strategy
from fedsift.core.tensors import Tensors
from fedsift.runtime.federation import GridFederation, Ledger
from fedsift.server.fixed_tensors import share_fixed_tensors
from fedsift.server.job import Job
from fedsift.store.board import Board

PATIENCE = 3  # rounds in a row that do not count, before the run gives up
# The names that a round's line gets later.
_OWN = ("accuracy", "balanced_accuracy", "seconds", "note", "failed", "labels")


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
                job.weights.shared[n].shape != t.shape
                for n, t in self.state.weights.items()
                if n in job.weights.shared
            ):
                raise InputError(
                    "Cannot resume: the run had misread its files, which now give other classes or "
                    "features. Start it again."
                )
            federation.checkpointed = dict(federation.ledger.versions)
            self.history = list(map(json.loads, stored["metrics"].split("\n")[:-1]))
            self._shown = "".join(map(_text, self.history[:-1]))
            self._waiting = strategy.scored_late
        share_fixed_tensors(job, federation, self.state)
        strategy.fixed = job.weights.fixed
        if self.state and not self._waiting:
            self._score(strategy.model(self.state), {})

    def add(self, state: State, line: Metrics, checkpoint: bool) -> None:
        """Take a round's outcome. Nothing shows it before any checkpoint has been written."""
        self.state, self._waiting, ledger = state, True, self._federation.ledger
        self.history.append(line)
        if checkpoint:
            content = {"state": state, "ledger": ledger, "metrics": self._shown + _text(line)}
            self._job.folder.write_checkpoint(content)
            self._federation.checkpointed = dict(ledger.versions)

    def show(self) -> None:
        """Score and tell of the last round, if its model is complete without the next one."""
        if self._waiting and not self._strategy.scored_late:
            self.show_with(self._strategy.model(self.state))

    def show_before(self, later: State | None) -> None:
        """Do so at the latest, as the next round has ended: with this state, or by failing."""
        self.show()
        if self._waiting:
            self.show_with(*self._strategy.scored(self.state, later) if later else (None,))

    def show_with(self, model: Tensors | None, figures: Metrics | None = None) -> None:
        if self._waiting:
            self._waiting = False
            self._score(model, figures or {})
            self._board(self.history[-1])
            self._job.watcher.round_ended(self.history[-1])
            if on_round := self._job.watcher.on_round:
                on_round(deepcopy(self.history[-1]))

    def _score(self, model: Tensors | None, figures: Metrics) -> None:
        if model is not None:
            self.history[-1] |= self._job.scorer.accuracy(self._job.weights.whole(model)) | figures
        elif self._strategy.scored_late:
            self.history[-1] |= {"accuracy": None, "balanced_accuracy": None}
        self._shown += _text(self.history[-1])
        self._job.folder.write_metrics(self._shown)


def train(
    job: Job, strategy: Strategy[Any], federation: GridFederation, board: Board
) -> tuple[Outcome, list[Metrics]]:
    """Run the rounds that remain, and finish. Also return the lines of metrics.jsonl."""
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
            state = strategy.init(job.weights.shared)
        elif number == job.rounds_done + 1:
            strategy.resume(state)
        federation.start_round(number)
        federation.absent = job.absentees(number)
        try:
            state, metrics = strategy.round(state, number)
            progress.show_before(state)
        finally:
            progress.show_before(None)
        line = _line(number, metrics, federation)
        if sites := line.get("relabelled") and strategy.relabelling(state):
            states = {site: federation.ledger.versions[site] for site in sites}
            line["relabel_precision"] = job.scorer.relabel_precision(states, job.folder.site)
        wrong = job.scorer.wrong_in_training(federation.ledger.versions, job.folder.site)
        if wrong is not None:
            line["labels"] = {"wrong_in_training": wrong}
        if not line.get("sites") or line.get("rows") == 0:
            line["note"] = f"{federation.shortfall or 'No site trained.'} The model is unchanged."
        if failed := {failure.site: failure.reason for failure in failures[earlier:]}:
            line["failed"] = failed
        line["seconds"], idle = time.monotonic() - started, 0 if line.get("sites") else idle + 1
        progress.add(state, line, checkpoint=not idle)  # so a resumed run tries those rounds again
        if idle == min(PATIENCE, job.config.rounds):
            progress.show_before(None)
            cause = federation.last_failure()
            raise RunError(f"Too few sites could train, for {idle} round(s) in a row. {cause}")
    progress.show()
    federation.absent = {}
    federation.start_round(job.config.rounds)
    try:
        federation.wait_for(list(job.sites))  # else some would miss their audits
        outcome = strategy.finish(state)
        progress.show_with(outcome.model, outcome.metrics)
    finally:
        progress.show_before(None)
    if outcome.model is not None:
        outcome = replace(outcome, model=job.weights.whole(outcome.model))
    return outcome, progress.history


def _line(number: int, metrics: Metrics, federation: GridFederation) -> Metrics:
    """Join the strategy's metrics with those that the sites logged, all as JSON can hold them."""
    line = {"round": number, "sites": len(federation.answered)} | metrics
    for name, mean in federation.logged_means().items():
        line[f"site_{name}" if name in {*line, *_OWN} else name] = mean
    return dict(_plain(line))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value := value.tolist() if hasattr(value, "tolist") else value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, int | float | str | None) else str(value)


def _text(line: Metrics) -> str:
    return json.dumps(line, allow_nan=False, ensure_ascii=False) + "\n"
