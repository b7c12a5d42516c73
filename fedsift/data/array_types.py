"""The arrays that hold what was read from a user's rows. `core.arrays` has the general types."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsift.core.arrays import MAX_FEATURE_BYTES
from fedsift.core.errors import InputError

Names = NDArray[np.object_]
"""A string for each row, such as the name of its site or its file."""

Values = NDArray[np.float64]
"""Numbers, with NaN where one is missing."""

Features = NDArray[Any]
"""n × features of scaled float32, or n × channels × height × width of bytes or floats.

Images may also be `LazyRows`, which stand in for such an array.
"""


def allocate(rows: int, shape: tuple[int, ...], dtype: type) -> Features:
    """Return zeros for a number of rows, each of this shape.

    Raises:
        InputError: If they would take more memory than `MAX_FEATURE_BYTES`.
    """
    byte_count = rows * int(np.prod(shape)) * np.dtype(dtype).itemsize
    if byte_count > MAX_FEATURE_BYTES:
        raise InputError(
            f"{rows:,} rows of shape {shape} take {byte_count / 2**30:.1f} GiB; the limit is "
            f"{MAX_FEATURE_BYTES // 2**30} GiB. Set data.limit or data.drop."
        )
    return np.zeros((rows, *shape), dtype)
