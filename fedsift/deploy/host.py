"""A deployed site: it opens a run under its own rules, and then serves as a `Node` of one site."""

import json
import logging
import os
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from flwr.app import Context

from fedsift.client import transcript
from fedsift.client.dataset import DataContext
from fedsift.client.node import Node, answer, create_client_app
from fedsift.config import user_code
from fedsift.config.schema import AT_SITES, Config
from fedsift.config.sources import gather
from fedsift.core.errors import InputError, Refusal, StoreError
from fedsift.core.task import InvalidResult, Task
from fedsift.data.dataset import DataSchema
from fedsift.data.digests import data_digests
from fedsift.deploy.keys import masking_keys
from fedsift.deploy.protocol import REFUSED, RunSpec, ScoringContext, join, score, score_curves
from fedsift.deploy.rules import Rules
from fedsift.messages import ROLL_CALL, Call, Reply
from fedsift.models.device import with_local_device
from fedsift.models.inference.frozen import Frozen
from fedsift.privacy.masks import SiteMasks, involves_masks
from fedsift.privacy.row_level import budgets_of
from fedsift.privacy.site_level import bounds_of
from fedsift.server.opening_tasks import OPENING_TASKS
from fedsift.sim.dataset import NoisyDataset
from fedsift.store.claim import join_run, joined_id
from fedsift.store.files import folder_names
from fedsift.store.site_folder import SiteFolder
from fedsift.store.site_ledger import SiteLedger
from fedsift.strategies.choice import served

OWN_TASKS: dict[str, Task[Any, Any]] = {
    task.name: task for task in (*OPENING_TASKS, join, score, score_curves)
}
log = logging.getLogger(__name__)


class Host:
    """``node_config`` has the ``site``, its ``data`` and its ``folder``.

    Under ``require.``, it may have settings without which the site takes part in no run.
    ``allow`` names, between commas, the only code beside fedsift's that a run may have it import.
    """

    def __init__(self, node_config: Mapping[str, Any]) -> None:
        self.name, self.data = str(node_config["site"]), str(node_config["data"])
        self.folder = Path(node_config["folder"])
        required = {
            k.removeprefix("require."): v for k, v in node_config.items() if "require." in k
        }
        self.ledger = SiteLedger(self.folder / "privacy.sqlite")
        self.rules = Rules(gather(required), self.ledger)
        self._allowed = str(node_config.get("allow", "")).split(",")
        self._run: _Run | None = None

    def serve(self, call: Call) -> Reply:
        if call.task == ROLL_CALL:
            return Reply(values={self.name: {}})
        try:
            spec = RunSpec.model_validate_json(call.run)
            with user_code.allow_only(self._allowed):
                reply = self._answer(call, spec)
            if self.rules.wants_transcript(spec.given):  # no reply leaves that is not on record
                transcript.record(self.run_folder(spec, joined=self._has_joined(spec)), call, reply)
        except Exception as error:
            return Reply(failures={self.name: _explain(error)})
        return reply

    def run_folder(self, spec: RunSpec, joined: bool = True) -> Path:
        """Until the site joins a run, an earlier run may have the folder of that name."""
        name = folder_names([spec.name])[spec.name]
        return self.folder / "runs" / (name if joined else f"{name}~{spec.id}")

    @cached_property
    def masks(self) -> SiteMasks:
        return SiteMasks(self.name, *masking_keys(self.folder), self.ledger)

    def _answer(self, call: Call, spec: RunSpec) -> Reply:
        try:
            if not self._run or self._run.spec.id != spec.id:
                self._run = _Run(self, spec)
            self._run.spec = spec
            if involves_masks(call):
                return self.masks.serve(call, self._run.serve)
            return self._run.serve(call)
        except Exception as error:
            self._run = None  # so that a mended file is read again
            vars(self).pop("masks", None)
            return Reply(failures={self.name: _explain(error)})
        finally:
            notes = self._run.dataset.notes if self._run else []
            while notes:
                log.info("Note: %s", notes.pop(0))

    def _has_joined(self, spec: RunSpec) -> bool:
        return joined_id(self.run_folder(spec)) == spec.id


