"""Arrays of float32, and bfloat16 in NumPy as the upper halves of float32 held in uint16.

Unlike float16 it has the range for any logit and weight. ml_dtypes has the type, but takes 0.4 s to import.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Stored = NDArray[Any]  # bfloat16 or float32


def widened(values: Stored) -> Floats:
    """Return the values as float32, which is a copy only if they were not."""
    if values.dtype == np.float32:
        return values
    bits = values.astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def store(values: Floats, out: Stored) -> None:
    """Write the values into an array of either kind, rounding to the nearest."""
    if out.dtype == np.float32:
        out[:] = values
    else:
        bits = values.view(np.uint32) + 0x8000
        out[:] = np.right_shift(bits, 16, out=bits)
