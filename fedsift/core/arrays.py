"""The type of NumPy arrays of floats. It loads without PyTorch, unlike `core.tensors`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating[Any]]
