"""The distance between two feature vectors."""

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import INT, input_array, kernel


@kernel((input_array("float32", 1), input_array("float32", 1), INT))
def compute_rms_difference(first: NDArray, second: NDArray, count: int) -> float:
    """Return the root mean square difference between the first `count` values of two vectors."""
    squared_sum = np.float32(0)
    for i in range(count):
        difference = first[i] - second[i]
        squared_sum += difference * difference
    return np.sqrt(squared_sum / count)
