"""A simulation's opening as real messages, for its transcript."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from fedsift.client.dataset import DataContext
from fedsift.client.node import answer
from fedsift.config.schema import Config
from fedsift.core.federation import Federation
from fedsift.messages import Call, Reply
from fedsift.privacy.masks import serve_simulated
from fedsift.runtime.federation import GridFederation
from fedsift.runtime.transport import Transport
from fedsift.server.opening_tasks import OPENING_TASKS

Messages = list[tuple[Call, Reply]]


def recorded(contexts: Mapping[str, DataContext], config: Config, messages: Messages) -> Federation:
    """Return sites whose messages are kept, as there is no run folder yet."""
    return GridFederation.before_stats(
        _Direct(contexts, config.seed, messages), contexts, 1, config.privacy
    )


class _Direct(Transport):
    """Calls the sites in this process, so that their errors reach the user."""

    def __init__(self, contexts: Mapping[str, DataContext], seed: int, messages: Messages) -> None:
        self.run, self.deployed = "", ()
        self._contexts, self._seed, self._messages = contexts, seed, messages

    def hosts(
        self, sites: Collection[str], least: int, seconds: float = math.inf
    ) -> dict[str, list[int]]:
        return {site: [0] for site in sites}

    def call(
        self, calls: Sequence[tuple[int, Call]], meanwhile: Callable[[], None] = lambda: None
    ) -> Iterator[Reply]:
        for _, call in calls:
            self._messages.append((call, serve_simulated(self._seed, self._serve, call)))
            yield self._messages[-1][1]

    def _serve(self, call: Call) -> Reply:
        (task,), (site,) = (task for task in OPENING_TASKS if task.name == call.task), call.sites
        return answer(task, self._contexts[site], call)
