"""The ClientApp, and its node: a process that hosts sites, with their data and one network."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedsift.auditing.stages.verdicts import Verdicts
from fedsift.client.context import AuditContext, TaskContext
from fedsift.client.trainers.choice import trainer_for
from fedsift.client.training import ModelRequest, SharedModel
from fedsift.config.pairs import possible_trainers
from fedsift.config.registry import TRAINERS
from fedsift.config.schema import Config
from fedsift.config.user_code import traceback_of
from fedsift.core.codec import parse
from fedsift.core.errors import InputError, Refusal, StoreError
from fedsift.core.exact_sum import NodeSum, largest_term
from fedsift.core.lazy_rows import LazyRows
from fedsift.core.site import Site, SiteState
from fedsift.core.task import FieldValues, Task, check_tensors
from fedsift.core.tensors import Tensors, add_prefix, on_cpu
from fedsift.core.trainer import Trainer
from fedsift.data.site_data import SiteData
from fedsift.messages import ROLL_CALL, Call, Reply
from fedsift.models.device import repeatable
from fedsift.models.networks.network import Network, state_of
from fedsift.models.spec import ModelSpec
from fedsift.privacy.differential import protect_task
from fedsift.privacy.limits import Limits
from fedsift.reports.guarantee import privacy_paragraphs
from fedsift.store.model_file import write_model
from fedsift.store.review_file import StoredReview, save_review
from fedsift.store.site_folder import SiteFolder

_MOST_KEPT_BYTES = 2**14

log = logging.getLogger(__name__)


@dataclass
class Node:
    config: Config
    spec: ModelSpec
    sites: Mapping[str, SiteData]
    folder_of: Callable[[str], SiteFolder]
    tasks: list[Task[Any, Any]]  # it runs no others, but for those of the run's trainers
    model_type: type[SharedModel]
    # What the server is told of a site's failure.
    explain: Callable[[Exception], str] = lambda error: f"{type(error).__name__}: {error}"
    keys_checked: bool = True  # against a roster

    def __post_init__(self) -> None:
        config, sites = self.config, self.sites.items()
        self._trainers = {name: trainer_for(config, data) for name, data in sites}
        self._evidence = {name: data.training_evidence() for name, data in sites}
        self._caches = defaultdict[tuple[str, str], dict[str, Any]](dict)  # see `Site.cached`
        self._audit_digests: dict[str, bytes | None] = {}  # see `SiteFolder.write_audit`
        # Whether a sum fits tells of the rows, so the bound is never the server's to choose.
        self._largest = largest_term(max(len(self.sites), len(config.sites.names or ())))
        self._prepare = getattr(self.spec.encoder, "prepared", None)  # see `Site.prepared`
        self._network = Network(self.spec.architecture, config.seed)
        self._first = state_of(self._network.placed(config.device, config.precision))

    def serve(self, call: Call) -> Reply:
        """Have each site run the task, and sum the arrays. One site's failure spares the rest."""
        with repeatable(self.config.device):
            return self._reply(call)

    def _reply(self, call: Call) -> Reply:
        if call.task == ROLL_CALL:
            return Reply(values={name: {} for name in self.sites})
        task, classes = self.task(call.task), len(self.spec.classes)
        request = parse(task.request_type, call.request(), model_type=self.model_type)
        shapes = task.shapes(request, classes)
        task = protect_task(task, self.config, shapes, call.least)
        sent = request if isinstance(request, ModelRequest) else ModelRequest(model=SharedModel({}))
        inputs = self.config, sent.trainer, sent.model.head_loss
        trainers = cache(lambda name: TRAINERS[name](*inputs))
        total, values, failures, saved = NodeSum(), dict[str, FieldValues](), {}, []
        logged, traceback = dict[str, dict[str, float]](), ""

        def served(names: Sequence[str]) -> Tensors:
            """Return the sum of their arrays."""
            contexts, states = zip(*(self._context(call, n, trainers) for n in names), strict=True)
            audit = task.context_type is AuditContext and self._with_all_rows(*contexts, *states)
            together = len(names) > 1 and task.run_cohort
            results = (
                together([*contexts], request)
                if together
                else [task.run(audit or contexts[0], request)]
            )
            tensors, own = task.terms(results[0]), [*map(task.values, results)]
            check_tensors(tensors, shapes, self._largest)
            for name, found in zip(names, own, strict=True):
                task.checked_values(found, len(self.sites[name].evidence), classes)
            if audit and audit.verdicts:
                self._write_audit(self.sites[names[0]], audit, audit.verdicts)
                self._caches.pop((names[0], "all"))  # an audit is seldom repeated
            for name, state in zip(names, states, strict=True):
                if state.changed:
                    self.folder_of(name).save_state(state.tensors, call.exchange, call.sites[name])
                    _keep(self._caches[name, "state"], call.exchange, state.tensors)
                    saved.append(name)
                if state.logged and Limits.of(self.config).allows_exact_figures:
                    logged[name] = {
                        key: sum(each) / len(each) for key, each in state.logged.items()
                    }
            values.update(zip(names, own, strict=True))
            return tensors

        grouped = {name for cohort in call.cohorts for name in cohort}
        waiting = deque([*call.cohorts, *([name] for name in call.sites if name not in grouped)])
        while waiting:
            try:
                tensors = served(names := waiting.popleft())
            except StoreError as error:
                return Reply(failures={names[0]: str(error)}, disk_failed=True)
            except Exception as error:
                log.debug("%s failed at %s", ", ".join(names), call.task, exc_info=True)
                if len(names) > 1:  # one by one, they may succeed, or show whose failure it is
                    waiting.extend([name] for name in names)
                    continue
                failures[names[0]] = self.explain(error)
                if not self.config.data.is_deployed():  # where it is in the site's own log
                    traceback = traceback or traceback_of(error)
                continue
            if len(call.sites) == 1:  # floats are half the size of a partial sum
                return Reply(on_cpu(tensors), values, saved=saved, logged=logged)
            total.add(tensors)
        return Reply(total.partial(), values, failures, saved, logged=logged, traceback=traceback)

    def task(self, name: str) -> Task[Any, Any]:
        of_trainers = (task for t in possible_trainers(self.config) for task in TRAINERS[t].tasks)
        for task in chain(self.tasks, of_trainers):
            if task.name == name:
                return task
        raise Refusal(f"{self.config.strategy.name} has no task {name!r}.")

    def _write_audit(self, data: SiteData, audit: AuditContext, verdicts: Verdicts) -> None:
        folder, classes = self.folder_of(data.name), self.spec.classes
        left = privacy_paragraphs(self.config, self.keys_checked)
        last_digest = self._audit_digests.get(data.name)
        try:
            digest = folder.write_audit(data, classes, verdicts, left, audit.alone, last_digest)
        except InputError as error:  # a person's decision is in the way, and may quote a row
            cause = self.explain(error) if self.config.data.is_deployed() else error
            raise StoreError(f"Its earlier audit holds a decision to mend: {cause}") from None
        self._audit_digests[data.name] = digest
        if audit.adapted:
            spec = self.spec.model_copy(update={"temperature": audit.temperature})
            write_model(folder.path, add_prefix("network", audit.adapted), spec)
        if grounds := audit.grounds:
            columns = {each.name: each.kind for each in getattr(self.spec.encoder, "columns", ())}
            review = StoredReview(
                data, classes, columns, grounds, self.config.seed, left, audit.alone
            )
            save_review(folder.review_path, review)

    def _context(
        self, call: Call, name: str, trainers: Callable[[str], Trainer]
    ) -> tuple[TaskContext, SiteState]:
        """Nothing in it may refer to the node or to `SiteData`, whose cells may hold the truth."""
        data, evidence = self.sites[name], self._evidence[name]
        state = self._state(name, call.sites[name][0])
        own = slice(len(evidence))
        rows = (
            _sealed(data.features[own]),
            evidence,
            data.decisions and data.decisions[own],
            data.graph,
        )
        cached = self._caches[name, "training"]
        site = Site(
            name,
            *rows,
            self.config.seed,
            call.round,
            state,
            cached,
            data.groups and data.groups[own],
            self._prepare,
        )
        trainer = trainers(self._trainers[name])
        stopping = None if data.stopping is None else (data.stopping, data.evidence[data.stopping])
        return TaskContext(site, self.config, trainer, self._first, stopping, self._network), state

    def _state(self, name: str, version: int) -> SiteState:
        if not version:
            return SiteState(dict)
        kept = self._caches[name, "state"]
        return SiteState(partial(_read_state, self.folder_of(name), version, kept))

    def _with_all_rows(self, training: TaskContext, state: SiteState) -> AuditContext:
        site, data = training.site, self.sites[training.site.name]
        rows = (
            _sealed(data.features),
            data.evidence,
            data.decisions,
            data.graph,
            site.seed,
            site.round,
        )
        cached = self._caches[site.name, "all"]
        whole = Site(site.name, *rows, state, cached, data.groups, self._prepare)
        return AuditContext(training, whole, bool(data.sheet))


