"""Coarse images along the LPS axes, and points in them."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

SPACING_MM = 6.0

Matrix = NDArray[np.floating]


def affine_of(image: sitk.Image) -> Matrix:
    """Return the 4×4 matrix from (x, y, z) indices to LPS millimetres."""
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    return affine


def transformed(matrix: Matrix, points: NDArray[Any]) -> Matrix:
    """Return (n, 3) points after an affine map."""
    return np.asarray(points @ matrix[:3, :3].T + matrix[:3, 3])


def corners_mm(image: sitk.Image) -> Matrix:
    """Return the eight outer corners of an image."""
    return transformed(affine_of(image), np.array(list(product(*((-0.5, n - 0.5) for n in image.GetSize())))))


def lps_image(array_zyx: NDArray[Any], origin_mm: Sequence[float], spacing_mm: float = SPACING_MM) -> sitk.Image:
    """Return an array as an image of cubic voxels along the LPS axes."""
    image: sitk.Image = sitk.GetImageFromArray(array_zyx)
    image.SetSpacing([spacing_mm] * 3)
    image.SetOrigin([float(mm) for mm in origin_mm])
    return image


def grid_around(points_mm: Matrix, spacing_mm: float = SPACING_MM) -> sitk.Image:
    """Return an empty image centred in the box of some points."""
    low, high = points_mm.min(0), points_mm.max(0)
    size = np.maximum(1, np.floor((high - low) / spacing_mm + 1e-3)).astype(int)
    return lps_image(np.zeros(size[::-1], np.uint8), (low + high - (size - 1) * spacing_mm) / 2, spacing_mm)


def resampled(
    image: sitk.Image, grid: sitk.Image, to_image: Matrix | None = None, *, outside: float = 0, nearest: bool = False
) -> NDArray[Any]:
    """Return an image's values on another grid. `to_image` takes the grid's millimetres to the image's."""
    matrix = np.eye(4) if to_image is None else to_image
    transform = sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())
    how, kind = (sitk.sitkNearestNeighbor, image.GetPixelID()) if nearest else (sitk.sitkLinear, sitk.sitkFloat32)
    return np.asarray(sitk.GetArrayFromImage(sitk.Resample(image, grid, transform, how, outside, kind)))
