"""The federation over a Flower grid: from sites to nodes, and from replies to checked results."""

import logging
import math
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from fedsift.config.registry import TRAINERS
from fedsift.config.schema import PrivacySettings
from fedsift.core.errors import RunError, StoreError
from fedsift.core.exact_sum import SCALE, ExactSum, largest_term
from fedsift.core.federation import Cohorts, Federation, Names, Summed
from fedsift.core.stats import SiteStats
from fedsift.core.task import Check, InvalidResult, Q, R, Shapes, Task, Values, check_tensors
from fedsift.messages import Call, Reply, pack_request
from fedsift.privacy.masks import CHECK, PUBLIC_KEY, UNMASK, MaskSpec, Secrets, unmask
from fedsift.runtime.transport import Transport

log = logging.getLogger(__name__)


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
    spent: float = 0  # the share of the budget that has, where rows are protected
    versions: dict[str, int] = field(default_factory=dict)  # of each site's accepted state
    failures: list[Failure] = field(default_factory=list)


@dataclass
class _Exchange:
    """One call of a task, from choosing its sites to accepting their answers."""

    task: Task[Any, Any]
    shapes: Shapes
    call: Call  # without its sites
    size: int  # of its arrays, in bytes
    hosts: dict[str, list[int]]
    failures: dict[str, str]
    values: dict[str, Values] = field(default_factory=dict)
    saved: list[str] = field(default_factory=list)
    logged: dict[str, dict[str, float]] = field(default_factory=dict)
    earlier_sites: list[str] = field(default_factory=list)  # see `SiteMasks.serve`
    traceback: str = ""
    fault: str = ""  # why it does not count, though enough sites answered