def _read_state(folder: SiteFolder, version: int, kept: dict[str, Any]) -> Tensors:
    if kept.get("version") == version:
        return {name: tensor.clone() for name, tensor in kept["state"].items()}
    _keep(kept, version, state := folder.load_state(version))
    return state


def _keep(kept: dict[str, Any], version: int, state: Tensors) -> None:
    """Hold a small state in memory, as reading it would take longer than its task."""
    kept.clear()
    if sum(tensor.nbytes for tensor in state.values()) <= _MOST_KEPT_BYTES:
        kept |= {"version": version, "state": {n: tensor.clone() for n, tensor in state.items()}}


def _sealed(features: Any) -> Any:
    return features.sealed() if isinstance(features, LazyRows) else features


def answer(task: Task[Any, Any], context: object, call: Call) -> Reply:
    """Serve one site with a task that needs no node, as those of the opening do."""
    tensors, values = task.split(task.run(context, parse(task.request_type, call.request())))
    return Reply(tensors, dict.fromkeys(call.sites, values))


def create_client_app(serve: Callable[[Call, Context], Reply]) -> ClientApp:
    app = ClientApp()

    @app.train()
    @app.query()
    def handle(message: Message, context: Context) -> Message:
        reply = serve(Call.from_record(message.content), context)
        return Message(reply.to_record(), reply_to=message)

    return app
