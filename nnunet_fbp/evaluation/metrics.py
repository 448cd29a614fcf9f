"""How well two masks agree."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

Mask = NDArray[np.bool_]
METRICS = "dice", "jaccard", "sensitivity", "hd95_mm", "surface_dice"


def dice(a: Mask, b: Mask) -> float:
    """Return the Dice coefficient, or NaN if both masks are empty."""
    total = np.count_nonzero(a) + np.count_nonzero(b)
    return float(2 * np.count_nonzero(a & b) / total) if total else np.nan


def surface_distances_mm(a: Mask, b: Mask, spacing_zyx_mm: tuple[float, ...]) -> list[NDArray[np.float64]]:
    """Return for each of two masks, neither empty, how far each of its border voxels is from the other's border."""
    [box] = ndimage.find_objects((a | b).view(np.uint8))
    first, second = (np.argwhere(m[box] & ~ndimage.binary_erosion(m[box])) * spacing_zyx_mm for m in (a, b))
    return [KDTree(other).query(own)[0] for own, other in ((first, second), (second, first))]


def compare_masks(found: Mask, truth: Mask, spacing_zyx_mm: tuple[float, ...], tolerance_mm: float) -> dict[str, float]:
    """Return each of `METRICS`, as NaN where it is undefined.

    HD95 is the larger of the two directions' 95th percentiles. Surface Dice is the share of both borders'
    voxels that lie within the tolerance of the other border.
    """
    overlap, true_voxels = dice(found, truth), np.count_nonzero(truth)
    sensitivity = np.count_nonzero(found & truth) / true_voxels if true_voxels else np.nan
    hd95_mm, surface_dice = np.nan, overlap
    if true_voxels and found.any():
        distances = surface_distances_mm(found, truth, spacing_zyx_mm)
        hd95_mm = max(float(np.percentile(side, 95)) for side in distances)
        surface_dice = float(np.mean(np.concatenate(distances) <= tolerance_mm))
    values = overlap, overlap / (2 - overlap), float(sensitivity), hd95_mm, surface_dice
    return dict(zip(METRICS, values, strict=True))
