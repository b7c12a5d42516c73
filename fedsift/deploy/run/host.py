"""A deployed site: it opens a run under its own rules, and then serves as a `Node` of one site.

Start at `Host.serve`. A `Host` lasts as long as the site's process, and a `_Run` for one run.
"""

import json
import logging
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from flwr.app import Context

from fedsift.client import transcript
from fedsift.client.dataset import DataContext
from fedsift.client.node import Node, answer
from fedsift.config import user_code
from fedsift.config.schema import Config
from fedsift.config.sources import gather
from fedsift.core.errors import InputError, Refusal, StoreError
from fedsift.core.notes import collect_notes
from fedsift.core.task import InvalidResult, Task
from fedsift.data.digests import data_digests
from fedsift.deploy.folder.keys import masking_keys
from fedsift.deploy.run.decisions import find_decisions
from fedsift.deploy.run.handover import finish
from fedsift.deploy.run.localising import localised_config, localised_model
from fedsift.deploy.run.protocol import REFUSED, RunSpec, ScoringContext, join, with_description
from fedsift.deploy.run.recording import record_progress
from fedsift.deploy.run.rules import Rules
from fedsift.deploy.run.scoring_tasks import score, score_curves
from fedsift.messages import ROLL_CALL, Call, Reply
from fedsift.models.device import with_local_device
from fedsift.models.inference.frozen import FrozenEncoder
from fedsift.models.spec import ModelSpec
from fedsift.privacy.masks import UNMASK, SiteMasks, involves_masks
from fedsift.privacy.row_level import budgets_of
from fedsift.privacy.site_level import bounds_of
from fedsift.server.opening_tasks import OPENING_TASKS
from fedsift.sim.dataset import NoisyDataset, schema_of
from fedsift.store.claim import join_run, joined_id
from fedsift.store.files import folder_names
from fedsift.store.site_folder import SiteFolder
from fedsift.store.site_ledger import SiteLedger
from fedsift.store.site_run import SiteRun
from fedsift.strategies.choice import served

HOST_TASKS: dict[str, Task[Any, Any]] = {
    task.name: task for task in (*OPENING_TASKS, find_decisions, join, score, score_curves, finish)
}
"""The tasks that open, score and finish a run, by name. All other tasks go to the `Node`."""

log = logging.getLogger(__name__)


class Host:
    """Answers the server's calls at one deployed site.

    Args:
        node_config: Flower's config of this node. It has the name of the ``site``, the path of its
            ``data``, and its ``folder``. Keys that start with ``require.`` are settings without
            which the site takes part in no run. ``allow`` lists, between commas, the only code
            beside fedsift's that a run may have it import.
    """

    def __init__(self, node_config: Mapping[str, Any]) -> None:
        self.name = str(node_config["site"])
        self.data = str(node_config["data"])
        self.folder = Path(node_config["folder"])
        required = {
            key.removeprefix("require."): value
            for key, value in node_config.items()
            if key.startswith("require.")
        }
        self.ledger = SiteLedger(self.folder / "privacy.sqlite")
        self.rules = Rules(gather(required), self.ledger)
        self._allowed_code = str(node_config.get("allow", "")).split(",")
        self._run: _Run | None = None
        self._masks: SiteMasks | None = None
        self._last_run_id = ""

    def serve(self, call: Call) -> Reply:
        """Answer one call. An error becomes a failure in the reply, and is not raised."""
        if call.task == ROLL_CALL:
            return Reply(values={self.name: {}})
        try:
            call = with_description(call, self.folder)
            record_progress(self.folder, call)
            spec = RunSpec.model_validate_json(call.run)
            with user_code.allow_only(self._allowed_code):
                reply = self._answer(call, spec)
            if self.rules.wants_transcript(spec.given):  # no reply leaves that is not on record
                transcript.record(self.run_folder(spec, joined=self.has_joined(spec)), call, reply)
        except Exception as error:
            reply = Reply(failures={self.name: _explain(error)})
        record_progress(self.folder, call, reply)
        return reply

    def run_folder(self, spec: RunSpec, joined: bool = True) -> Path:
        """Return the site's folder for a run.

        Until the site has joined the run, an earlier run may hold the folder of that name, so the
        run's id is appended.
        """
        name = folder_names([spec.name])[spec.name]
        return self.folder / "runs" / (name if joined else f"{name}~{spec.id}")

    @property
    def masks(self) -> SiteMasks:
        """The site's side of masked sums, with the keys from its folder.

        They are read again for each run, when a run is resumed, and after the site has refused the
        first step of a sum. So they never change between the two steps of one sum.
        """
        if self._masks is None:
            self._masks = SiteMasks(self.name, *masking_keys(self.folder), self.ledger)
        return self._masks

    def _answer(self, call: Call, spec: RunSpec) -> Reply:
        try:
            with collect_notes() as notes:
                reply = self._serve_run(call, spec)
        except Exception as error:
            self._run = None  # so that a mended file is read again
            return Reply(failures={self.name: _explain(error)})
        for note in notes:  # which may name files and quote cells, and so are never sent
            log.info("Note: %s", note)
        return reply

    def _serve_run(self, call: Call, spec: RunSpec) -> Reply:
        is_resuming = call.task == join.name and call.fields.get("resumed")
        if is_resuming or spec.id != self._last_run_id:
            self._masks = None
        self._last_run_id = spec.id

        if not self._run or self._run.spec.id != spec.id:
            self._run = _Run(self, spec)
        self._run.spec = spec
        if not involves_masks(call):
            return self._run.serve(call)
        try:
            return self.masks.serve(call, self._run.serve)
        except Refusal:
            if call.task != UNMASK:  # the roster may be outdated, and be replaced before the next
                self._masks = None
            raise

    def has_joined(self, spec: RunSpec) -> bool:
        """Say whether the site's folder of the run's name belongs to that run."""
        return joined_id(self.run_folder(spec)) == spec.id


