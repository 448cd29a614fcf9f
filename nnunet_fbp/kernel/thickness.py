"""Thick slices from thin ones."""

from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.kernel.stack import Stack, padding, store_slice


def slice_weights(thickness_mm: float, spacing_mm: float, wanted_mm: float) -> NDArray[np.float64]:
    """Return the weights of neighbouring slices whose sum is a slice `wanted_mm` thick.

    Variances add, so a box of width √(T² - t² + s²) over slices of thickness t and spacing s gives thickness T.
    For contiguous slices that is their plain mean.

    Example:
        >>> slice_weights(1, 1, 4).tolist()
        [0.125, 0.25, 0.25, 0.25, 0.125]
    """
    half = np.sqrt(wanted_mm**2 - thickness_mm**2 + spacing_mm**2) / spacing_mm / 2
    reach = ceil(half - 0.5)
    return np.asarray(np.diff(np.clip(np.arange(-reach, reach + 2) - 0.5, -half, half)) / (2 * half))


def thicken(stack: Stack, weights: NDArray[np.float64], out: NDArray[Any]) -> None:
    """Put each slice's weighted mean with its neighbours into `out`. Padding and the scan's ends take no part."""

    def average(number: int) -> None:
        source, first = stack.slices[number], number - len(weights) // 2
        total, share = np.zeros((2, *source.shape), np.float32)
        for other, weight in enumerate(weights.astype(np.float32), first):
            if 0 <= other < len(out):
                own = weight * ~padding(plane := stack.slices[other])
                total += own * plane
                share += own
        store_slice(total / np.maximum(share, 1e-6), out[number], source, padding(source))

    thread_map(average, range(len(out)))
