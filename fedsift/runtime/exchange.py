"""One exchange: a task goes to some sites, and their replies are checked as they come."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fedsift.config.registry import TRAINERS
from fedsift.core.errors import StoreError
from fedsift.core.exact_sum import SCALE
from fedsift.core.federation import Cohorts
from fedsift.core.result_fields import Check, Shapes
from fedsift.core.stats import SiteStats
from fedsift.core.task import FieldValues, InvalidResult, Task, check_tensors
from fedsift.core.tensors import Tensors
from fedsift.messages import Call, Reply
from fedsift.privacy.masks import CHECK, PUBLIC_KEY, Secrets
from fedsift.runtime.transport import DISCONNECTED, Transport

# The wait for a restarted site. It can be short, as the server learns that a site was killed when
# the site's new process begins to connect.
_RESTART_SECONDS = 5


@dataclass(kw_only=True)
class Exchange:
    """One call of a task, and what has come of it so far.

    Attributes:
        task: The task that the sites run.
        call: What every node is sent, without the sites that it is to serve.
        shapes: The shapes of the arrays that each site must send.
        request_bytes: The size of the request's arrays.
        hosts: For each site that is asked and can be reached, the nodes that can serve it.
        versions: For each of those sites, the versions of its state, as in `Call.sites`.
        stats: The totals of all sites, which bound what they can truthfully send.
        class_count: The number of classes.
        transport: The connection to the nodes.
        meanwhile: What the server does while the sites work.
        failures: By site, why it is left out.
        values: By site with a valid answer, the values in its result.
        saved: The sites that have stored a new state.
        logged: By site, the figures from `Site.log`.
        earlier_sites: The sites among which a masked sum may be repeated: see `SiteMasks.serve`.
        traceback: In a simulation, the latest from a user's own code.
        fault: Why the exchange does not count, though enough sites answered.
    """

    task: Task[Any, Any]
    call: Call
    shapes: Shapes
    request_bytes: int
    hosts: dict[str, list[int]]
    versions: dict[str, tuple[int, int]]
    stats: Mapping[str, SiteStats]
    class_count: int
    transport: Transport
    meanwhile: Callable[[], None]

    failures: dict[str, str]
    values: dict[str, FieldValues] = field(default_factory=dict)
    saved: list[str] = field(default_factory=list)
    logged: dict[str, dict[str, float]] = field(default_factory=dict)
    earlier_sites: list[str] = field(default_factory=list)
    traceback: str = ""
    fault: str = ""

    def ask_nodes(self, cohorts: Cohorts = ()) -> Iterator[Reply]:
        """Send each node one call, and yield the valid replies. A node sums its sites' arrays."""
        calls = []
        for node, groups in assign_to_nodes(self.hosts, self.stats, cohorts).items():
            sites = {site: self.versions[site] for group in groups for site in group}
            together = [group for group in groups if len(group) > 1]
            calls.append((node, replace(self.call, sites=sites, cohorts=together)))
        return self._valid_replies(calls)

    def ask_each_site(self) -> Iterator[Reply]:
        """Send each site a call of its own, so that no node sums, and yield the valid replies.

        A deployed site that was restarted in the midst of a task is asked once more, as it may
        otherwise lose its audit. That is not done for arrays, which a site may send only once.
        """
        yield from self._ask_one_by_one(self.hosts)
        gone = [site for site, reason in self.failures.items() if reason == DISCONNECTED]
        if gone and not self.shapes:
            restarted = self.transport.hosts(gone, len(gone), _RESTART_SECONDS)
            for site in restarted:
                del self.failures[site]
            yield from self._ask_one_by_one(restarted)

    def _ask_one_by_one(self, hosts: Mapping[str, list[int]]) -> Iterator[Reply]:
        calls = []
        for node, groups in assign_to_nodes(hosts, self.stats, ()).items():
            for (site,) in groups:
                call = replace(self.call, sites={site: self.versions[site]}, cohorts=[])
                calls.append((node, call))
        return self._valid_replies(calls)

    def check_contents(self, tensors: Tensors, sites: Iterable[str], unit: float) -> None:
        """Apply the task's `Check`s to a sum over these sites, in which ``unit`` stands for 1."""
        if not self.task.marks(Check):
            return
        stats = [self.stats[site] for site in sites]
        max_weight: float = sum(site.rows for site in stats)
        if any(site.trainer and TRAINERS[site.trainer].has_heavy_rows for site in stats):
            max_weight = math.inf
        self.task.check_contents(tensors, max_weight, unit)

    def _valid_replies(self, calls: list[tuple[int, Call]]) -> Iterator[Reply]:
        replies = self.transport.call(calls, self.meanwhile)
        for (_, call), unchecked in zip(calls, replies, strict=True):
            if unchecked.disk_failed and not self.transport.deployed:  # the run's own disk
                raise StoreError(*unchecked.failures.values())
            try:
                reply = self._validated(call, unchecked)
            except InvalidResult as error:
                reply = Reply(failures=dict.fromkeys(call.sites, f"its reply is invalid: {error}"))
            self._record(call, reply)
            if reply.values:
                yield reply

    def _validated(self, call: Call, reply: Reply) -> Reply:
        """Return a node's reply with the declared types and order, or raise `InvalidResult`."""
        if not reply.values.keys() <= call.sites.keys():
            raise InvalidResult("it answers for a site that it was not asked about")

        shapes: Shapes = {}
        if reply.values:
            shapes.update(self.shapes)
            if call.masks:
                shapes[CHECK] = [1]
        is_fixed_point = len(call.sites) > 1 or bool(call.masks)
        check_tensors(reply.tensors, shapes, call.largest, is_fixed_point)

        values = {}
        for site, unchecked in reply.values.items():
            rows = self.stats[site].rows + self.stats[site].held
            values[site] = self.task.checked_values(unchecked, rows, self.class_count)

        if not call.masks:  # masked arrays can be checked only in their total
            self.check_contents(reply.tensors, values, SCALE if is_fixed_point else 1)
        has_self_mask = call.masks and values and call.least < len(self.hosts)
        if has_self_mask and not are_valid_secrets(reply.secrets, self.hosts, call.task):
            raise InvalidResult("it lacks the shares of its mask")

        tensors = {name: reply.tensors[name] for name in shapes}
        return replace(reply, tensors=tensors, values=values)

    def _record(self, call: Call, reply: Reply) -> None:
        self.values.update(reply.values)
        self.saved.extend(reply.saved)
        self.logged.update(reply.logged)
        if reply.earlier_sites:
            self.earlier_sites = reply.earlier_sites
        if reply.traceback and not self.transport.deployed:
            self.traceback = reply.traceback
        for site in call.sites.keys() - reply.values.keys():
            self.failures[site] = reply.failures.get(site, "it gave no answer")


