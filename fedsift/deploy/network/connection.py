"""A site's connection to the server, which outlasts outages and the server's restarts.

One thread keeps a pull open at all times, so a call reaches the site in half a round trip, and
heartbeats go on while the site computes. The site's main thread takes the calls, and replies.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from flwr.app import Message

from fedsift.core.errors import InputError, first_line, one_line
from fedsift.deploy.network.gate_client import ConnectionProblem, GateClient
from fedsift.runtime.internals import fleet
from fedsift.runtime.internals.parcels import Parcel, pack

_HEARTBEAT_SECONDS = 15
_MIN_PULL_SECONDS = 0.25  # from one empty pull to the next, if the SuperLink does not hold them
_FIRST_PAUSE_SECONDS = 0.1  # after a failure. It doubles with each that follows.
_MAX_PAUSE_SECONDS = 2
_FAREWELL_SECONDS = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Session:
    """The site as an active node. It lasts until the server forgets or refuses the node."""

    client: GateClient
    node_id: int

    @property
    def node(self) -> fleet.FleetNode:
        return fleet.FleetNode(self.client.post, self.node_id)


class Connection:
    """Carries messages between the gate and one site.

    Args:
        address: The gate's HOST:PORT.
        keys: The site's keys/ folder, which is read again for each session. None means no TLS.
        report_health: Is told whether all is well. It is, while the server is merely not running.
    """

    def __init__(
        self, address: str, keys: Path | None, report_health: Callable[[bool], None]
    ) -> None:
        self._address = address
        self._keys = keys
        self._report_health = report_health
        self._session: _Session | None = None
        self._inbox: queue.SimpleQueue[tuple[_Session, Parcel] | Exception] = queue.SimpleQueue()
        self._last_id = ""  # of the last message that has come
        self._heartbeat_due = 0.0
        self._last_report = ""

    def serve(self, answer: Callable[[Message], Message]) -> None:
        """Reply to each message with its ``answer``, until an exception ends that."""
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            while True:
                arrival = self._inbox.get()
                if isinstance(arrival, Exception):
                    raise arrival
                self._reply(*arrival, answer)
        finally:
            self._say_farewell()

    def _reply(
        self, session: _Session, parcel: Parcel, answer: Callable[[Message], Message]
    ) -> None:
        """Answer one message. Whatever is wrong with it or with the line, the site goes on."""
        if time.time() > parcel.expires_at:
            log.warning("A call came after the server had stopped waiting for its reply.")
            return
        post = partial(_post_until, parcel.expires_at, session.client)
        node = fleet.FleetNode(post, session.node_id)
        try:
            message = node.complete(parcel)
        except Exception as problem:  # A malformed parcel may raise anything.
            log.warning("A call could not be read. %s", one_line(first_line(problem)))
            return

        (reply,) = pack([answer(message)])
        try:
            node.push(reply)
        except ConnectionProblem as problem:
            log.warning("A call was left without a reply. %s", problem)

    def _say_farewell(self) -> None:
        """Tell the server that the site is going, so that no run waits for it."""
        if self._session:
            with suppress(ConnectionProblem):
                body = fleet.deactivation(self._session.node_id)
                self._session.client.post(fleet.DEACTIVATE, body, _FAREWELL_SECONDS)

    def _listen(self) -> None:
        """Keep a pull open. An error that is not the connection's ends `serve` too."""
        try:
            while True:
                self._pull_with_retries()
        except Exception as error:
            self._inbox.put(error)

    def _pull_with_retries(self) -> None:
        """Try until one pull has worked, and report a problem that lasts."""
        last_failure = ""
        for pause in _pauses():
            try:
                self._pull()
                return
            except ConnectionProblem as problem:
                if not problem.is_transient:
                    self._session = None
                # A single failure is no news: a connection breaks whenever the server stops.
                if str(problem) == last_failure:
                    self._report_problem(problem)
                last_failure = str(problem)
                self._heartbeat_due = 0  # which shows at once whether the next try works
            time.sleep(pause)

    def _pull(self) -> None:
        """Wait a while for one message, after any activation or heartbeat that is due."""
        if self._session is None:
            self._session = self._activate()
            self._heartbeat_due = time.monotonic() + _HEARTBEAT_SECONDS
        session = self._session
        if time.monotonic() > self._heartbeat_due:
            session.node.send_heartbeat()
            self._heartbeat_due = time.monotonic() + _HEARTBEAT_SECONDS
        self._report(logging.INFO, f"Connected to the server at {self._address}.")

        started = time.monotonic()
        parcel = session.node.pull(self._last_id)
        if parcel:
            self._last_id = parcel.id
            self._inbox.put((session, parcel))
        else:
            time.sleep(max(0, started + _MIN_PULL_SECONDS - time.monotonic()))

    def _activate(self) -> _Session:
        try:
            client = GateClient(self._address, self._keys)
        except InputError as error:  # The keys may be in the midst of being replaced.
            raise ConnectionProblem(str(error)) from None
        with ExitStack() as on_failure:
            on_failure.enter_context(closing(client))
            node_id = fleet.activate(client.post, client.key)
            on_failure.pop_all()
        return _Session(client, node_id)

    def _report_problem(self, problem: ConnectionProblem) -> None:
        if problem.server_is_down:
            self._report(logging.INFO, f"Waiting for the server at {self._address} to start.")
        else:
            self._report(logging.WARNING, f"{problem} This site keeps trying.")

    def _report(self, level: int, text: str) -> None:
        """Log the state of the connection, if that has changed."""
        if text != self._last_report:
            log.log(level, "%s", text)
            self._report_health(level < logging.WARNING)
        self._last_report = text


def _post_until(deadline: float, client: GateClient, call: str, body: bytes) -> bytes:
    """Make a call, and repeat it through an outage.

    No call begins after the deadline, by `time.time`. So the pieces of a message that nobody awaits
    do not keep the site from the next one.
    """
    pauses = _pauses()
    while time.time() <= deadline:
        try:
            return client.post(call, body)
        except ConnectionProblem as problem:
            if not problem.is_transient:
                raise
        time.sleep(next(pauses))
    raise ConnectionProblem("The server has stopped waiting for it, after sites.timeout seconds.")


def _pauses() -> Iterator[float]:
    """Yield the seconds to wait after each failure in a row."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        yield pause
        pause = min(2 * pause, _MAX_PAUSE_SECONDS)
