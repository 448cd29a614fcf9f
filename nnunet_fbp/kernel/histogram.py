"""Histogram matching, the paper's baseline: it changes intensities, and leaves the kernel as it is."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_fbp.kernel.stack import PADDING_BELOW_HU, Stack

_LEVELS = np.linspace(0.001, 0.999, 101)


def quantiles(stack: Stack) -> NDArray[np.float64]:
    """Return evenly spaced quantiles of a scan's HU, without its padding."""
    values = stack.slices[stack.spread(16), ::2, ::2]
    return np.asarray(np.quantile(values[values > PADDING_BELOW_HU], _LEVELS))


def match_histogram(hu: NDArray[Any], own: NDArray[np.float64], target: NDArray[np.float64]) -> NDArray[np.float32]:
    """Return the values with their quantiles moved to the target's. Beyond the outermost, they are shifted."""
    knots, index = np.unique(own, return_inverse=True)
    shifts = np.bincount(index, target - own) / np.bincount(index)
    return np.array([plane + np.interp(plane, knots, shifts) * (plane > PADDING_BELOW_HU) for plane in hu], np.float32)
