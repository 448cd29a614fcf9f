"""How well two masks agree."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

Mask = NDArray[np.bool_]


def dice(a: Mask, b: Mask) -> float:
    """Return the Dice coefficient, or NaN if both masks are empty."""
    total = np.count_nonzero(a) + np.count_nonzero(b)
    return float(2 * np.count_nonzero(a & b) / total) if total else np.nan


def hd95_mm(a: Mask, b: Mask, spacing_zyx_mm: tuple[float, ...]) -> float:
    """Return the larger of the two 95th percentiles of surface distance, or NaN if either mask is empty."""
    if not (a.any() and b.any()):
        return np.nan
    [box] = ndimage.find_objects((a | b).view(np.uint8))
    first, second = (np.argwhere(m[box] & ~ndimage.binary_erosion(m[box])) * spacing_zyx_mm for m in (a, b))
    return max(float(np.percentile(KDTree(p).query(q)[0], 95)) for p, q in ((first, second), (second, first)))
