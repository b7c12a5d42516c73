"""The estimators that train a network. Each calls `fedsift.run`, and keeps its model."""

import tempfile
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state
from typing_extensions import override

from fedsift.api import load, run
from fedsift.config.implied import with_audit_defaults
from fedsift.config.parse import parse_section
from fedsift.config.schema import DataSettings
from fedsift.config.sources import gather
from fedsift.config.user_code import is_reference
from fedsift.core.arrays import Array
from fedsift.core.evidence import Evidence
from fedsift.data.layout import matrix_columns
from fedsift.data.readers.python_objects import Inputs
from fedsift.estimators.base import Classifier, checked_graph
from fedsift.models.device import repeatable
from fedsift.models.inference.predictor import Predictor

_ONE_SITE = {"sites.count": 1}
# A run gets the evidence, whose classes are the numbers of its columns.
_EVIDENCE_SETTINGS = {"data.candidates": "|", "data.label-kind": "classes", "data.missing": []}


def _input_to_double(model: object, inputs: tuple[Any]) -> Any:
    return inputs[0].double()


class _NetworkClassifier(Classifier):
    """A classifier that trains through `fedsift.run`, in a temporary folder."""

    _MARK_REMEDY = 'pass settings={"data.missing": []}, or list the others there'

    def __init__(
        self,
        *,
        rounds: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.rounds = rounds
        self.random_state = random_state
        self.settings = settings

    def _seed(self) -> int:
        """Return ``random_state`` if it is a number, or else a draw from it."""
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(np.iinfo(np.int32).max))

    @override
    def _label_settings(self) -> DataSettings:
        settings = gather(self.settings or {})
        label_keys = {}
        for key in ("missing", "label-kind"):
            if f"data.{key}" in settings:
                label_keys[key] = settings[f"data.{key}"]
        return parse_section(DataSettings, label_keys)

    def _train(
        self, rows: Array, evidence: Evidence, method_settings: dict[str, Any]
    ) -> pd.DataFrame:
        """Train on all rows, and keep the model. Return the rows' audit, in their order."""
        settings = self._run_settings(rows, evidence, method_settings)
        model_name = Inputs().named(settings).get("model.name")
        factory = model_name if is_reference(model_name) else None
        with tempfile.TemporaryDirectory(prefix="fedsift-") as out:
            result = run(settings, out=out)
            self.notes_ += result["notes"]
            self._predictor = Predictor(Path(out), factory, settings.get("device") or "auto")
            audit = load(out).audits().set_index("row").reindex(range(len(rows)))

        if rows.ndim == 2 and not factory:
            # In float32, a row's last digits would depend on the rows beside it.
            model = self._predictor.model.double()
            model.network.register_forward_pre_hook(_input_to_double)
        # The run's classes are named by their places in ``classes_``.
        self._class_places = [int(name) for name in self._predictor.spec.classes]
        self.transduction_ = self.classes_[audit["suggested"].astype(int)]
        return audit

    def _run_settings(
        self, rows: Array, evidence: Evidence, method_settings: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the run's settings. The user's win over the method's."""
        defaults = {
            "data.path": rows,
            "data.label": evidence.astype(int),
            "data.test-fraction": 0,
            "engine": "local",
            "rounds": self.rounds,
            "seed": self._seed(),
        }
        if rows.ndim == 2 and "data.edges" not in method_settings:
            defaults["data.keep"] = matrix_columns(rows.shape[1])  # all columns are features
        return gather(defaults, method_settings, self.settings or {}, _EVIDENCE_SETTINGS)

    @override
    def _probabilities(self, rows: Array) -> Array:
        inputs = Inputs()
        paths = inputs.paths_for(rows)
        predictions = self._predictor.predict(paths, inputs.frames, lambda done, total: None)
        probabilities = np.zeros((len(rows), len(self.classes_)))
        probabilities[:, self._class_places] = predictions.probabilities
        return probabilities


class Sift(_NetworkClassifier):
    """A classifier for tables or images with wrong labels, which also scores each label.

    Args:
        rounds: By default, as ``fedsift audit`` chooses. A logistic regression needs none.
        random_state: A seed, a ``RandomState`` to draw one from, or None for NumPy's global one.
        settings: Any other keys, such as ``{"model.backbone": "dinov2-small"}``.

    Attributes:
        suspicion_: For each training row, the probability that its label is wrong.
        transduction_: The most probable class of each training row.
        notes_: What was inferred or left out.
    """

    @repeatable()
    def fit(self, X: Any, y: Any, sites: Any = None) -> Self:
        """Audit the labels, and train through their noise.

        Args:
            X: The n rows.
            y: Their labels, or an n × C matrix of candidates.
            sites: Each row's site, if labellers may differ in their mistakes.
        """
        settings = with_audit_defaults(
            {"audit.alone": False, "privacy.level": "open", "privacy.least-rows": 1}
        )
        settings["strategy.name"] = "sift"
        if sites is None:
            settings |= _ONE_SITE
        else:
            settings["data.site"] = np.asarray(sites)
        rows, evidence = self._read_training_data(X, y)
        audit = self._train(rows, evidence, settings)
        self.suspicion_ = audit["suspicion"].to_numpy(float)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        return tags


class PTA(_NetworkClassifier):
    """A classifier for a graph's nodes (Dong et al., WWW 2021). The arguments are those of `Sift`.

    ``transduction_`` has each node's class, with the edges' help. `predict` sees only features.
    """

    @repeatable()
    def fit(self, X: Any, y: Any, adjacency: Any = None) -> Self:
        """Train on n nodes. Without an n × n ``adjacency``, each is joined to its nearest ones."""
        rows, evidence = self._read_training_data(X, y)
        settings: dict[str, Any] = _ONE_SITE | {"trainer.name": "pta", "audit.judge": "model"}
        if adjacency is not None:
            settings["data.edges"] = checked_graph(adjacency, len(rows))
        self._train(rows, evidence, settings)
        return self


class CLEX(_NetworkClassifier):
    """A classifier for images with wrong labels (CVPR 2026). The arguments are those of `Sift`.

    ``X`` is n × height × width, with any channels before or after those.
    """

    @repeatable()
    def fit(self, X: Any, y: Any) -> Self:
        """Train on the images ``X``, whose labels ``y`` may be wrong."""
        rows, evidence = self._read_training_data(X, y)
        self._train(rows, evidence, _ONE_SITE | {"trainer.name": "clex", "audit.judge": "model"})
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.two_d_array = False
        tags.input_tags.sparse = False
        return tags
