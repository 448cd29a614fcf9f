"""The network's view of a scan: windows along the LPS axes, and their three channels."""

from dataclasses import dataclass
from math import ceil
from typing import Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from localizer.boxes import OrganBox
from localizer.design import Design

Floats = NDArray[np.float32]

AIR_HU = -1000.0
_HIGHEST_HU = 1600.0
_BODY_HU = -300


@dataclass(frozen=True)
class View:
    """A scan at the design's spacing, cut only to its own extent. Vectors are (z, y, x)."""

    hu: Floats
    corner_mm: NDArray[np.float64]
    spacing_mm: NDArray[np.float64]

    @classmethod
    def of(cls, scan: sitk.Image, design: Design) -> Self:
        """Average a scan of any orientation and spacing down to the design's voxels."""
        low, high = OrganBox.of_voxels(scan, (0, 0, 0), scan.GetSize()).corners_mm[:, ::-1]
        wanted_mm = np.array(design.field_mm or high - low) / design.shape_zyx
        shape = np.maximum(1, np.rint((high - low) / wanted_mm)).astype(int)
        spacing = (high - low) / shape
        factors = np.clip(spacing.min() // scan.GetSpacing(), 1, scan.GetSize()).astype(int)
        grid = (shape[::-1].tolist(), sitk.Transform(), sitk.sitkLinear, (low + spacing / 2)[::-1], spacing[::-1])
        image = sitk.Resample(
            sitk.BinShrink(scan, factors.tolist()), *grid, np.eye(3).ravel(), AIR_HU, sitk.sitkFloat32
        )
        return cls(sitk.GetArrayFromImage(image).clip(AIR_HU, _HIGHEST_HU), low, spacing)

    def to_voxels(self, box: OrganBox) -> NDArray[np.float64]:
        """Return a box's corners in voxels, where voxel i spans i to i + 1."""
        return np.asarray((box.corners_mm[:, ::-1] - self.corner_mm) / self.spacing_mm)

    def to_box(self, corners: NDArray[np.float64], confidence: float) -> OrganBox:
        """Undo `to_voxels`."""
        return OrganBox.around((corners * self.spacing_mm + self.corner_mm)[:, ::-1], confidence)

    def centre(self, design: Design) -> NDArray[np.float64]:
        """Return the middle of the scan's length, on the body's axis."""
        centre, body = np.array(self.hu.shape) / 2, self.hu > _BODY_HU
        if design.field_mm and body.any():
            centre[1:] = np.add(ndimage.center_of_mass(body.sum(0)), 0.5)
        return np.asarray(centre)

    def window_starts(self, design: Design) -> list[NDArray[np.intp]]:
        """Return the first voxel of each window. They overlap by half."""
        start = np.rint(self.centre(design) - np.array(design.shape_zyx) / 2).astype(np.intp)
        spare = len(self.hu) - design.shape_zyx[0]
        heights = np.linspace(0, spare, ceil(2 * spare / design.shape_zyx[0]) + 1) if spare > 0 else start[:1]
        return [np.array([round(height), *start[1:]]) for height in heights]

    def window(self, start: NDArray[np.intp], design: Design) -> Floats:
        """Return a window's HU, with air beyond the scan."""
        return np.asarray(ndimage.affine_transform(self.hu, np.ones(3), start, design.shape_zyx, order=0, cval=AIR_HU))


def channels(hu: Floats, design: Design) -> Floats:
    """Return the intensity, the soft-tissue density and its edges, each from 0 to 1."""
    intensity = (hu.clip(AIR_HU, _HIGHEST_HU) - AIR_HU) / (_HIGHEST_HU - AIR_HU)
    if design.edges is None:
        return np.asarray(intensity[None])
    density = np.exp(-np.minimum(np.square((hu - 100) / 150), 30))  # Denormal numbers would be slow.
    match design.edges:
        case "sobel":
            edges = ndimage.generic_gradient_magnitude(density, ndimage.sobel) / 10
        case "log":
            edges = np.abs(ndimage.gaussian_laplace(density, 1)) * 2
        case "canny":
            edges = sitk.GetArrayFromImage(
                sitk.CannyEdgeDetection(sitk.GetImageFromArray(density), 0.03, 0.08, [1.0] * 3)
            )
    return np.stack([intensity, density, np.minimum(edges, 1)])
