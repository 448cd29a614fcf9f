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
_MOST_ZOOM = 2.5


@dataclass(frozen=True)
class View:
    """A scan at the design's spacing, cut only to its own extent. Vectors are (z, y, x)."""

    hu: Floats
    corner_mm: NDArray[np.float64]
    spacing_mm: NDArray[np.float64]

    @classmethod
    def of(cls, scan: sitk.Image, design: Design) -> Self:
        """Average a scan of any orientation and spacing down to the design's voxels."""
        corners_mm = OrganBox.of_voxels(scan, (0, 0, 0), scan.GetSize()).corners_mm[:, ::-1]
        wanted_mm = np.array(design.field_mm or corners_mm[1] - corners_mm[0]) / design.shape_zyx
        view = cls._sampled(scan, corners_mm, wanted_mm)
        if design.field_mm and design.least_width_mm and 0 < (width_mm := view.width_mm()) < design.least_width_mm:
            return cls._sampled(scan, corners_mm, wanted_mm / min(design.least_width_mm / width_mm, _MOST_ZOOM))
        return view

    @classmethod
    def _sampled(cls, scan: sitk.Image, corners_mm: NDArray[np.float64], wanted_mm: NDArray[np.float64]) -> Self:
        low, high = corners_mm
        shape = np.maximum(1, np.rint((high - low) / wanted_mm)).astype(int)
        spacing = (high - low) / shape
        factors = np.clip(spacing.min() // scan.GetSpacing(), 1, scan.GetSize()).astype(int)
        grid = (shape[::-1].tolist(), sitk.Transform(), sitk.sitkLinear, (low + spacing / 2)[::-1], spacing[::-1])
        image = sitk.Resample(
            sitk.BinShrink(scan, factors.tolist()), *grid, np.eye(3).ravel(), AIR_HU, sitk.sitkFloat32
        )
        return cls(sitk.GetArrayFromImage(image).clip(AIR_HU, _HIGHEST_HU), low, spacing)

    def width_mm(self) -> float:
        """Return the diameter of a circle as large as the body's wide slices, lungs included."""
        areas = [ndimage.binary_fill_holes(plane > _BODY_HU).sum() for plane in self.hu[::4]]
        return float(2 * np.sqrt(np.quantile(areas, 0.8) * self.spacing_mm[1:].prod() / np.pi))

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
            edges = _sobel(density) / 10
        case "log":
            edges = np.abs(ndimage.gaussian_laplace(density, 1)) * 2
        case "canny":
            edges = sitk.GetArrayFromImage(
                sitk.CannyEdgeDetection(sitk.GetImageFromArray(density), 0.03, 0.08, [1.0] * 3)
            )
    return np.stack([intensity, density, np.minimum(edges, 1)])


def _sobel(values: Floats) -> Floats:
    """Return the size of Sobel's gradient. Whole planes at a time are four times as fast as SciPy's lines."""
    padded, total = np.pad(values, 1, "edge"), np.zeros_like(values)
    for axis in range(3):
        slope = np.moveaxis(padded, axis, 0)
        slope = slope[2:] - slope[:-2]
        slope = slope[:, 2:] + slope[:, :-2] + 2 * slope[:, 1:-1]
        slope = slope[..., 2:] + slope[..., :-2] + 2 * slope[..., 1:-1]
        total += np.moveaxis(slope * slope, 0, axis)
    return np.sqrt(total)
