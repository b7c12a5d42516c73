"""The federation over a Flower grid: from sites to nodes, and from replies to checked results."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fedsift.config.registry import TRAINERS
from fedsift.core.errors import StoreError
from fedsift.core.exact_sum import SCALE, ExactSum, largest_term
from fedsift.core.federation import Cohorts, Federation, Names, Summed
from fedsift.core.stats import SiteStats
from fedsift.core.task import Check, InvalidResult, Q, R, Shapes, Task, Values, check_tensors
from fedsift.runtime.records import Call, Reply, pack_request
from fedsift.runtime.transport import Transport

Take = Callable[[Reply], None]


class Failure(NamedTuple):
    round: int
    task: str
    site: str
    reason: str


@dataclass
class Ledger:
    """What has passed so far. A checkpoint holds it."""

    exchanges: int = 0
    bytes_up: int = 0  # of arrays, as if each site were a node of its own
    bytes_down: int = 0
    releases: int = 0  # the sums that have spent privacy
    versions: dict[str, int] = field(default_factory=dict)  # of each site's accepted state
    failures: list[Failure] = field(default_factory=list)


class GridFederation(Federation):
    def __init__(
        self, transport: Transport, sites: Mapping[str, SiteStats], quorum: float = 0
    ) -> None:
        self.transport, self.sites, self.ledger = transport, sites, Ledger()
        self.absent: dict[str, str] = {}  # sites that a simulation keeps from the round, and why
        self.meanwhile: Callable[[], None] = lambda: None  # is called while the sites work
        self.checkpointed: dict[str, int] = {}  # `Ledger.versions` at the last checkpoint
        self.shortfall = ""  # why the last exchange did not count, if some sites did answer
        self._quorum, self._round = quorum, 0
        self._classes = max(len(site.counts) for site in sites.values())

    def start_round(self, number: int) -> None:
        self._round = number

    def wait_for(self, sites: Names) -> None:
        self.transport.hosts(sites, len(sites))

    def last_failure(self) -> str:
        cause = [f"{failure.site}: {failure.reason}" for failure in self.ledger.failures[-1:]]
        return " ".join([self.shortfall, *cause]).strip()

    def sum(
        self, task: Task[Q, R], request: Q, sites: Names | None = None, cohorts: Cohorts = ()
    ) -> Summed[R] | None:
        total = ExactSum()
        cohorts = () if self.transport.deployed else cohorts
        values = self._exchange(task, request, sites, lambda r: total.add(r.tensors), cohorts)
        return Summed.of(task, total.total(), values) if values else None

    def gather(self, task: Task[Q, R], request: Q, sites: Names | None = None) -> dict[str, R]:
        tensors: dict[str, Any] = {}

        def keep(reply: Reply) -> None:
            tensors.update(dict.fromkeys(reply.values, reply.tensors))

        values = self._exchange(task, request, sites, keep, None if task.arrays else ())
        return {site: task.join(tensors[site], own) for site, own in values.items()}

    def _exchange(
        self, task: Task[Q, R], request: Q, sites: Names | None, take: Take, cohorts: Cohorts | None
    ) -> dict[str, Values]:
        """Hand each valid reply to ``take``. Return the sites' values, if they are a quorum.

        With ``cohorts`` None, each site gets a call of its own, so that no node sums its arrays.
        """
        sites, ledger = list(self.sites) if sites is None else sites, self.ledger
        ledger.exchanges += 1
        least = max(1, math.ceil(self._quorum * len(sites) - 1e-9))
        hosts = self.transport.hosts(sites, min(least, len(sites)))
        hosts = {site: nodes for site, nodes in hosts.items() if site not in self.absent}
        failures = {s: self.absent.get(s, "it is not connected") for s in sites if s not in hosts}

        (fields, arrays, size), shapes = pack_request(request), task.shapes(request, self._classes)
        largest, stored, calls = largest_term(max(1, len(sites))), self.checkpointed, []
        for node, served, together in self._balance(hosts, cohorts or ()):
            for group in [[site] for site in served] if cohorts is None else [served]:
                states = {s: (ledger.versions.get(s, 0), stored.get(s, 0)) for s in group}
                header = task.name, self._round, states, ledger.exchanges, largest, together
                calls.append((node, Call(*header, fields=fields, arrays=arrays)))

        values, saved = dict[str, Values](), list[str]()
        for (_, call), reply in zip(calls, self.transport.call(calls, self.meanwhile), strict=True):
            reply = self._checked(task, shapes, call, reply)
            take(reply)
            values |= reply.values
            saved += reply.saved
            missing = (site for site in call.sites if site not in reply.values)
            failures |= {site: reply.failures.get(site, "it gave no answer") for site in missing}

        ledger.failures += [Failure(self._round, task.name, *f) for f in sorted(failures.items())]
        ledger.bytes_down += len(hosts) * size
        ledger.bytes_up += len(values) * 4 * sum(map(math.prod, shapes.values()))
        self.shortfall = ""
        if 0 < len(values) < least:
            self.shortfall = (
                f"Only {len(values)} of {len(values) + len(failures)} sites answered, and "
                f"sites.quorum asks for {least}."
            )
            return {}
        ledger.versions |= dict.fromkeys(saved, ledger.exchanges)
        return dict(sorted(values.items()))

    def _checked(self, task: Task[Q, R], shapes: Shapes, call: Call, reply: Reply) -> Reply:
        """Return a node's reply if it is valid, and else one in which all its sites have failed."""
        if reply.disk_failed and not self.transport.deployed:  # the disk is the run's own
            raise StoreError(*reply.failures.values())
        partial = len(call.sites) > 1
        try:
            if not reply.values.keys() <= call.sites.keys():
                raise InvalidResult("it answers for a site that it was not asked about")
            check_tensors(reply.tensors, shapes if reply.values else {}, call.largest, partial)
            stats = [self.sites[site] for site in reply.values]
            values = {
                site: task.checked_values(own, s.rows + s.held, self._classes)
                for (site, own), s in zip(reply.values.items(), stats, strict=True)
            }
            if task.marks(Check):
                rows = sum(math.inf if TRAINERS[s.trainer].overweighs else s.rows for s in stats)
                task.check_contents(reply.tensors, rows, SCALE if partial else 1)
        except InvalidResult as error:
            return Reply(failures=dict.fromkeys(call.sites, f"its reply is invalid: {error}"))
        tensors = {name: reply.tensors[name] for name in shapes if values}  # in the declared order
        return Reply(tensors, values, reply.failures, reply.saved)

    def _balance(
        self, hosts: dict[str, list[int]], cohorts: Cohorts
    ) -> Iterator[tuple[int, list[str], list[list[str]]]]:
        """Give each cohort or lone site, largest first, to the least loaded node that has it.

        Yield each node, its sites, and the cohorts among them.
        """
        loads = [present for each in cohorts if (present := [s for s in each if s in hosts])]
        grouped = {site for load in loads for site in load}
        loads += [[site] for site in hosts if site not in grouped]
        sized = [(sum(self.sites[site].rows + 1 for site in load), load) for load in loads]
        served: dict[int, list[list[str]]] = {}
        work: dict[int, int] = {}
        for size, load in sorted(sized, key=lambda pair: -pair[0]):
            node = min(hosts[load[0]], key=lambda node: work.get(node, 0))
            served.setdefault(node, []).append(load)
            work[node] = work.get(node, 0) + size
        for node, own in served.items():
            yield node, [s for load in own for s in load], [load for load in own if len(load) > 1]