def assign_to_nodes(
    hosts: Mapping[str, list[int]], stats: Mapping[str, SiteStats], cohorts: Cohorts
) -> dict[int, list[list[str]]]:
    """Give each cohort or lone site, largest first, to the least loaded node that can serve it.

    Returns:
        By node, its groups of sites. A group is a cohort without its absent sites, or one site.
    """
    groups = []
    for cohort in cohorts:
        present = [site for site in cohort if site in hosts]
        if present:
            groups.append(present)
    in_cohorts = {site for group in groups for site in group}
    groups += [[site] for site in hosts if site not in in_cohorts]

    def size_of(group: list[str]) -> int:
        return sum(stats[site].rows + 1 for site in group)

    assigned: dict[int, list[list[str]]] = {}
    loads: dict[int, int] = {}
    for group in sorted(groups, key=size_of, reverse=True):
        node = min(hosts[group[0]], key=lambda candidate: loads.get(candidate, 0))
        assigned.setdefault(node, []).append(group)
        loads[node] = loads.get(node, 0) + size_of(group)
    return assigned


def are_valid_secrets(secrets: Secrets, sites: Iterable[str], task_name: str) -> bool:
    """Say whether a reply holds one well-formed key or 256-bit number for each of these sites."""
    pattern = "0[23][0-9a-f]{64}" if task_name == PUBLIC_KEY else "[0-9a-f]{1,64}"
    if secrets.keys() != set(sites):
        return False
    return all(re.fullmatch(pattern, secret) for secret in secrets.values())
