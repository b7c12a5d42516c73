"""The federation over a Flower grid: who is asked, whether enough answered, and the ledger.

Each `sum` or `gather` begins an `Exchange`, which sends the calls and checks the replies, and then
ends it by applying the quorum. `masked_sum` adds the messages of the masks.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from typing_extensions import override

from fedsift.config.schema import PrivacySettings
from fedsift.core.errors import RunError
from fedsift.core.exact_sum import ExactSum, largest_term
from fedsift.core.federation import Cohorts, SiteNames, Summed
from fedsift.core.stats import SiteStats
from fedsift.core.task import FieldValues, Q, R, Task
from fedsift.core.tensors import Tensors
from fedsift.messages import Call, Reply, pack_request
from fedsift.privacy.differential import AccountedFederation
from fedsift.runtime.exchange import Exchange
from fedsift.runtime.masked_sum import masked_sum
from fedsift.runtime.transport import Transport

log = logging.getLogger(__name__)


class Failure(NamedTuple):
    """A site that was left out of an exchange, and why."""

    round: int
    task: str
    site: str
    reason: str


@dataclass
class Ledger:
    """The record of a run's exchanges. A checkpoint holds it.

    Attributes:
        exchanges: How many have begun.
        bytes_up: The size of the arrays from the sites, as if each site were a node of its own.
        bytes_down: The same, to the sites.
        releases: Under differential privacy for sites, the number of noisy sums.
        spent: Under differential privacy for rows, the share of the budget that is spent.
        versions: By site, the version of its state that the server has accepted.
        failures: Every failure so far, in order.
    """

    exchanges: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    releases: int = 0
    spent: float = 0
    versions: dict[str, int] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)


class GridFederation(AccountedFederation):
    """The sites of a run, reached through Flower's nodes.

    A simulation that keeps no transcript leaves the masks out, as they would only cancel.

    Args:
        transport: The connection to the nodes.
        sites: Each site's totals.
        quorum: The share of the sites asked that must answer for an exchange to count.
        privacy: Decides whether sums are masked, and over how many sites.

    Attributes:
        ledger: The record of the exchanges so far.
        absent: The sites that a simulation keeps out of this round, and why.
        meanwhile: Is called while the sites work.
        checkpointed: `Ledger.versions` at the last checkpoint.
        shortfall: Why the last exchange did not count, if some sites did answer.
        answered: The sites whose answers have counted in this round.
    """

    ledger: Ledger

    def __init__(
        self,
        transport: Transport,
        sites: Mapping[str, SiteStats],
        quorum: float = 0,
        privacy: PrivacySettings = PrivacySettings(),  # noqa: B008  (it is frozen)
    ) -> None:
        self.transport = transport
        self.sites = sites
        self.ledger = Ledger()
        self.absent: dict[str, str] = {}
        self.meanwhile: Callable[[], None] = lambda: None
        self.checkpointed: dict[str, int] = {}
        self.shortfall = ""
        self.answered: set[str] = set()

        self._quorum = quorum
        self._privacy = privacy
        self._calls_each_site = bool(transport.deployed) or privacy.transcript
        self._class_count = max(len(site.counts) for site in sites.values())
        self._round = 0
        self._logged: dict[str, dict[str, float]] = {}  # in this round, by name and site
        self._traceback = ""  # the latest from a user's own code

    @classmethod
    def before_stats(
        cls, transport: Transport, sites: Iterable[str], quorum: float, privacy: PrivacySettings
    ) -> Self:
        """Return a federation for opening a run, when the sites' totals are not known yet.

        Its sums are masked, unless ``privacy.level`` is open or there are too few sites.
        """
        blank_stats = dict.fromkeys(sites, SiteStats(trainer=""))
        is_masked = privacy.level != "open" and len(blank_stats) >= privacy.least_sites
        resolved = privacy.model_copy(update={"level": "masked" if is_masked else "open"})
        return cls(transport, blank_stats, quorum, resolved)

    @override
    def sum(
        self, task: Task[Q, R], request: Q, sites: SiteNames | None = None, cohorts: Cohorts = ()
    ) -> Summed[R] | None:
        exchange = self._begin(task, request, sites)
        if not self._calls_each_site:
            total = _add_arrays(exchange.ask_nodes(cohorts))
        elif self._is_masked(task):
            total = masked_sum(exchange)
        else:
            total = _add_arrays(exchange.ask_each_site())
        values = self._end(exchange)
        if not values:
            return None
        return Summed.of(task, total.total(), values)

    @override
    def gather(self, task: Task[Q, R], request: Q, sites: SiteNames | None = None) -> dict[str, R]:
        if self._is_masked(task):
            raise RunError(f"Under privacy.level=masked, {task.name!r} can only be summed.")
        exchange = self._begin(task, request, sites)
        if task.arrays or self._calls_each_site:
            replies = exchange.ask_each_site()
        else:
            replies = exchange.ask_nodes()
        tensors: dict[str, Tensors] = {}
        for reply in replies:
            for site in reply.values:
                tensors[site] = reply.tensors
        values = self._end(exchange)
        return {site: task.join(tensors[site], values[site]) for site in values}

    @override
    def min_answers(self, task: Task[Any, Any], asked: int) -> int:
        for_masks = self._privacy.least_sites if self._is_masked(task) else 1
        for_quorum = math.ceil(self._quorum * asked - 1e-9)
        return max(for_masks, for_quorum)

    @override
    def start_round(self, number: int) -> None:
        self._round = number
        self.answered = set()
        self._logged = {}

    @override
    def wait_for(self, sites: SiteNames) -> None:
        self.transport.hosts(sites, len(sites))

    @override
    def last_failure(self) -> str:
        cause = self.shortfall
        if self.ledger.failures:
            failure = self.ledger.failures[-1]
            cause += f" {failure.site}: {failure.reason}"
        return f"{cause}\n\n{self._traceback}".strip()

    def logged_means(self) -> dict[str, float]:
        """Return the figures that sites have logged in this round, averaged by the sites' rows."""
        means = {}
        for name, by_site in sorted(self._logged.items()):
            weights = {site: max(self.sites[site].rows, 1) for site in sorted(by_site)}
            weighted = sum(by_site[site] * weight for site, weight in weights.items())
            means[name] = weighted / sum(weights.values())
        return means

    def _is_masked(self, task: Task[Any, Any]) -> bool:
        return self._privacy.level == "masked" and bool(task.arrays)

    def _begin(self, task: Task[Q, R], request: Q, sites: SiteNames | None) -> Exchange:
        """Wait until enough of the sites are connected, and prepare their call."""
        if sites is None:
            sites = list(self.sites)
        self.ledger.exchanges += 1
        min_answers = self.min_answers(task, len(sites))
        connected = self.transport.hosts(sites, min(min_answers, len(sites)))
        hosts = {site: nodes for site, nodes in connected.items() if site not in self.absent}
        failures = {
            site: self.absent.get(site, "it is not connected")
            for site in sites
            if site not in hosts
        }
        versions = {
            site: (self.ledger.versions.get(site, 0), self.checkpointed.get(site, 0))
            for site in hosts
        }
        fields, arrays, request_bytes = pack_request(request)
        call = Call(
            task=task.name,
            round=self._round,
            exchange=self.ledger.exchanges,
            largest=largest_term(max(1, len(sites))),
            least=min_answers,
            fields=fields,
            arrays=arrays,
        )
        return Exchange(
            task=task,
            call=call,
            shapes=task.shapes(request, self._class_count),
            request_bytes=request_bytes,
            hosts=hosts,
            versions=versions,
            stats=self.sites,
            class_count=self._class_count,
            transport=self.transport,
            meanwhile=self.meanwhile,
            failures=failures,
        )

    def _end(self, exchange: Exchange) -> dict[str, FieldValues]:
        """Return the sites' values in the order of their names, if the exchange counts."""
        self._record_traffic(exchange)
        self._record_failures(exchange)
        self.shortfall = self._missed_quorum(exchange) or exchange.fault
        if self.shortfall:
            return {}

        self.answered.update(exchange.values)
        for site, figures in exchange.logged.items():
            for name, value in figures.items():
                self._logged.setdefault(name, {})[site] = value
        for site in exchange.saved:
            self.ledger.versions[site] = self.ledger.exchanges
        return dict(sorted(exchange.values.items()))

    def _record_traffic(self, exchange: Exchange) -> None:
        entries = sum(math.prod(shape) for shape in exchange.shapes.values())
        bytes_per_entry = 8 if self._is_masked(exchange.task) else 4
        self.ledger.bytes_up += len(exchange.values) * bytes_per_entry * entries
        self.ledger.bytes_down += len(exchange.hosts) * exchange.request_bytes

    def _record_failures(self, exchange: Exchange) -> None:
        for site, reason in sorted(exchange.failures.items()):
            self.ledger.failures.append(Failure(self._round, exchange.task.name, site, reason))
        if exchange.traceback:
            if not self._traceback:  # only the first is logged
                log.warning("A site failed in %r.\n%s", exchange.task.name, exchange.traceback)
            self._traceback = exchange.traceback

    def _missed_quorum(self, exchange: Exchange) -> str:
        """Say which setting asked for more answers, if there were some but too few."""
        needed = exchange.call.least
        asked = len(exchange.hosts.keys() | exchange.failures.keys())
        # A masked sum is not even sent to too few sites. Those that were ready count here.
        answers = len(exchange.values) or asked - len(exchange.failures)
        if not 0 < answers < needed:
            return ""
        key = "sites.quorum" if needed < self._quorum * asked + 1 else "privacy.least-sites"
        return f"Only {answers} of {asked} sites answered, and {key} asks for {needed}."


def _add_arrays(replies: Iterable[Reply]) -> ExactSum:
    total = ExactSum()
    for reply in replies:
        total.add(reply.tensors)
    return total
