"""The methods as scikit-learn estimators, with ``fit``, ``predict`` and ``predict_proba``.

Start at `base`. The estimators in `networks` train through a run, and those in `solvers` need none.
"""

from fedsift.estimators.networks import CLEX, PTA, Sift
from fedsift.estimators.solvers import DPCLS, LabelPropagation

__all__ = ["CLEX", "DPCLS", "PTA", "LabelPropagation", "Sift"]
