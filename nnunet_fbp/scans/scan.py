"""A scan in memory, and the checks that it is one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.kernel.stack import PADDING_BELOW_HU

MOST_VOXELS = 2**31  # 1024 × 1024 × 2048
MOST_COMPRESSION = 1032  # which deflate reaches on nothing but zeros
NO_ORIENTATION = "the header gives no orientation: LPS is assumed, so check left and right"
KERNEL_NAME_TAG, THICKNESS_TAG = "0018|1210", "0018|0050"
_SPACING_MM, _LONGEST_MM = (0.05, 30.0), 8000  # Beyond these, the header's units are wrong.
_LEAST_VOLUME = 0.5  # of the parallelepiped of the three unit directions
_SAMPLES = 500_000
_MOST_PADDING_VALUES = 20  # Padding is constant, but lung and skin that were shifted below air are not.
_SOFT_TISSUE_HU, _LEAST_TISSUE = 150, 0.02


class Gap(NamedTuple):
    """A stretch without slices, between two places along an image's z index, that was interpolated."""

    first: float
    last: float
    length_mm: float


class Remarks(NamedTuple):
    """What a reader has to say. `notes` need no action, whereas `warnings` and `gaps` are reasons to check a result."""

    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()


@dataclass(frozen=True)
class Scan:
    """An image as read, with the header to write results under."""

    image: sitk.Image
    remarks: Remarks = field(default_factory=Remarks)
    nifti_header: Any = None
    stamp: str = ""  # of the command that wrote the file


def check_size(shape: tuple[int, ...]) -> None:
    """Refuse a header that is not of one volume, or is too large, before its voxels are read."""
    if len(shape) < 3 or prod(shape[3:]) != 1 or min(shape) < 1:
        raise FBPError(f"its shape is {shape}, but a scan is one 3-D volume.")
    if prod(shape) > MOST_VOXELS:
        raise FBPError(f"its {' × '.join(map(str, shape))} voxels are more than the limit of {MOST_VOXELS:,}.")


def check_geometry(image: sitk.Image) -> None:
    """Refuse an image whose grid cannot be a CT scan's."""
    check_size(image.GetSize())
    if image.GetDimension() != 3 or image.GetNumberOfComponentsPerPixel() != 1:
        raise FBPError("it must be 3-D, with one value in each voxel.")
    spacing = np.array(image.GetSpacing())
    plausible = _SPACING_MM[0] <= spacing.min() and spacing.max() <= _SPACING_MM[1]
    if not plausible or (spacing * image.GetSize()).max() > _LONGEST_MM:
        sizes = " × ".join(f"{mm:g}" for mm in spacing)
        raise FBPError(f"a spacing of {sizes} mm is not a CT scan's. Check the header's units.")
    check_axes(image.GetDirection())
    if not np.isfinite(image.GetOrigin()).all():
        raise FBPError("its origin is not a number. Check the header.")


def check_axes(direction: Sequence[float]) -> None:
    """Refuse a direction matrix, given row by row, whose axes span no proper volume."""
    if not np.isfinite(direction).all() or abs(np.linalg.det(np.reshape(direction, (3, 3)))) < _LEAST_VOLUME:
        raise FBPError("its axes are far from perpendicular. Check the header.")


def check_finite(image: sitk.Image) -> None:
    """Refuse NaN and infinity."""
    array = sitk.GetArrayViewFromImage(image)
    if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
        raise FBPError("it holds NaN or infinite values.")


def check_hounsfield(image: sitk.Image) -> None:
    """Refuse values that are not HU, naming what they look like."""
    check_finite(image)
    array = sitk.GetArrayViewFromImage(image).ravel()
    values = array[:: array.size // _SAMPLES | 1]
    is_varied_below_air = len(np.unique(values[values < PADDING_BELOW_HU].round())) > _MOST_PADDING_VALUES
    values = values[values > PADDING_BELOW_HU]
    if not values.size or values.min() == values.max():
        raise FBPError("it is blank.")
    if is_varied_below_air and np.mean(np.abs(values) < _SOFT_TISSUE_HU) < _LEAST_TISSUE:
        raise FBPError(
            "its values are not Hounsfield units, as its tissue lies near -1000 and its air far below: "
            "the intercept of -1024 seems to have been applied twice."
        )
    low, median, high = np.percentile(values, [0.2, 50, 99.8])
    piled_at_floor = np.mean(values == values.min()) > 0.05
    is_soft_tissue_crop = low < -30 and -150 < median < 300 and high - low > 100 and not piled_at_floor
    if low < -400 or is_soft_tissue_crop:
        return
    if low >= 0 and values.max() <= 255 and len(np.unique(values)) < 40:
        guess = "it looks like a label map"
    elif high - low < 30:
        guess = "it looks normalised"
    elif low >= 0 and values.max() <= 255:
        guess = "it looks windowed to 0-255"
    elif low < -30 and high < 900:
        guess = "it looks clipped to a window"
    elif np.mean(np.abs(values - 1024.0) < 150) > 0.5 * np.mean(values > 500) > 0:
        guess = "it looks offset by 1024"
    else:
        guess = "it may be MR or PET"
    raise FBPError(
        f"its values ({values.min():g} to {values.max():g}) are not Hounsfield units, in which air is -1000: {guess}."
    )
