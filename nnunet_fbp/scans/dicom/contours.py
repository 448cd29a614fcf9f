"""A mask's outlines as the polygons that planning systems take."""

import numpy as np
from contourpy import FillType, contour_generator
from numpy.typing import NDArray
from scipy.spatial import KDTree

Polygon = NDArray[np.float64]  # rows of (column, row), without the first again at the end


def polygons(mask: NDArray[np.bool_]) -> list[Polygon]:
    """Return one polygon for each piece, which runs between the pixels inside and those outside.

    A hole is joined to its piece's outline by a channel without width (DICOM PS3.3 C.8.8.6.3). Systems disagree on
    what a contour within another means, but not on that.
    """
    outlines = contour_generator(z=np.pad(mask, 1), fill_type=FillType.OuterOffset).filled(0.5, 2)
    result = []
    for points, starts in zip(*outlines, strict=True):
        outer, *holes = (_corners(ring[:-1] - 1) for ring in np.split(np.asarray(points), starts[1:-1]))
        for hole in holes:
            distances, nearest = KDTree(outer).query(hole)
            own, at = distances.argmin(), nearest[distances.argmin()]
            outer = np.concatenate([outer[: at + 1], hole[own:], hole[: own + 1], outer[at:]])
        result.append(outer)
    return result


def _corners(ring: Polygon) -> Polygon:
    """Drop the points within straight stretches."""
    before, after = ring - np.roll(ring, 1, 0), np.roll(ring, -1, 0) - ring
    return np.asarray(ring[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]])
