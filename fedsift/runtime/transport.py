"""The server's connection to the nodes: it finds their sites, and exchanges messages with them."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from flwr.app import Message
from flwr.serverapp import Grid

from fedsift.core.errors import RunError, one_line, some
from fedsift.messages import ROLL_CALL, Call, Reply
from fedsift.runtime.internals.flower import says_node_has_gone

DISCONNECTED = "it was stopped, or its connection was lost"  # the reason of such a site's failure

_CONNECT_POLL_SECONDS = 0.1
_MIN_REPLY_POLL_SECONDS = 0.01
_MAX_REPLY_POLL_SECONDS = 0.2

log = logging.getLogger("flwr")


class Transport:
    """Sends calls to nodes through a Flower grid, and collects their replies.

    In a simulation, any node serves any site, and a node that fails ends the run. In a deployment,
    each site is a node of its own that may be slow, die and return, and then only its calls fail.

    Attributes:
        run: What every call carries as its `Call.run`.
        deployed: The names of the deployed sites. It is empty in a simulation.
        timeout: The seconds to wait for nodes to connect and, in a deployment, for replies.
        listener: Is given every call with its reply, as for a transcript.
        wait_listener: Is told which deployed sites are awaited, and for how many seconds at most.
            Once the wait is over, it is given no sites.
        public_keys: By site, the key for masks that it has named, in hexadecimal.
    """

    def __init__(
        self, grid: Grid, run: str = "", deployed: Sequence[str] = (), timeout: float = 120
    ) -> None:
        self.run = run
        self.deployed = deployed
        self.timeout = timeout
        self.listener: Callable[[Call, Reply], None] = lambda call, reply: None
        self.wait_listener: Callable[[list[str], float], None] = lambda sites, seconds: None
        self.public_keys: dict[str, str] = {}
        self._grid = grid
        self._known_runs: dict[int, str] = {}  # by deployed node, the `run` that it has stored
        self._sites_by_node: dict[int, Collection[str]] = {}  # from the roll call

    def hosts(
        self, sites: Collection[str], min_sites: int, seconds: float = math.inf
    ) -> dict[str, list[int]]:
        """Wait for sites to connect, and return the nodes that can serve each.

        Args:
            sites: The sites to look for.
            min_sites: The number of connected sites at which the wait ends.
            seconds: The longest wait, if that is to be less than the timeout.

        Returns:
            The ids of the nodes for each site that has any. After a timeout, there are fewer
            such sites than were waited for.
        """
        deadline = time.monotonic() + min(seconds, self.timeout)
        last_absent: list[str] = []
        while True:
            hosts = self._current_hosts(sites)
            if len(hosts) >= min_sites or time.monotonic() > deadline:
                break
            absent = [site for site in sites if site not in hosts]
            if self.deployed and absent != last_absent:
                log.info("Waiting for %s to connect.", some(absent))
                self.wait_listener(absent, deadline - time.monotonic())
            last_absent = absent
            time.sleep(_CONNECT_POLL_SECONDS)
        if last_absent:
            self.wait_listener([], 0)
        return hosts

    def call(
        self, calls: Sequence[tuple[int, Call]], meanwhile: Callable[[], None] = lambda: None
    ) -> Iterator[Reply]:
        """Send each call to its node, and yield the replies in the same order.

        Args:
            calls: Pairs of a node's id and its call.
            meanwhile: Is called once the calls are out, while the nodes work.

        Yields:
            A reply for every call. If none came that can be read, it fails all the call's sites.
        """
        messages = [self._to_message(node, call) for node, call in calls]
        responses = {
            response.metadata.reply_to_message_id: response
            for response in self._exchange(messages, meanwhile)
        }
        for message, (node, call) in zip(messages, calls, strict=True):
            # Each response is dropped as it is read, to free its arrays.
            reply = self._to_reply(call, responses.pop(message.metadata.message_id, None))
            if self.deployed and call.task != ROLL_CALL:
                self._known_runs[node] = self.run if reply.values else ""
            self.listener(replace(call, run=self.run), reply)
            yield reply

    def _to_message(self, node: int, call: Call) -> Message:
        # It expires, so that a node that returns does not get a call that nobody awaits.
        ttl = self.timeout + 5 if self.deployed else None
        # The description is often larger than all else in a call.
        is_described = self._known_runs.get(node) == self.run
        content = replace(call, run="" if is_described else self.run).to_record()
        message_type = "train" if call.task == "train" else "query"
        return Message(content, node, message_type, ttl=ttl, group_id=str(call.round))

    def _exchange(self, messages: list[Message], meanwhile: Callable[[], None]) -> list[Message]:
        """Push messages, and return the responses that come in time.

        Flower's own loop for this would look only every 3 s.
        """
        started = time.monotonic()
        deadline = started + self.timeout if self.deployed else math.inf
        pending_ids = set(filter(None, self._grid.push_messages(messages)))
        meanwhile()

        responses: list[Message] = []
        while pending_ids:
            pull_started = time.monotonic()
            arrived = list(self._grid.pull_messages(list(pending_ids)))
            responses += arrived
            pending_ids -= {response.metadata.reply_to_message_id for response in arrived}
            if pull_started > deadline:
                break
            if not arrived:
                # A deployment's pull has waited already. Any other grid is polled, often at first.
                waited = pull_started - started
                interval = min(_MIN_REPLY_POLL_SECONDS + waited / 10, _MAX_REPLY_POLL_SECONDS)
                time.sleep(max(0, pull_started + interval - time.monotonic()))
        return responses

    def _to_reply(self, call: Call, response: Message | None) -> Reply:
        """Return a response's content, or a failure that says why there is none."""
        if response is None:
            return _failure(call, f"no reply came within {self.timeout:g} s")
        if self.deployed and says_node_has_gone(response):
            return _failure(call, DISCONNECTED)
        if response.has_error():
            last_line = (response.error.reason or "").strip().rpartition("\n")[2]
            reason = one_line(last_line) or "an error"
            if not self.deployed:
                raise RunError(f"A node failed: {reason}")
            return _failure(call, reason)
        try:
            return Reply.from_record(response.content)
        except Exception as error:  # A parser may raise anything at a malformed reply.
            return _failure(call, f"its reply cannot be read ({type(error).__name__})")

    def _current_hosts(self, sites: Collection[str]) -> dict[str, list[int]]:
        sites_by_node = self._connected_nodes()
        hosts = {}
        for site in sites:
            nodes = [node for node, hosted in sites_by_node.items() if site in hosted]
            if nodes:
                # A deployed node that has died counts as connected for a while, beside its
                # successor. So only the newest is used.
                hosts[site] = nodes[-1:] if self.deployed else nodes
        return hosts

    def _connected_nodes(self) -> dict[int, Collection[str]]:
        """Return the sites that each connected node hosts, in the grid's order of the nodes."""
        node_names = {node.node_id: node.name for node in self._grid.get_nodes()}
        if self.deployed:
            # A node whose key was registered under a name is that site, and can speak for no other.
            for node, name in node_names.items():
                if name:
                    self._sites_by_node[node] = [name]

        unknown_nodes = sorted(node_names.keys() - self._sites_by_node.keys())
        if unknown_nodes:
            replies = self.call([(node, Call(ROLL_CALL)) for node in unknown_nodes])
            for node, reply in zip(unknown_nodes, replies, strict=True):
                claimed_sites = set(reply.values)
                if self.deployed:  # A node without a name cannot claim a registered site.
                    claimed_sites -= set(node_names.values())
                self._sites_by_node[node] = claimed_sites
        return {node: self._sites_by_node[node] for node in node_names}


def _failure(call: Call, reason: str) -> Reply:
    return Reply(failures=dict.fromkeys(call.sites, reason))
