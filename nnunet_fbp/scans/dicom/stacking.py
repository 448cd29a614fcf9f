"""Placing DICOM slices on a regular grid, each where its header says."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.scan import Gap, Remarks, Scan, check_size

SAME_POSITION_MM = 0.02
_AIR_HU = -1024
_WIDE_GAP_MM = 10.5  # No protocol has slices further apart than 10 mm.
_ON_GRID = 0.1  # of a voxel; headers round their positions


@dataclass(frozen=True)
class Slice:
    """One image plane. `pixel_mm` and `shape` are (rows, columns), as in DICOM."""

    path: Path
    frame: int
    uid: str
    instance: int
    position_mm: tuple[float, ...]
    cosines: tuple[float, ...]
    pixel_mm: tuple[float, ...]
    shape: tuple[int, int]
    thickness_mm: float
    phase: tuple[str, ...]

    @cached_property
    def normal(self) -> NDArray[np.float64]:
        """The unit vector across the plane."""
        normal = np.cross(self.cosines[:3], self.cosines[3:])
        return np.asarray(normal / np.linalg.norm(normal))

    @property
    def axes(self) -> NDArray[np.float64]:
        """The directions of a row, a column and the normal, as columns."""
        return np.column_stack([self.cosines[:3], self.cosines[3:], self.normal])

    @cached_property
    def height_mm(self) -> float:
        """The position along the normal."""
        return float(self.normal @ self.position_mm)


def stack_slices(slices: Sequence[Slice]) -> Scan:
    """Return the slices, which are in order of height, as one image with perpendicular axes.

    The planes keep their direction, so the kernel can still be measured in them. Tilted ones are shifted
    within their plane, and missing heights are interpolated.
    """
    first = slices[0]
    axes = first.axes
    offsets_mm = (np.array([item.position_mm for item in slices]) - first.position_mm) @ axes
    heights, gaps = offsets_mm[:, 2], np.diff(offsets_mm[:, 2])
    if (gaps < SAME_POSITION_MM).any():
        raise FBPError("some slices lie at the same position, and no tag tells which belong together.")
    notes = []
    count = len(slices)
    is_even = np.abs(heights - np.linspace(0, heights[-1], count)).max() <= _ON_GRID * heights[-1] / max(count - 1, 1)
    if not is_even:
        count = round(heights[-1] / np.quantile(gaps, 0.25, method="lower")) + 1
        notes.append(f"the slices lie {gaps.min():.2f} to {gaps.max():.2f} mm apart, and were interpolated evenly")
    step_mm = heights[-1] / (count - 1) if count > 1 else first.thickness_mm or 1.0

    shifts = offsets_mm[:, 1::-1] / first.pixel_mm  # (rows, columns)
    shifts = np.where(np.abs(shifts - shifts.round()) < _ON_GRID, shifts.round(), shifts)
    if shifts.any():
        notes.append("the gantry was tilted, and the slices were shifted onto perpendicular axes")
    corner = np.floor(shifts.min(0))
    size = (np.ceil(shifts.max(0)) - corner + first.shape).astype(int).tolist()
    check_size((*size, count))

    planes = _read_planes(slices)
    if shifts.any():
        planes = thread_map(lambda i: _shifted(planes[i], shifts[i] - corner, size), range(len(planes)))
    origin = first.position_mm + axes[:, 1::-1] @ (corner * first.pixel_mm)
    grid = Grid((count, *size), (*first.pixel_mm[::-1], float(step_mm)), tuple(origin), tuple(axes.ravel()))
    image, volume = grid.blank(np.result_type(np.int16, *{plane.dtype for plane in planes}))
    for target, index in zip(volume, np.interp(np.arange(count) * step_mm, heights, range(len(slices))), strict=True):
        below, share = int(index), index % 1
        if is_even or share == 0:
            target[:] = planes[round(index)]
        else:
            target[:] = np.rint((1 - share) * planes[below] + share * planes[below + 1])
    wide = np.flatnonzero(gaps > max(_WIDE_GAP_MM, 1.5 * np.median(gaps) if len(gaps) else 0))
    missing = tuple(Gap(heights[i] / step_mm, heights[i + 1] / step_mm, float(gaps[i])) for i in wide)
    return Scan(image, Remarks(tuple(notes), gaps=missing))


def _read_planes(slices: Sequence[Slice]) -> list[NDArray[np.generic]]:
    @lru_cache(maxsize=4)
    def read(path: Path) -> NDArray[np.generic]:
        try:
            frames = sitk.GetArrayFromImage(sitk.ReadImage(path, imageIO="GDCMImageIO"))
        except RuntimeError:
            raise FBPError(f"the pixels of {path.name} are truncated or damaged.") from None
        if frames.dtype.kind == "f":
            return frames.astype(np.float32)
        return frames.astype(np.int16 if frames.min() >= -(2**15) and frames.max() < 2**15 else np.float32)

    read(slices[0].path)  # A file of many frames is then decoded by one thread only.
    return thread_map(lambda item: read(item.path)[item.frame], slices)


def _shifted(plane: NDArray[np.generic], shift: NDArray[np.float64], size: list[int]) -> NDArray[np.generic]:
    whole = np.floor(shift).astype(int)
    widths = [(before, total - before - n) for before, total, n in zip(whole, size, plane.shape, strict=True)]
    padded = np.pad(np.maximum(plane, _AIR_HU), widths, constant_values=_AIR_HU)
    # A spline of high order leaves the noise spectrum nearly as it was.
    return np.asarray(ndimage.shift(padded, shift - whole, order=5, mode="nearest") if (shift % 1).any() else padded)
