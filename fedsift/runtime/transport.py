"""The connection to the nodes: which are there, which sites they host, and their replies."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from flwr.app import Message
from flwr.serverapp import Grid

from fedsift.core.errors import RunError, some
from fedsift.messages import ROLL_CALL, Call, Reply, one_line
from fedsift.runtime.internals.flower import is_unfinished, pulling_until

log = logging.getLogger("flwr")


class Transport:
    """In a simulation, any node serves any site, and one that fails ends the run.

    In a deployment, each of ``deployed`` is a node of its own that may be slow, die and return.
    """

    def __init__(
        self, grid: Grid, run: str = "", deployed: Sequence[str] = (), timeout: float = 120
    ) -> None:
        self.run = run  # see `Call.run`
        self.deployed = deployed
        self.timeout = timeout
        self.listener: Callable[[Call, Reply], None] = lambda call, reply: None
        self._grid = grid
        self._hosted: dict[int, Collection[str]] = {}  # by node, the newest last

    def hosts(
        self, sites: Collection[str], least: int, seconds: float = math.inf
    ) -> dict[str, list[int]]:
        """Return the nodes for each site that has any. Wait a while for ``least`` such sites."""
        deadline, awaited = time.monotonic() + min(seconds, self.timeout), list[str]()
        while True:
            nodes = self._connected()
            hosts = {s: found for s in sites if (found := [n for n in nodes if s in nodes[n]])}
            if len(hosts) >= least or time.monotonic() > deadline:
                # A node that has died counts as connected for a minute, beside its successor.
                return {s: found[-1:] for s, found in hosts.items()} if self.deployed else hosts
            if self.deployed and awaited != (awaited := [s for s in sites if s not in hosts]):
                log.info("Waiting for %s to connect.", some(awaited))
            time.sleep(0.25)

    def call(
        self, calls: Sequence[tuple[int, Call]], meanwhile: Callable[[], None] = lambda: None
    ) -> Iterator[Reply]:
        """Send each call to its node, and yield the replies in the same order."""
        messages = [self._message(node, call) for node, call in calls]
        replies = {m.metadata.reply_to_message_id: m for m in self._deliver(messages, meanwhile)}
        for message, (_, call) in zip(messages, calls, strict=True):
            reply = self._opened(replies.pop(message.metadata.message_id, None))
            if isinstance(reply, str):
                reply = Reply(failures=dict.fromkeys(call.sites, reply))
            self.listener(replace(call, run=self.run), reply)
            yield reply

    def _message(self, node: int, call: Call) -> Message:
        # A call that is no longer awaited is not delivered to a node that returns.
        ttl = self.timeout + 5 if self.deployed else None
        content = replace(call, run=self.run).to_record()
        kind = "train" if call.task == "train" else "query"
        return Message(content, node, kind, ttl=ttl, group_id=str(call.round))

    def _deliver(self, messages: list[Message], meanwhile: Callable[[], None]) -> list[Message]:
        """Return the replies that come in time. Flower's own loop would look only every 3 s."""
        started, replies = time.monotonic(), list[Message]()
        deadline = started + self.timeout if self.deployed else math.inf
        awaited = set(filter(None, self._grid.push_messages(messages)))
        meanwhile()
        while awaited:
            now = time.monotonic()  # so the last look is after any upload that has held it up
            with pulling_until(deadline):
                replies += self._grid.pull_messages(list(awaited))
            awaited -= {reply.metadata.reply_to_message_id for reply in replies}
            if not awaited or now > deadline:
                break
            time.sleep(0.2 if self.deployed else min(0.01 + (now - started) / 10, 0.2))
        return replies

    def _opened(self, reply: Message | None) -> Reply | str:
        """Return a reply's content, or why there is none."""
        if reply is None or (self.deployed and is_unfinished(reply)):
            return f"no reply came within {self.timeout:g} s"
        if reply.has_error():
            reason = one_line((reply.error.reason or "").strip().rpartition("\n")[2]) or "an error"
            if not self.deployed:
                raise RunError(f"A node failed: {reason}")
            return reason
        try:
            return Reply.from_record(reply.content)
        except Exception as error:  # whatever a parser makes of nonsense
            return f"its reply cannot be read ({type(error).__name__})"

    def _connected(self) -> dict[int, Collection[str]]:
        """Return the sites of each node that is there. A new one is asked, if it has no name."""
        names = {node.node_id: node.name for node in self._grid.get_nodes()}
        # A node whose key was registered under a name is that site, and can speak for no other.
        self._hosted |= {node: [name] for node, name in names.items() if name and self.deployed}
        if new := sorted(names.keys() - self._hosted.keys()):
            replies = self.call([(node, Call(ROLL_CALL)) for node in new])
            for node, reply in zip(new, replies, strict=True):
                claimed = set(reply.values)
                self._hosted[node] = claimed - set(names.values()) if self.deployed else claimed
        return {node: sites for node, sites in self._hosted.items() if node in names}