class _Run:
    """A site's part in one run."""

    def __init__(self, host: Host, spec: RunSpec) -> None:
        self._host = host
        self.spec = spec
        self._folder = SiteFolder(host.run_folder(spec))
        checked_config = host.rules.checked(spec.given, spec.given)
        config = localised_config(checked_config, host.data, host.folder, spec.id)
        self._first_settings = spec.given  # later calls replace `spec`, but cannot replace these
        self.dataset = NoisyDataset(config, FrozenEncoder.of(config), host.name)

    def serve(self, call: Call) -> Reply:
        """Check the site's rules and book the call's ε, and only then compute anything.

        Otherwise a failure, which may depend on the rows, would tell of them for free.
        """
        if call.cohorts or list(call.sites) != [self._host.name]:
            raise Refusal("it answers only for itself.")
        task = HOST_TASKS.get(call.task)
        if task:
            self._require_masks(task, call, self.dataset.config)
            return self._serve_host_task(task, call)

        task = self._node.task(call.task)
        config = self._node.config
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
        """Refuse to send arrays without the masks that the run's settings promise."""
        privacy = config.privacy
        is_only_site = len(config.sites.names or ()) == 1
        promises_masks = privacy.level == "masked" or (privacy.level == "auto" and not is_only_site)
        if not (task.arrays and promises_masks):
            return
        if not (call.masks and call.least >= privacy.least_sites):
            raise Refusal(f"it sends sums only masked, among {privacy.least_sites} sites or more.")

    def _without_outcome(self, call: Call, reply: Reply) -> Reply:
        """Reply as if the task had worked, and with nothing. Only the site's log tells of failure.

        This is for a task that returns no arrays under privacy for each row. It spends no ε, and
        whether it fails may depend on the rows.
        """
        name = self._host.name
        if not reply.saved:
            versions = call.sites[name]
            unchanged_state = self._folder.load_state(versions[0])
            self._folder.save_state(unchanged_state, call.exchange, versions)
        return Reply(values={name: {}}, saved=[name])

    def _serve_host_task(self, task: Task[Any, Any], call: Call) -> Reply:
        if self.dataset.config.privacy.epsilon:
            bounds_of(task)  # refuses a task whose result has no bound
        context: object = DataContext(self.dataset, self._host.name)
        if task.context_type is ScoringContext:
            node = self._node
            run = SiteRun(self._folder.path, self._host.name, node.config, node.spec)
            context = ScoringContext(self.dataset, run)
        elif task.context_type is SiteRun:
            context = self._stored_run()
        return answer(task, context, call)

    def _stored_run(self) -> SiteRun:
        """Return the site's folder for the run, though a later run may have set that aside."""
        host = self._host
        folder = host.run_folder(self.spec, joined=host.has_joined(self.spec))
        if joined_id(folder) != self.spec.id:
            raise Refusal("it has no folder of this run.")
        run = SiteRun(folder, host.name, self._checked_settings(), self._checked_model())
        run.prepare()
        return run

    def _checked_settings(self) -> Config:
        """Return the settings of the opened run, if the site's rules allow them."""
        return self._host.rules.checked(self.spec.settings, self._first_settings)

    def _checked_model(self) -> ModelSpec:
        """Return the description of the opened run's model, as the site may store it."""
        assert self.spec.model
        return localised_model(self.spec.model, self.dataset)

    @cached_property
    def _node(self) -> Node:
        """The node that runs the methods' tasks. Making it joins the run, if the rules allow."""
        host = self._host
        config = self._checked_settings()
        model = self._checked_model()
        keys_checked = config.privacy.level != "masked" or host.masks.roster is not None

        sites = self.dataset.sites(schema_of(model))
        # The file of data.test is the server's.
        site_data = self.dataset.config.data.model_copy(update={"test": None})
        digests = data_digests(site_data, sites)
        host.rules.check_budget(self.spec.id, config.privacy)
        try:
            join_run(self._folder.path, self.spec.id, digests)
        except InputError as error:
            raise Refusal(error) from None
        SiteRun(self._folder.path, host.name, config, model).prepare()

        config = with_local_device(config)
        tasks, model_type = served(config)
        return Node(
            config,
            model,
            sites,
            folder_of=lambda site: self._folder,
            tasks=tasks,
            model_type=model_type,
            explain=_explain,
            keys_checked=keys_checked,
        )


def _explain(error: Exception) -> str:
    """Log a failure at the site. Return a reason for the server, which cannot quote a row."""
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
    """Return the one `Host` for a node's config, which is given as JSON so that it can be a key."""
    return Host(json.loads(node_config))


def serve_site(call: Call, context: Context) -> Reply:
    """Answer a call at the site that the node's config names."""
    return host_for(json.dumps(context.node_config)).serve(call)
