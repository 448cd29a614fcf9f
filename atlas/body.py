"""The body mask, and the picture of it that is registered."""

from dataclasses import dataclass
from typing import Self

import cc3d
import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from atlas.space import SPACING_MM, corners_mm, grid_around, lps_image, resampled

Mask = NDArray[np.bool_]

_SKIN_HU = -500  # halfway from air to tissue, as in the paper
_LUNG_HU = -950  # Lung is denser than this, and the air outside is not.
_PADDING_HU = -1100  # No block of real air has a lower mean.
_UNSEEN_HU = -3000
_LEAST_LIMB = 0.03  # of the largest part. Smaller ones are a table's rails, unless they are flesh.
_FLESH_HU, _FLESH_SHARE, _LEAST_FLESH_VOXELS = (-200, 100), 0.5, 50
# An outline alone cannot tell the height of a chest, so lung, fat and bone each get a shade.
# Pure gas is not lung: a distended stomach would pull the diaphragm down.
_SHADES = {-990: 0.7, -940: -0.8, -800: -0.8, -100: 0.7, 60: 1.0, 350: 2.5}
_IN_PLANE = ndimage.generate_binary_structure(2, 1)[None]


@dataclass(frozen=True)
class Body:
    """A scan's body on a coarse LPS grid. `shades` is 0 outside it, and `seen` is the field of view."""

    mask: sitk.Image
    shades: sitk.Image
    seen: sitk.Image
    hu: sitk.Image

    @classmethod
    def of(cls, scan: sitk.Image) -> Self:
        """Find the body in a scan in HU, of any orientation and spacing."""
        factors = [
            max(1, min(n, int(SPACING_MM / mm + 1e-3))) for mm, n in zip(scan.GetSpacing(), scan.GetSize(), strict=True)
        ]
        grid = grid_around(corners_mm(scan))
        hu = resampled(sitk.BinShrink(scan, factors), grid, outside=_UNSEEN_HU)
        mask = _mask(hu)
        shades = np.where(mask, np.interp(hu, list(_SHADES), list(_SHADES.values())), 0).astype(np.float32)
        y, x = (np.arange(size) - (size - 1) / 2 for size in hu.shape[1:])
        # Padding of -1024 looks like air, but lies outside the circle.
        seen = mask | ((hu > _PADDING_HU) & (np.hypot(y[:, None], x) < max(hu.shape[1:]) / 2))
        arrays = mask.astype(np.uint8), shades, seen.astype(np.uint8), hu
        return cls(*(lps_image(array, grid.GetOrigin()) for array in arrays))

    @property
    def width_mm(self) -> float:
        """The side of a square with the area of a typical slice. Adults have about 200 to 320 mm."""
        return width_mm(sitk.GetArrayViewFromImage(self.mask) > 0)


def width_mm(mask: Mask) -> float:
    """Return the root of the area of a typical slice of a coarse mask, or 0 if it is empty."""
    areas = mask.sum((1, 2))
    return float(np.quantile(areas[areas > 0], 0.7) ** 0.5 * SPACING_MM) if areas.any() else 0.0


def body_mask(scan: sitk.Image) -> sitk.Image:
    """Find the body in a CT: what is above -500 HU with its holes filled, with the limbs but without the table.

    Args:
        scan: A CT in HU, of any orientation and spacing.

    Returns:
        A mask of 0 and 1 on the scan's grid. It is found at 6 mm, so its outline is coarse.

    Example:
        >>> body_mask(scan)[48, 48, 36], body_mask(scan)[0, 0, 36]
        (1, 0)
    """
    mask: sitk.Image = sitk.Resample(
        Body.of(scan).mask, scan, sitk.Transform(), sitk.sitkNearestNeighbor, 0, sitk.sitkUInt8, True
    )
    return mask


def _mask(hu: NDArray[np.float32]) -> Mask:
    solid = hu > _SKIN_HU
    # Opening parts the body from a table that touches it.
    parts = cc3d.connected_components(ndimage.binary_opening(solid, _IN_PLANE), connectivity=6)
    sizes = np.bincount(parts.ravel())
    sizes[0] = 0
    fleshy = np.bincount(parts[(hu > _FLESH_HU[0]) & (hu < _FLESH_HU[1])], minlength=len(sizes)) > _FLESH_SHARE * sizes
    core = ((sizes > _LEAST_LIMB * sizes.max()) | (fleshy & (sizes > _LEAST_FLESH_VOXELS)))[parts]
    # Holes are filled slice by slice, since lungs are open at the end slices. A lung that the field of
    # view cuts is no hole, but still has chest wall in front of it and behind.
    air = cc3d.connected_components(
        np.pad(~solid, ((0, 0), (1, 1), (1, 1)), constant_values=True).reshape(-1, hu.shape[2] + 2), connectivity=4
    )
    filled = (air != air[0, 0]).reshape(len(hu), hu.shape[1] + 2, -1)[:, 1:-1, 1:-1]
    deep, wide = _between(core, 1), _between(core, 2)
    inside = (filled & (deep | wide) & ~solid) | (deep & (hu > _LUNG_HU)) | core
    return np.asarray(inside | (solid & ndimage.binary_dilation(inside, _IN_PLANE)))


def _between(mask: Mask, axis: int) -> Mask:
    """Return the voxels that have part of the mask on both sides along an axis."""
    after = np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
    return np.asarray(np.logical_or.accumulate(mask, axis) & after)
