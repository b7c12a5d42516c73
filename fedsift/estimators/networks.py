"""The estimators that train a network. Each calls `fedsift.run`, and keeps its model."""

import tempfile
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from fedsift.api import load, run
from fedsift.config.implied import with_audit_defaults
from fedsift.config.parse import parse_section
from fedsift.config.schema import DataSettings
from fedsift.config.sources import gather
from fedsift.config.user_code import is_reference
from fedsift.core.evidence import Evidence
from fedsift.core.tensors import Array
from fedsift.data.layout import matrix_columns
from fedsift.data.readers.python_objects import Inputs
from fedsift.estimators.base import Classifier, checked_graph
from fedsift.models.device import repeatable
from fedsift.models.inference.predictor import Predictor

_ONE_SITE = {"sites.count": 1}
# A run gets the evidence, whose classes are the numbers of its columns.
_READ_ALREADY = {"data.candidates": "|", "data.label-kind": "classes", "data.missing": []}


def _in_double(model: object, inputs: tuple[Any]) -> Any:
    return inputs[0].double()


class _Trained(Classifier):
    def __init__(
        self,
        *,
        rounds: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.rounds, self.random_state, self.settings = rounds, random_state, settings

    def _seed(self) -> int:
        """Return ``random_state`` if it is a number, or else a draw from it."""
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(np.iinfo(np.int32).max))

    def _label_settings(self) -> DataSettings:
        given = gather(self.settings or {})
        keys = {
            key: given[f"data.{key}"] for key in ("missing", "label-kind") if f"data.{key}" in given
        }
        return parse_section(DataSettings, keys)

    def _run(self, rows: Array, evidence: Evidence, own: dict[str, Any]) -> pd.DataFrame:
        """Train on all rows. Return their audit, in their order."""
        given = {"data.path": rows, "data.label": evidence.astype(int), "data.test-fraction": 0}
        given |= {"engine": "local", "rounds": self.rounds, "seed": self._seed()}
        if rows.ndim == 2 and "data.edges" not in own:  # an estimator's columns are all features
            given["data.keep"] = matrix_columns(rows.shape[1])
        settings = gather(given, own, self.settings or {}, _READ_ALREADY)
        factory = Inputs().named(settings).get("model.name")
        with tempfile.TemporaryDirectory(prefix="fedsift-") as out:
            self.notes_ += run(settings, out=out)["notes"]
            own_code, device = factory if is_reference(factory) else None, settings.get("device")
            self._predictor = Predictor(Path(out), own_code, device or "auto")
            audit = load(out).audits().set_index("row").reindex(range(len(rows)))
        # In float32, a row's last digits would depend on the rows beside it.
        if rows.ndim == 2 and not own_code:
            self._predictor.model.double().network.register_forward_pre_hook(_in_double)
        self._columns = list(map(int, self._predictor.spec.classes))
        self.transduction_ = self.classes_[audit["suggested"].astype(int)]
        return audit

    def _probabilities(self, rows: Array) -> Array:
        inputs, found = Inputs(), np.zeros((len(rows), len(self.classes_)))
        paths = inputs.paths_for(rows)
        predictions = self._predictor.predict(paths, inputs.frames, lambda done, total: None, [])
        found[:, self._columns] = predictions.probabilities
        return found


class Sift(_Trained):
    """For wrong labels: judge them all, and train through their noise. Takes tables or images.

    Args:
        rounds: By default, as ``fedsift audit`` chooses. A logistic regression needs none.
        random_state: A seed, a ``RandomState`` to draw one from, or None for NumPy's global one.
        settings: Any other keys, such as ``{"model.backbone": "dinov2-small"}``.

    Attributes:
        suspicion_: For each training row, the probability that its label is wrong.
        transduction_: Its most probable class.
        notes_: What was inferred or left out.
    """

    @repeatable()
    def fit(self, X: Any, y: Any, sites: Any = None) -> Self:
        """``sites`` names each row's site, if labellers may differ in their mistakes."""
        where = _ONE_SITE if sites is None else {"data.site": np.asarray(sites)}
        own = with_audit_defaults(
            {"audit.alone": False, "privacy.level": "open", "privacy.least-rows": 1}
        )
        own["strategy.name"] = "sift"
        self.suspicion_ = self._run(*self._training(X, y), own | where)["suspicion"].to_numpy(float)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags


class PTA(_Trained):
    """For a graph's nodes (Dong et al., WWW 2021). The arguments are those of `Sift`.

    ``transduction_`` has each node's class, with the edges' help. `predict` sees only features.
    """

    @repeatable()
    def fit(self, X: Any, y: Any, adjacency: Any = None) -> Self:
        """Without an n × n ``adjacency``, rows are joined to their nearest neighbours."""
        rows, evidence = self._training(X, y)
        own = _ONE_SITE | {"trainer.name": "pta", "audit.judge": "model"}
        graph = {} if adjacency is None else {"data.edges": checked_graph(adjacency, len(rows))}
        self._run(rows, evidence, own | graph)
        return self


class CLEX(_Trained):
    """For images with wrong labels (CVPR 2026). The arguments are those of `Sift`.

    ``X`` is n × height × width, with any channels before or after those.
    """

    @repeatable()
    def fit(self, X: Any, y: Any) -> Self:
        self._run(
            *self._training(X, y), _ONE_SITE | {"trainer.name": "clex", "audit.judge": "model"}
        )
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.two_d_array = tags.input_tags.sparse = False
        return tags
