"""A deployed site: it opens a run under its own rules, and then serves as a `Node` of one site."""

import json
import logging
import os
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from flwr.app import Context

from fedsift.client.dataset import DataContext
from fedsift.client.node import Node, create_client_app
from fedsift.config.parse import parse
from fedsift.config.schema import AT_SITES, Config
from fedsift.config.sources import gather
from fedsift.core import codec
from fedsift.core.errors import InputError, Refusal, StoreError
from fedsift.core.task import InvalidResult, Task
from fedsift.data.dataset import DataSchema
from fedsift.data.digests import data_digests
from fedsift.deploy.protocol import REFUSED, RunSpec, ScoringContext, join, score
from fedsift.models.device import choose_device
from fedsift.models.frozen import Frozen
from fedsift.runtime.privacy import bounds_of
from fedsift.runtime.records import ROLL_CALL, Call, Reply
from fedsift.server.opening import OPENING_TASKS
from fedsift.sim.dataset import NoisyDataset
from fedsift.store.claim import join_run
from fedsift.store.files import folder_names
from fedsift.store.site_folder import SiteFolder
from fedsift.strategies.choice import served

OWN_TASKS: dict[str, Task[Any, Any]] = {task.name: task for task in (*OPENING_TASKS, join, score)}
log = logging.getLogger(__name__)


class Host:
    """``node_config`` has the ``site``, its ``data`` and its ``folder``.

    Under ``require.``, it may have settings without which the site takes part in no run.
    """

    def __init__(self, node_config: Mapping[str, Any]) -> None:
        self.name, self.data = str(node_config["site"]), str(node_config["data"])
        self.folder = Path(node_config["folder"])
        self._required = gather(
            {k.removeprefix("require."): v for k, v in node_config.items() if "require." in k}
        )
        self._run: _Run | None = None

    def serve(self, call: Call) -> Reply:
        if call.task == ROLL_CALL:
            return Reply(values={self.name: {}})
        try:
            spec = RunSpec.model_validate_json(call.run)
            if not self._run or self._run.spec.id != spec.id:
                self._run = _Run(self, spec)
            self._run.spec = spec
            return self._run.serve(call)
        except Exception as error:
            self._run = None  # so that a mended file is read again
            return Reply(failures={self.name: _explain(error)})
        finally:
            notes = self._run.dataset.notes if self._run else []
            while notes:
                log.info("Note: %s", notes.pop(0))

    def checked(self, settings: dict[str, Any]) -> Config:
        config = parse(settings)
        if config.model_dump() != parse(settings | self._required).model_dump():
            listed = ", ".join(f"{key}={value}" for key, value in self._required.items())
            raise Refusal(f"it takes part only with {listed}.")
        return config


class _Run:
    """A site's part in one run."""

    def __init__(self, host: Host, spec: RunSpec) -> None:
        self._host, self.spec = host, spec
        self._folder = SiteFolder(host.folder / "runs" / folder_names([spec.name])[spec.name])
        config = _localised(host.checked(spec.given), host.data, host.folder)
        self.dataset = NoisyDataset(config, Frozen.of(config), [], host.name)

    def serve(self, call: Call) -> Reply:
        if not (task := OWN_TASKS.get(call.task)):
            return self._node.serve(call)
        if self.dataset.config.privacy.epsilon:
            bounds_of(task)
        context: object = DataContext(self.dataset, self._host.name)
        if task.context_type is ScoringContext:
            context = ScoringContext(self.dataset, self._node.spec, self._folder)
        result = task.run(context, codec.parse(task.request_type, call.request()))
        return Reply(values={self._host.name: task.values(result)})

    @cached_property
    def _node(self) -> Node:
        dataset, model = self.dataset, self.spec.model
        assert model
        config = self._host.checked(self.spec.settings)
        ours, theirs = (each and each.sha256 for each in (dataset.frozen, model.backbone))
        if ours != theirs:
            raise Refusal("its copy of model.backbone is not the server's.")
        sites = dataset.given(DataSchema.model_validate(dict(model))).sites
        digests = data_digests(dataset.config.data.model_copy(update={"test": None}), sites)
        try:
            join_run(self._folder.path, self.spec.id, digests)
        except InputError as error:
            raise Refusal(error) from None
        config = config.model_copy(update={"device": dataset.config.device})
        return Node(config, model, sites, lambda name: self._folder, *served(config), _explain)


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
    return config.model_copy(update={"data": settings, "device": choose_device(config.device)})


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
