"""A small copy of a scan, which is all that the atlas and the localizer need."""

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.scans.grid import Grid

_COARSE_MM = 3.0


def coarse_copy(scan: sitk.Image) -> sitk.Image:
    """Return block means of the scan in LPS, placed as `Grid.upright` is. How the scan is stored has no effect."""
    values, spacing_mm = Grid.of(scan).upright.in_lps(sitk.GetArrayViewFromImage(scan))
    factors = np.clip(_COARSE_MM // np.array(spacing_mm), 1, values.shape).astype(int)

    def block_means(first: int) -> NDArray[np.float32]:
        plane = values[first : first + factors[0]].sum(0, dtype=np.float32)
        for factor in factors[1:]:
            rows = len(plane) // factor
            plane = sum((plane[i::factor][:rows] for i in range(1, factor)), plane[::factor][:rows]).T
        return np.asarray(plane / np.float32(factors.prod()))

    means = np.array(thread_map(block_means, range(0, len(values) - factors[0] + 1, factors[0])))
    spacing, origin = (tuple((spacing_mm * steps)[::-1].tolist()) for steps in (factors, (factors - 1) / 2))
    return Grid(means.shape, spacing, origin, tuple(np.eye(3).ravel())).image(means)
