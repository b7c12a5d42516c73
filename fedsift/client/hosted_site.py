"""A site as its node holds it between tasks: its data, what it has cached, and its saved state.

`SiteData` has the held-out labels, and its cells may hold the true ones. So a task never sees a
`HostedSite`. It gets a `Site` that is made for it, and nothing in that may refer back to the
`HostedSite`, its `SiteData` or the node.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsift.client.context import AuditContext, TaskContext
from fedsift.client.trainers.choice import trainer_for
from fedsift.config.schema import Config
from fedsift.core.evidence import Evidence
from fedsift.core.lazy_rows import LazyRows
from fedsift.core.site import Site, SiteState
from fedsift.core.tensors import Tensors, add_prefix
from fedsift.data.site_data import SiteData
from fedsift.models.spec import ModelSpec
from fedsift.reports.commands import ADAPTED_FOLDER
from fedsift.store.model_file import write_model
from fedsift.store.review_file import StoredReview, save_review
from fedsift.store.site_folder import SiteFolder
from fedsift.store.site_run import SiteRun

_MAX_CACHED_STATE_BYTES = 2**14


class HostedSite:
    """One of a node's sites.

    Args:
        data: The site's rows and labels.
        config: The run's settings.
        spec: The description of the run's model.
        folder: Returns the folder that holds the site's state and its audit.

    Attributes:
        trainer_name: The name of the trainer that the site uses.
    """

    def __init__(
        self, data: SiteData, config: Config, spec: ModelSpec, folder: Callable[[], SiteFolder]
    ) -> None:
        self.trainer_name = trainer_for(config, data)
        self._data = data
        self._config = config
        self._seed = config.seed
        self._spec = spec
        self._folder = folder
        self._training_evidence = data.training_evidence()
        self._prepare = getattr(spec.encoder, "prepared", None)  # see `Site.prepared`
        # What `Site.cached` keeps, for the training rows and for all rows.
        self._training_cache: dict[str, Any] = {}
        self._audit_cache: dict[str, Any] = {}
        self._state_cache = _StateCache()
        self._audit_digest: bytes | None = None  # see `SiteFolder.write_audit`

    # What a task is given

    def open_state(self, version: int) -> SiteState:
        """Return a saved version of the site's state, for one task. Version 0 is empty."""
        if not version:
            return SiteState(dict)
        return SiteState(partial(self._state_cache.load, self._folder(), version))

    def training_site(self, round: int, state: SiteState) -> Site:
        """Return the site with only the rows that train."""
        data = self._data
        training_rows = slice(len(self._training_evidence))
        return Site(
            name=data.name,
            features=_sealed(data.features[training_rows]),
            evidence=self._training_evidence,
            decisions=data.decisions and data.decisions[training_rows],
            graph=data.graph,
            seed=self._seed,
            round=round,
            _state=state,
            _cache=self._training_cache,
            groups=data.groups and data.groups[training_rows],
            prepare=self._prepare,
        )

    def stopping_labels(self) -> tuple[NDArray[np.bool_], Evidence] | None:
        """Return `TaskContext.stopping`: the rows set aside for early stopping, with labels."""
        is_stopping_row = self._data.stopping
        if is_stopping_row is None:
            return None
        return is_stopping_row, self._data.evidence[is_stopping_row]

    def audit_context(self, training: TaskContext, state: SiteState) -> AuditContext:
        """Add the held-out rows to a task's context."""
        data = self._data
        with_all_rows = Site(
            name=data.name,
            features=_sealed(data.features),
            evidence=data.evidence,
            decisions=data.decisions,
            graph=data.graph,
            seed=self._seed,
            round=training.site.round,
            _state=state,
            _cache=self._audit_cache,
            groups=data.groups,
            prepare=self._prepare,
        )
        return AuditContext(training, with_all_rows, reviewable=bool(data.sheet))

    # What a task leaves behind

    def save_state(self, state: Tensors, version: int, needed: Collection[int]) -> None:
        """Save a new version of the state. Of the older ones, only the ``needed`` stay."""
        self._folder().save_state(state, version, needed)
        self._state_cache.remember(version, state)

    def write_audit(self, audit: AuditContext, privacy_text: list[str]) -> None:
        """Write a task's verdicts into the site's folder, with any adapted model and review file.

        Args:
            audit: The task's context, in which it has set ``verdicts``.
            privacy_text: The paragraphs that tell the reader what has left the site.

        Raises:
            InputError: An earlier audit in the folder holds a decision that cannot be applied.
        """
        assert audit.verdicts
        folder = self._folder()
        classes = self._spec.classes
        self._audit_digest = folder.write_audit(
            self._data, classes, audit.verdicts, privacy_text, audit.alone, self._audit_digest
        )
        adapted_folder = folder.path
        if self._config.data.is_deployed():  # its folder also gets its figures and the shared model
            assert audit.totals
            run = SiteRun(folder.path, self._data.name, self._config, self._spec)
            run.write_audit_figures(audit.totals)
            adapted_folder = folder.path / ADAPTED_FOLDER
        if audit.adapted:
            spec = self._spec.model_copy(update={"temperature": audit.temperature})
            write_model(adapted_folder, add_prefix("network", audit.adapted), spec)
        if audit.grounds:
            columns = getattr(self._spec.encoder, "columns", ())
            kinds = {column.name: column.kind for column in columns}
            review = StoredReview(
                self._data, classes, kinds, audit.grounds, self._seed, privacy_text, audit.alone
            )
            save_review(folder.review_path, review)
        self._audit_cache = {}  # an audit is seldom repeated


class _StateCache:
    """Holds a small state in memory, because reading its file would take longer than its task.

    It takes and gives copies, as a task may change its tensors in place.
    """

    def __init__(self) -> None:
        self._version: int | None = None
        self._state: Tensors = {}

    def load(self, folder: SiteFolder, version: int) -> Tensors:
        """Return a version of the state, from memory or else from the folder."""
        if version == self._version:
            return _cloned(self._state)
        state = folder.load_state(version)
        self.remember(version, state)
        return state

    def remember(self, version: int, state: Tensors) -> None:
        """Forget the earlier version, and hold this one if it is small."""
        self._version = None
        self._state = {}
        if sum(tensor.nbytes for tensor in state.values()) <= _MAX_CACHED_STATE_BYTES:
            self._state = _cloned(state)
            self._version = version


def _cloned(tensors: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _sealed(features: Any) -> Any:
    """Cut the path from lazy rows to the data set behind them, which has the labels."""
    return features.sealed() if isinstance(features, LazyRows) else features
