"""The server's end of an exchange: from sites to nodes, and from replies to one total."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from flwr.app import Message, Metadata

from fedsift.config.registry import TRAINERS
from fedsift.data.traits import Member
from fedsift.errors import StoreError
from fedsift.messages.checks import Unsound, check_figures, check_moments, check_sums
from fedsift.messages.link import AWAY, Link
from fedsift.messages.records import Figures, Order, Reply, Request
from fedsift.methods.exact_sum import SCALE, ExactSum, largest_term
from fedsift.models.network import State


class Failure(NamedTuple):
    round: int
    task: str
    site: str
    reason: str


class Courier:
    """Turns a request to sites into Flower messages, and their replies into a checked total."""

    def __init__(self, link: Link, members: Mapping[str, Member], quorum: float = 0) -> None:
        self.link = link
        self.members = members
        self.absent: dict[str, str] = {}  # sites that a simulation keeps from the round, and why
        self.failures: list[Failure] = []
        self.shortfall = ""  # why the last exchange did not count, if some sites did answer
        self.bytes = {"up": 0, "down": 0}  # of arrays, as if each site were a node of its own
        self.exchanges = 0
        self.versions: dict[str, int] = {}  # of each site's state, after its last counted answer
        self.checkpointed: dict[str, int] = {}  # the same, at the last checkpoint
        self._quorum = quorum
        self._request = Request("")
        self._sent: list[tuple[Metadata, list[str]]] = []
        self._reasons: dict[str, str] = {}
        self._least, self._largest = 1, 0.0

    def ask(
        self,
        request: Request,
        sites: Sequence[str],
        kind: str = "train",
        cohorts: Iterable[Sequence[str]] = (),
    ) -> list[Message]:
        """Return the messages for an exchange. Their replies go to `collect`."""
        self.exchanges += 1
        self._request, self._largest = request, largest_term(max(1, len(sites)))
        self._least = max(1, math.ceil(self._quorum * len(sites) - 1e-9))
        hosts = self.link.hosts(sites, min(self._least, len(sites)))
        absent = self.absent if request.round else {}  # round 0 sets up, and waits for everyone
        self._reasons = {s: absent.get(s, AWAY) for s in sites if s in absent or s not in hosts}
        hosts = {site: nodes for site, nodes in hosts.items() if site not in absent}
        self.bytes["down"] += len(hosts) * sum(array.nbytes for array in request.arrays.values())
        messages, self._sent = [], []
        for node, loads in self._balance(hosts, cohorts).items():
            served = [site for load in loads for site in load]
            together = [load for load in loads if len(load) > 1]
            for group in [[site] for site in served] if request.apart else [served]:
                states = {s: (self.versions.get(s, 0), self.checkpointed.get(s, 0)) for s in group}
                order = Order(request, states, self.exchanges, self._largest, cohorts=together)
                messages.append(self.link.message(node, order, kind))
                self._sent.append((messages[-1].metadata, group))
        return messages

    def collect(self, messages: Iterable[Message]) -> Reply:
        """Total the replies to the last `ask`. A site without a sound answer is left out.

        Short of the quorum, all are.
        """
        request, failures, total = self._request, self._reasons, ExactSum()
        figures: dict[str, Figures] = {}
        by_site: dict[str, State] = {}
        saved: list[str] = []
        replies = {message.metadata.reply_to_message_id: message for message in messages}
        for sent, served in self._sent:
            reply = self._checked(self.link.opened(replies.pop(sent.message_id, None)), served)
            total.add(reply.sums)
            figures |= reply.figures
            saved += reply.saved
            missing = (site for site in served if site not in reply.figures)
            failures |= {site: reply.failures.get(site, "it gave no answer") for site in missing}
            if request.apart:
                by_site |= dict.fromkeys(reply.figures, reply.sums)

        failures, figures = dict(sorted(failures.items())), dict(sorted(figures.items()))
        self.failures += [Failure(request.round, request.task, *item) for item in failures.items()]
        self.bytes["up"] += len(figures) * 4 * sum(map(math.prod, request.expects.values()))
        self.shortfall = ""
        if 0 < len(figures) < self._least:
            self.shortfall = (
                f"Only {len(figures)} of {len(figures) + len(failures)} sites answered, and "
                f"sites.quorum asks for {self._least}."
            )
            return Reply({}, {}, failures)
        self.versions |= dict.fromkeys(saved, self.exchanges)
        by_site = {site: by_site[site] for site in figures if site in by_site}
        return Reply(total.total(), figures, failures, by_site)

    def exchange(self, request: Request, sites: Sequence[str] | None = None) -> Reply:
        """Ask these sites, or all, and wait for the total."""
        messages = self.ask(request, sites or list(self.members), "query")
        return self.collect(self.link.deliver(messages))

    def last_trouble(self) -> str:
        """Say why the last exchange did not count."""
        cause = [f"{failure.site}: {failure.reason}" for failure in self.failures[-1:]]
        return " ".join([self.shortfall, *cause]).strip()

    def _checked(self, reply: Reply | str, served: list[str]) -> Reply:
        """Return a node's reply if it is sound, and else one in which all its sites have failed."""
        if isinstance(reply, str):
            return Reply({}, {}, dict.fromkeys(served, reply))
        if reply.disk_failed and not self.link.deployed:  # the disk is the run's own
            raise StoreError(*reply.failures.values())
        request, partial = self._request, len(served) > 1
        try:
            if not reply.figures.keys() <= set(served):
                raise Unsound("it answers for a site that it was not asked about")
            check_sums(reply.sums, request.expects if reply.figures else {}, self._largest, partial)
            for site, figures in reply.figures.items():
                member = self.members[site]
                check_figures(figures, request.tells, member.rows + member.held, len(member.counts))
            members = [self.members[site] for site in reply.figures]
            rows = sum(math.inf if TRAINERS[m.trainer].overweighs else m.rows for m in members)
            check_moments(reply.sums, rows, SCALE if partial else 1)
        except Unsound as error:
            return Reply({}, {}, dict.fromkeys(served, f"its reply is unsound: {error}"))
        return reply

    def _balance(
        self, hosts: dict[str, list[int]], cohorts: Iterable[Sequence[str]]
    ) -> dict[int, list[list[str]]]:
        """Give each cohort or lone site, largest first, to the least loaded node that has it."""
        loads = [present for each in cohorts if (present := [s for s in each if s in hosts])]
        grouped = {site for load in loads for site in load}
        loads += [[site] for site in hosts if site not in grouped]
        sized = [(sum(self.members[site].rows + 1 for site in load), load) for load in loads]
        served: dict[int, list[list[str]]] = {}
        work: dict[int, int] = {}
        for size, load in sorted(sized, key=lambda pair: -pair[0]):
            node = min(hosts[load[0]], key=lambda node: work.get(node, 0))
            served.setdefault(node, []).append(load)
            work[node] = work.get(node, 0) + size
        return served
