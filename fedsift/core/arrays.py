"""Type aliases for NumPy arrays, and the limit on an array's size.

Unlike `core.tensors`, this module loads without PyTorch.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_FEATURE_BYTES = 4 * 2**30  # the maximum size of one array of features

Array = NDArray[Any]
FloatArray = NDArray[np.floating[Any]]

Indices = NDArray[np.int64]
"""The positions of some rows, from 0."""

Mask = NDArray[np.bool_]
"""True for each row, cell or class that is selected."""
