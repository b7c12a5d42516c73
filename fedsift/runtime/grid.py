"""A thin Flower Grid over workers."""

import uuid
from collections.abc import Callable, Iterable, Sequence

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedsift.runtime.internals.flower import SERVER_NODE, Run, act_as_server, set_message_id

Pending = Callable[[], Message]
"""Waits for a reply."""

Send = Callable[[Message], Pending]
"""Hands a message to one worker."""
Present = Callable[[], Iterable[int]]
"""Gives the places of the workers that can take a message now."""


class WorkerGrid(Grid):
    """Each worker is a node. Replies are always waited for, as a worker cannot be unreachable."""

    def __init__(self, workers: Sequence[Send], present: Present | None = None) -> None:
        self._present = present
        self._workers = dict(enumerate(workers, SERVER_NODE + 1))
        self._pending: dict[str, Pending] = {}
        self.set_run(Run.create_empty(run_id=1))

    def set_run(self, run: Run) -> None:
        self._run = run
        act_as_server(run)

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        nodes = list(self._workers)
        return [nodes[place] for place in self._present()] if self._present else nodes

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        sent = []
        for message in messages:
            sent.append(uuid.uuid4().hex)
            set_message_id(message, sent[-1])
            self._pending[sent[-1]] = self._workers[message.metadata.dst_node_id](message)
        return sent

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._pending.pop(message_id)() for message_id in message_ids]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))
