"""The methods on arrays at one site, with ``fit``, ``predict`` and ``predict_proba``."""

from fedsift.estimators.networks import CLEX, PTA, Sift
from fedsift.estimators.solvers import DPCLS, LabelPropagation

__all__ = ["CLEX", "DPCLS", "PTA", "LabelPropagation", "Sift"]
