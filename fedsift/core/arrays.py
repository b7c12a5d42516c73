"""NumPy arrays' types and greatest size. Unlike `core.tensors`, this loads without PyTorch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_FEATURE_BYTES = 4 * 2**30  # the most that may be read into one array

Array = NDArray[Any]
FloatArray = NDArray[np.floating[Any]]