class GridFederation(Federation):
    """A simulation that keeps no transcript leaves the masks out, as they would only cancel."""

    def __init__(
        self,
        transport: Transport,
        sites: Mapping[str, SiteStats],
        quorum: float = 0,
        privacy: PrivacySettings = PrivacySettings(),  # noqa: B008  (it is frozen)
    ) -> None:
        self.transport, self.sites, self.ledger = transport, sites, Ledger()
        self.absent: dict[str, str] = {}  # sites that a simulation keeps from the round, and why
        self.meanwhile: Callable[[], None] = lambda: None  # is called while the sites work
        self.checkpointed: dict[str, int] = {}  # `Ledger.versions` at the last checkpoint
        self.shortfall = ""  # why the last exchange did not count, if some sites did answer
        self.answered: set[str] = set()  # in this round
        self._logged: dict[str, dict[str, float]] = {}  # in this round, by name and site
        self._traceback = ""  # the latest from a user's own code
        self._quorum, self._privacy, self._round = quorum, privacy, 0
        self._one_by_one = bool(transport.deployed) or privacy.transcript
        self._classes = max(len(site.counts) for site in sites.values())
        self._keys: Secrets = {}

    @classmethod
    def before_stats(
        cls, transport: Transport, sites: Iterable[str], quorum: float, privacy: PrivacySettings
    ) -> Self:
        """Return one for a run that is not open yet. Sums are masked unless they are to be open."""
        unknown = dict.fromkeys(sites, SiteStats(trainer=""))
        masked = privacy.level != "open" and len(unknown) >= privacy.least_sites
        level = {"level": "masked" if masked else "open"}
        return cls(transport, unknown, quorum, privacy.model_copy(update=level))

    def start_round(self, number: int) -> None:
        self._round, self.answered, self._logged = number, set(), {}

    def logged_means(self) -> dict[str, float]:
        """Return what the sites have logged in this round, averaged by their rows."""
        means = {}
        for name, own in sorted(self._logged.items()):
            rows = {site: max(self.sites[site].rows, 1) for site in sorted(own)}
            means[name] = sum(own[site] * n for site, n in rows.items()) / sum(rows.values())
        return means

    def wait_for(self, sites: Names) -> None:
        self.transport.hosts(sites, len(sites))

    def last_failure(self) -> str:
        cause = [f"{failure.site}: {failure.reason}" for failure in self.ledger.failures[-1:]]
        return f"{' '.join([self.shortfall, *cause])}\n\n{self._traceback}".strip()

    def sum(
        self, task: Task[Q, R], request: Q, sites: Names | None = None, cohorts: Cohorts = ()
    ) -> Summed[R] | None:
        exchange, total = self._begin(task, request, sites), ExactSum()
        if self._masks(task) and self._one_by_one:
            self._add_masked(exchange, total)
        else:
            for reply in self._replies(exchange, None if self._one_by_one else cohorts):
                total.add(reply.tensors)
        values = self._end(exchange)
        return Summed.of(task, total.total(), values) if values else None

    def gather(self, task: Task[Q, R], request: Q, sites: Names | None = None) -> dict[str, R]:
        if self._masks(task):
            raise RunError(f"Under privacy.level=masked, {task.name!r} can only be summed.")
        exchange, tensors = self._begin(task, request, sites), dict[str, Any]()
        for reply in self._replies(exchange, None if task.arrays or self._one_by_one else ()):
            tensors |= dict.fromkeys(reply.values, reply.tensors)
        return {site: task.join(tensors[site], own) for site, own in self._end(exchange).items()}

    def least_answers(self, task: Task[Any, Any], asked: int) -> int:
        least = self._privacy.least_sites if self._masks(task) else 1
        return max(least, math.ceil(self._quorum * asked - 1e-9))

    def _masks(self, task: Task[Any, Any]) -> bool:
        return self._privacy.level == "masked" and bool(task.arrays)

    def _begin(self, task: Task[Q, R], request: Q, sites: Names | None) -> _Exchange:
        sites = list(self.sites) if sites is None else sites
        self.ledger.exchanges += 1
        least = self.least_answers(task, len(sites))
        hosts = self.transport.hosts(sites, min(least, len(sites)))
        hosts = {site: nodes for site, nodes in hosts.items() if site not in self.absent}
        failures = {s: self.absent.get(s, "it is not connected") for s in sites if s not in hosts}
        fields, arrays, size = pack_request(request)
        numbers = self.ledger.exchanges, largest_term(max(1, len(sites)))
        call = Call(task.name, self._round, {}, *numbers, least=least, fields=fields, arrays=arrays)
        return _Exchange(task, task.shapes(request, self._classes), call, size, hosts, failures)

    def _replies(self, exchange: _Exchange, cohorts: Cohorts | None) -> Iterator[Reply]:
        """Call the sites, and yield the valid replies.

        With ``cohorts`` None, each site gets a call of its own, so that no node sums its arrays.
        """
        versions, stored, calls = self.ledger.versions, self.checkpointed, []
        for node, served, together in self._balance(exchange.hosts, cohorts or ()):
            for group in [[site] for site in served] if cohorts is None else [served]:
                states = {s: (versions.get(s, 0), stored.get(s, 0)) for s in group}
                calls.append((node, replace(exchange.call, sites=states, cohorts=together)))
        for (_, call), reply in zip(calls, self.transport.call(calls, self.meanwhile), strict=True):
            reply = self._checked(exchange, call, reply)
            exchange.values |= reply.values
            exchange.saved += reply.saved
            exchange.logged |= reply.logged
            exchange.earlier_sites = reply.earlier_sites or exchange.earlier_sites
            if reply.traceback and not self.transport.deployed:
                exchange.traceback = reply.traceback
            for site in call.sites.keys() - reply.values.keys():
                exchange.failures[site] = reply.failures.get(site, "it gave no answer")
            if reply.values:
                yield reply

    def _end(self, exchange: _Exchange) -> dict[str, Values]:
        """Return the sites' values, if the exchange counts."""
        ledger, values, least = self.ledger, exchange.values, exchange.call.least
        failures = sorted(exchange.failures.items())
        ledger.failures += [Failure(self._round, exchange.task.name, *f) for f in failures]
        ledger.bytes_down += len(exchange.hosts) * exchange.size
        each = 8 if self._masks(exchange.task) else 4
        ledger.bytes_up += len(values) * each * sum(map(math.prod, exchange.shapes.values()))
        self.shortfall = exchange.fault
        asked = len(exchange.hosts.keys() | exchange.failures.keys())
        if 0 < (able := len(values) or asked - len(failures)) < least:
            key = "sites.quorum" if least < self._quorum * asked + 1 else "privacy.least-sites"
            self.shortfall = f"Only {able} of {asked} sites answered, and {key} asks for {least}."
        if exchange.traceback and not self._traceback:
            log.warning("A site failed in %r.\n%s", exchange.task.name, exchange.traceback)
        self._traceback = exchange.traceback or self._traceback
        if self.shortfall:
            return {}
        self.answered |= values.keys()
        for site, own in exchange.logged.items():
            for name, value in own.items():
                self._logged.setdefault(name, {})[site] = value
        ledger.versions |= dict.fromkeys(exchange.saved, ledger.exchanges)
        return dict(sorted(values.items()))

    def _add_masked(self, exchange: _Exchange, total: ExactSum) -> None:
        """Play both steps of `privacy.masks`. Only the total can be checked, and no site's part."""
        hosts, call = exchange.hosts, exchange.call
        new = self._secrets(exchange, Call(PUBLIC_KEY), hosts.keys() - self._keys.keys())
        self._keys |= {site: own[site] for site, own in new.items()}
        keys = {site: self._keys[site] for site in sorted(hosts) if site in self._keys}
        exchange.hosts = {site: hosts[site] for site in keys}
        if len(keys) < call.least:
            return
        asked = replace(call, run=self.transport.run).digest()
        spec = MaskSpec(nonce=secrets.token_hex(16), question=asked, keys=keys, least=call.least)
        exchange.call, shares = replace(call, masks=spec.model_dump_json()), dict[str, Secrets]()
        for reply in self._replies(exchange, None):
            total.add(reply.tensors)
            shares |= dict.fromkeys(reply.values, reply.secrets)
        if exchange.earlier_sites and set(exchange.earlier_sites) < keys.keys():
            self._ask_earlier_sites(exchange, call, total)
            return
        if len(shares) < call.least:
            return
        second = Call(
            UNMASK, self._round, masks=exchange.call.masks, fields={"answered": [*shares]}
        )
        revealed = self._secrets(exchange, second, () if spec.needs_all else shares)
        try:
            unmask(total.partial, spec, shares, revealed)
            self._check_contents(exchange.task, total.partial, shares, SCALE)
        except InvalidResult as error:
            refusals = [f" {s}: {exchange.failures[s]}" for s in shares if s in exchange.failures]
            exchange.fault = f"The masked sum is invalid: {error}.{''.join(refusals[:1])}"
            return
        for site in shares:  # one that has died since it answered is in the total
            exchange.failures.pop(site, None)

    def _ask_earlier_sites(self, exchange: _Exchange, call: Call, total: ExactSum) -> None:
        """Start a masked sum again among the sites that answered it before the run was stopped."""
        earlier = exchange.earlier_sites
        for site in exchange.hosts:
            if site in earlier:
                exchange.failures.pop(site, None)
            else:
                exchange.failures[site] = "it was absent when this sum was first asked for"
        exchange.hosts = {site: exchange.hosts[site] for site in earlier}
        exchange.call = call
        exchange.values, exchange.saved, exchange.logged = {}, [], {}
        total.partial.clear()
        self._add_masked(exchange, total)

    def _secrets(self, exchange: _Exchange, call: Call, sites: Iterable[str]) -> dict[str, Secrets]:
        """Make one of the masks' own calls, and return the valid answers."""
        sites, found = sorted(sites), {}
        calls = [(exchange.hosts[site][0], replace(call, sites={site: ()})) for site in sites]
        for site, reply in zip(sites, self.transport.call(calls), strict=True):
            if _are_secrets(reply.secrets, exchange.hosts if call.masks else [site], call.task):
                found[site] = reply.secrets
            else:
                exchange.failures[site] = reply.failures.get(site, "its keys are invalid")
        return found

    def _checked(self, exchange: _Exchange, call: Call, reply: Reply) -> Reply:
        """Return a node's reply if it is valid, and else one in which all its sites have failed."""
        if reply.disk_failed and not self.transport.deployed:  # the disk is the run's own
            raise StoreError(*reply.failures.values())
        task, partial = exchange.task, len(call.sites) > 1 or bool(call.masks)
        shapes = exchange.shapes | ({CHECK: [1]} if call.masks else {}) if reply.values else {}
        try:
            if not reply.values.keys() <= call.sites.keys():
                raise InvalidResult("it answers for a site that it was not asked about")
            check_tensors(reply.tensors, shapes, call.largest, partial)
            stats = [self.sites[site] for site in reply.values]
            values = {
                site: task.checked_values(own, s.rows + s.held, self._classes)
                for (site, own), s in zip(reply.values.items(), stats, strict=True)
            }
            if not call.masks:
                self._check_contents(task, reply.tensors, values, SCALE if partial else 1)
            shared = call.masks and values and call.least < len(exchange.hosts)
            if shared and not _are_secrets(reply.secrets, exchange.hosts, call.task):
                raise InvalidResult("it lacks the shares of its mask")
        except InvalidResult as error:
            return Reply(failures=dict.fromkeys(call.sites, f"its reply is invalid: {error}"))
        tensors = {name: reply.tensors[name] for name in shapes}  # in the declared order
        return replace(reply, tensors=tensors, values=values)

    def _check_contents(
        self, task: Task[Any, Any], tensors: Any, sites: Iterable[str], unit: float
    ) -> None:
        if task.marks(Check):
            stats = [self.sites[site] for site in sites]
            heavy = any(s.trainer and TRAINERS[s.trainer].overweighs for s in stats)
            task.check_contents(tensors, math.inf if heavy else sum(s.rows for s in stats), unit)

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


def _are_secrets(found: Secrets, sites: Iterable[str], task: str) -> bool:
    form = "0[23][0-9a-f]{64}" if task == PUBLIC_KEY else "[0-9a-f]{1,64}"
    return found.keys() == set(sites) and all(re.fullmatch(form, s) for s in found.values())
