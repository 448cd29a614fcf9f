"""A small copy of a scan, which is all that the atlas and the localizer need."""

import numpy as np
import SimpleITK as sitk

from nnunet_fbp.scans.grid import Grid

_COARSE_MM = 3.0


def coarse_copy(scan: sitk.Image) -> sitk.Image:
    """Return block means of the scan in LPS, placed as `Grid.upright` is. How the scan is stored has no effect."""
    values, spacing_mm = Grid.of(scan).upright.in_lps(sitk.GetArrayViewFromImage(scan))
    factors = np.clip(_COARSE_MM // np.array(spacing_mm), 1, values.shape).astype(int)
    for axis, factor in enumerate(factors):
        planes = np.moveaxis(values, axis, 0)
        total = planes[: len(planes) // factor * factor : factor].astype(np.float32)
        for offset in range(1, factor):
            total += planes[offset::factor][: len(total)]
        values = np.moveaxis(total, 0, axis)
    spacing, origin = (tuple((spacing_mm * steps)[::-1].tolist()) for steps in (factors, (factors - 1) / 2))
    return Grid(values.shape, spacing, origin, tuple(np.eye(3).ravel())).image(values / np.float32(factors.prod()))
