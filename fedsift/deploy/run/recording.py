"""Keep the `progress_file` up to date from a run's calls, at a site and at the server."""

import json
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

from fedsift.auditing.tasks.audit import audit
from fedsift.auditing.tasks.judge import JUDGE_TASKS, MODEL_JUDGE_TASKS
from fedsift.auditing.tasks.teaching import TEACHING_TASKS
from fedsift.core.errors import first_line, one_line
from fedsift.deploy.folder.progress_file import HEARTBEAT_SECONDS, RunProgress, Stage
from fedsift.deploy.run.decisions import find_decisions
from fedsift.deploy.run.handover import finish
from fedsift.deploy.run.protocol import REFUSED, join
from fedsift.deploy.run.scoring_tasks import score, score_curves
from fedsift.messages import ROLL_CALL, Call, Reply
from fedsift.privacy.masks import PUBLIC_KEY, UNMASK
from fedsift.runtime.transport import Transport
from fedsift.server.job import Job
from fedsift.server.opening_tasks import OPENING_TASKS
from fedsift.store.files import folder_names

_OPENING_TASKS = {task.name for task in (*OPENING_TASKS, find_decisions, join)}
_AUDIT_TASKS = {task.name for task in (audit, *JUDGE_TASKS, *MODEL_JUDGE_TASKS, *TEACHING_TASKS)}
_CLOSING_TASKS = {task.name for task in (score, score_curves, finish)}
_TASKS_OF_ANY_STAGE = {ROLL_CALL, PUBLIC_KEY, UNMASK}
_MAX_ROUNDS = 10**9  # A server may claim any number.


def record_progress(folder: Path, call: Call, reply: Reply | None = None) -> None:
    """Record at a site what a call shows of its run. A malformed call is ignored.

    Args:
        folder: The site's folder.
        call: The server's call, of which nothing is trusted.
        reply: The site's answer, or None while it is still working on that.
    """
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        stage = stage_of(call)
        if stage is None:
            return
        name, run_id, rounds = _describe_run(call.run)
        reason = ""
        if reply and reply.failures:
            stage = "failed"
            reason = one_line(" ".join(reply.failures.values()).removeprefix(REFUSED))
        elif reply and call.task == finish.name:
            stage = "finished"
        progress = RunProgress(
            run=name,
            attempt=run_id,
            stage=stage,
            round=_bounded(call.round),
            rounds=rounds,
            reason=reason,
        )
        progress.write(folder / "runs")


@lru_cache(maxsize=1)
def _describe_run(run_json: str) -> tuple[str, str, int]:
    """Return the folder's name, the id and the number of rounds in a `RunSpec`'s JSON."""
    spec = json.loads(run_json)
    (name,) = folder_names([spec["run"]]).values()
    rounds = spec.get("settings", {}).get("rounds", 0)
    return name, one_line(spec["id"]), _bounded(rounds)


def _bounded(rounds: Any) -> int:
    return int(min(max(0, rounds), _MAX_ROUNDS))


def stage_of(call: Call) -> Stage | None:
    """Return the stage of a run that a call belongs to, or None if it may belong to any."""
    if call.task in _TASKS_OF_ANY_STAGE:
        return None
    if call.task in _OPENING_TASKS:
        return "opening"
    if call.task in _AUDIT_TASKS | _CLOSING_TASKS:
        return "auditing"
    return "training"  # also before the first round, as under sift


@contextmanager
def recorded(
    opening: AbstractContextManager[tuple[Job, Transport]], out: Path, sites: Sequence[str]
) -> Iterator[tuple[Job, Transport]]:
    """Enter the context of a deployed run, and record at the server how far the run is.

    Args:
        opening: From `deploy.run.server.open_deployed`.
        out: The run's folder. The progress is kept beside it, as a refused run gets no folder.
        sites: The names of the run's sites.
    """
    first = RunProgress(
        run=out.name, attempt=secrets.token_hex(4), stage="opening", sites=list(sites)
    )
    recorder = _ServerRecorder(out.parent, first)
    try:
        with recorder.heartbeat(), opening as (job, transport):
            rounds = job.config.rounds
            recorder.update(stage="training", round=min(job.rounds_done + 1, rounds), rounds=rounds)
            transport.listener = recorder.follow
            transport.wait_listener = recorder.note_wait
            yield job, transport
    except Exception as error:
        recorder.update(stage="failed", reason=one_line(first_line(error)))
        raise
    except BaseException:
        recorder.update(stage="stopped")
        raise
    recorder.update(stage="finished")


class _ServerRecorder:
    """Writes the progress when it changes, and at intervals, which shows that the run is alive."""

    def __init__(self, runs: Path, progress: RunProgress) -> None:
        self._runs = runs
        self._progress = progress
        self._lock = threading.Lock()

    def update(self, **changes: Any) -> None:
        """Change some fields of the progress, and write it."""
        with self._lock:
            fields = self._progress.model_dump(exclude={"since"}) | changes
            self._progress = RunProgress.model_validate(fields)
            self._progress.write(self._runs)

    def follow(self, call: Call, reply: Reply) -> None:
        """Take the stage and the round from a call that a site has answered."""
        stage = stage_of(call)
        if stage is None or stage == "opening":  # The run is open by now.
            return
        round_number = max(call.round, self._progress.round)  # The closing calls have none.
        if (stage, round_number) != (self._progress.stage, self._progress.round):
            self.update(stage=stage, round=round_number)

    def note_wait(self, sites: list[str], seconds: float) -> None:
        """Record which sites the run is waiting for, and for how long at most."""
        self.update(awaited=sites, awaited_until=datetime.now(UTC) + timedelta(seconds=seconds))

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Write the progress now, and then at intervals until the block ends."""
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(HEARTBEAT_SECONDS):
                self.update()

        self.update()
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