class _Run:
    """A site's part in one run."""

    def __init__(self, host: Host, spec: RunSpec) -> None:
        self._host, self.spec = host, spec
        self._folder = SiteFolder(host.run_folder(spec))
        config = _localised(host.rules.checked(spec.given, spec.given), host.data, host.folder)
        self._given = spec.given
        if (frozen := Frozen.of(config)) and spec.model and spec.model.backbone:
            frozen.pooling = spec.model.backbone.pooling  # an older run's settings lack the key
        self.dataset = NoisyDataset(config, frozen, [], host.name)

    def serve(self, call: Call) -> Reply:
        """Check the site's rules and book the call's ε, and only then compute anything.

        Otherwise a failure, which may depend on the rows, would tell of them for free.
        """
        if call.cohorts or [*call.sites] != [self._host.name]:
            raise Refusal("it answers only for itself.")
        if task := OWN_TASKS.get(call.task):
            self._require_masks(task, call, self.dataset.config)
            return self._own_task(task, call)

        task, config = self._node.task(call.task), self._node.config
        self._require_masks(task, call, config)
        privacy = config.privacy
        if task.arrays and privacy.epsilon:
            shares = budgets_of(task).values() if privacy.per_row else ()
            self._host.rules.spend(self.spec.id, privacy, sum(shares))
        reply = self._node.serve(call)
        if privacy.per_row and not task.arrays and not reply.disk_failed:
            return self._without_outcome(call, reply)
        return reply

    def _require_masks(self, task: Task[Any, Any], call: Call, config: Config) -> None:
        """No arrays leave without the masks that the run's settings promise."""
        privacy, alone = config.privacy, len(config.sites.names or ()) == 1
        promised = privacy.level == "masked" or (privacy.level == "auto" and not alone)
        if task.arrays and promised and not (call.masks and call.least >= privacy.least_sites):
            raise Refusal(f"it sends sums only masked, among {privacy.least_sites} sites or more.")

    def _without_outcome(self, call: Call, reply: Reply) -> Reply:
        """Reply as if the task had worked, and with nothing. Only the site's log tells of failure.

        This is for a task that returns no arrays under privacy for each row. It spends no ε, and
        whether it fails may depend on the rows.
        """
        name = self._host.name
        if not reply.saved:
            versions = call.sites[name]
            self._folder.save_state(self._folder.load_state(versions[0]), call.exchange, versions)
        return Reply(values={name: {}}, saved=[name])

    def _own_task(self, task: Task[Any, Any], call: Call) -> Reply:
        if self.dataset.config.privacy.epsilon:
            bounds_of(task)
        context: object = DataContext(self.dataset, self._host.name)
        if task.context_type is ScoringContext:
            context = ScoringContext(self.dataset, self._node.spec, self._folder)
        return answer(task, context, call)

    @cached_property
    def _node(self) -> Node:
        host, dataset, model = self._host, self.dataset, self.spec.model
        assert model
        config = host.rules.checked(self.spec.settings, self._given)
        ours, theirs = dataset.frozen, model.backbone
        if ours.difference(theirs) if ours and theirs else ours or theirs:
            raise Refusal("its copy of model.backbone is not the server's.")
        unchecked = config.privacy.level == "masked" and host.masks.roster is None
        sites = dataset.given(DataSchema.model_validate(dict(model))).sites
        digests = data_digests(dataset.config.data.model_copy(update={"test": None}), sites)
        host.rules.check_budget(self.spec.id, config.privacy)
        try:
            join_run(self._folder.path, self.spec.id, digests)
        except InputError as error:
            raise Refusal(error) from None
        config = with_local_device(config)
        own = lambda name: self._folder  # noqa: E731
        return Node(config, model, sites, own, *served(config), _explain, not unchecked)


def _localised(config: Config, data: str, folder: Path) -> Config:
    """Put the site's own paths and device in place of the server's."""
    wanted = config.data
    if not wanted.is_deployed():
        raise InputError("The server asks for data of its own choice.")
    paths = {"edges": wanted.edges, "decisions": wanted.decisions}.items()
    own = {key: str(folder / path.removeprefix(AT_SITES)) for key, path in paths if path}
    if not wanted.is_table() and os.path.isdir(data):  # noqa: PTH112
        data = str(next(iter(sorted(Path(data).glob(f"*{wanted.suffix()}"))), data))
    settings = wanted.model_copy(update=own | {"path": data})
    if settings.is_table() != wanted.is_table() or settings.is_graph() != wanted.is_graph():
        raise InputError(f"data.path is {wanted.path}, but {data} is of another kind.")
    return with_local_device(config.model_copy(update={"data": settings}))


def _explain(error: Exception) -> str:
    """Log a failure here. Return what the server is told, as a message may quote a row."""
    expected = isinstance(error, InputError | StoreError)
    log.error("Error: %s", error, exc_info=None if expected else error)
    if isinstance(error, InputError):
        reason = str(error) if isinstance(error, Refusal) else "its own log says what is wrong."
        return REFUSED + reason
    if isinstance(error, StoreError | InvalidResult | FloatingPointError):
        return str(error)
    return f"{type(error).__name__}; its own log has the rest"


@lru_cache(maxsize=16)
def host_for(node_config: str) -> Host:
    return Host(json.loads(node_config))


def serve_site(call: Call, context: Context) -> Reply:
    return host_for(json.dumps(context.node_config)).serve(call)


site_app = create_client_app(serve_site)
