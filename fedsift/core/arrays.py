"""Type aliases for NumPy arrays. They load without PyTorch, unlike those of `core.tensors`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
FloatArray = NDArray[np.floating[Any]]
