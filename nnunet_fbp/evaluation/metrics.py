"""How well two masks agree."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

Mask = NDArray[np.bool_]
METRICS = "dice", "jaccard", "sensitivity", "hd95_mm", "surface_dice", "volume_error_ml", "volume_error_percent"


def dice(a: Mask, b: Mask) -> float:
    """Return the Dice coefficient, or NaN if both masks are empty."""
    total = np.count_nonzero(a) + np.count_nonzero(b)
    return float(2 * np.count_nonzero(a & b) / total) if total else np.nan


def surface_distances_mm(a: Mask, b: Mask, spacing_zyx_mm: tuple[float, ...]) -> list[NDArray[np.float64]]:
    """Return for each of two masks, neither empty, how far each of its border voxels is from the other's border."""
    [box] = ndimage.find_objects((a | b).view(np.uint8))
    borders = _border(a[box]), _border(b[box])
    distances = []
    for own, other in (borders, borders[::-1]):
        apart, targets = (np.transpose(np.nonzero(mask)) * spacing_zyx_mm for mask in (own & ~other, other))
        tree = KDTree(targets, balanced_tree=False, compact_nodes=False)
        distances.append(np.concatenate([tree.query(apart)[0], np.zeros(np.count_nonzero(own) - len(apart))]))
    return distances


def _border(mask: Mask) -> Mask:
    """Return the voxels of a mask that have a face on its outside. This is far faster than SciPy's erosion."""
    padded, inner = np.pad(mask, 1), [slice(1, -1)] * 3
    enclosed = mask.copy()
    for axis in range(3):
        for side in (slice(None, -2), slice(2, None)):
            enclosed &= padded[*inner[:axis], side, *inner[axis + 1 :]]
    return mask & ~enclosed


def compare_masks(found: Mask, truth: Mask, spacing_zyx_mm: tuple[float, ...], tolerance_mm: float) -> dict[str, float]:
    """Return each of `METRICS`, as NaN where it is undefined.

    HD95 is the larger of the two directions' 95th percentiles. Surface Dice is the share of both borders'
    voxels that lie within the tolerance of the other border. The volume's error is positive if too much was found.
    """
    overlap, true_voxels = dice(found, truth), np.count_nonzero(truth)
    sensitivity = np.count_nonzero(found & truth) / true_voxels if true_voxels else np.nan
    hd95_mm, surface_dice = np.nan, overlap
    if true_voxels and found.any():
        distances = surface_distances_mm(found, truth, spacing_zyx_mm)
        hd95_mm = max(float(np.percentile(side, 95)) for side in distances)
        surface_dice = float(np.mean(np.concatenate(distances) <= tolerance_mm))
    excess = np.count_nonzero(found) - true_voxels if overlap >= 0 else np.nan
    volume_errors = excess * np.prod(spacing_zyx_mm) / 1000, 100 * excess / (true_voxels or np.nan)
    values = overlap, overlap / (2 - overlap), float(sensitivity), hd95_mm, surface_dice, *map(float, volume_errors)
    return dict(zip(METRICS, values, strict=True))
