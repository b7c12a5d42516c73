"""A Flower `Grid` that hands messages straight to a simulation's workers."""

import uuid
from collections.abc import Callable, Iterable, Sequence

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from typing_extensions import override

from fedsift.runtime.internals.flower import SERVER_NODE, Run, act_as_server, set_message_id

Pending = Callable[[], Message]
"""Waits for a reply."""

Send = Callable[[Message], Pending]
"""Hands a message to one worker."""

ReadySlots = Callable[[], Iterable[int]]
"""Returns the positions of the workers that can take a message now."""


class WorkerGrid(Grid):
    """A grid in which each worker is a node.

    Replies are waited for without a timeout, because the pools deal with a lost worker.

    Args:
        workers: For each worker, the function that sends it a message.
        ready_slots: Says which of them are available. By default all are.
    """

    def __init__(self, workers: Sequence[Send], ready_slots: ReadySlots | None = None) -> None:
        self._ready_slots = ready_slots
        self._workers = dict(enumerate(workers, SERVER_NODE + 1))
        self._pending: dict[str, Pending] = {}
        self.set_run(Run.create_empty(run_id=1))

    @override
    def set_run(self, run: Run) -> None:
        self._run = run
        act_as_server(run)

    @property
    @override
    def run(self) -> Run:
        return self._run

    @override
    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    @override
    def get_node_ids(self) -> Iterable[int]:
        nodes = list(self._workers)
        if self._ready_slots is None:
            return nodes
        return [nodes[slot] for slot in self._ready_slots()]

    @override
    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        message_ids = []
        for message in messages:
            message_id = uuid.uuid4().hex
            set_message_id(message, message_id)
            send = self._workers[message.metadata.dst_node_id]
            self._pending[message_id] = send(message)
            message_ids.append(message_id)
        return message_ids

    @override
    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._pending.pop(message_id)() for message_id in message_ids]

    @override
    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))
