"""Placing DICOM slices on a regular grid, each where its header says."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.scans.dicom.headers import SAME_POSITION_MM, Slice
from nnunet_fbp.scans.dicom.pixels import AIR_HU, read_planes
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.scan import Gap, Remarks, Scan, check_size

_WIDE_GAP_MM = 10.5  # No protocol has slices further apart than 10 mm.
_MOST_GROWTH = 20  # of the voxels, by filling gaps and undoing a tilt
_ON_GRID = 0.1  # of a voxel; headers round their positions


def stack_slices(slices: Sequence[Slice]) -> Scan:
    """Return the slices, which are in order of height, as one image with perpendicular axes.

    The planes keep their direction, so the kernel can still be measured in them. Tilted ones are shifted
    within their plane, and missing heights are interpolated.
    """
    slices, notes = _without_repeats(slices)
    first = slices[0]
    axes = first.axes
    offsets_mm = (np.array([item.position_mm for item in slices]) - first.position_mm) @ axes
    heights, gaps = offsets_mm[:, 2], np.diff(offsets_mm[:, 2])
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
    if prod(size) * count > _MOST_GROWTH * prod(first.shape) * len(slices):
        raise FBPError("its slices lie too far apart or askew to be one volume.")

    planes = read_planes(slices)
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
    return Scan(image, Remarks(tuple(notes), tuple(filter(None, dict.fromkeys(s.warning for s in slices))), missing))


def _without_repeats(slices: Sequence[Slice]) -> tuple[list[Slice], list[str]]:
    """Return one slice for each height, and a note if others were left out."""
    kept, twins = [slices[0]], []
    for item in slices[1:]:
        if item.height_mm - kept[-1].height_mm >= SAME_POSITION_MM:
            kept.append(item)
        elif item.acquisition == kept[-1].acquisition:
            twins += [kept[-1], item]
        else:  # The steps of one acquisition overlap.
            kept[-1] = min(kept[-1], item, key=lambda own: (len(own.acquisition), own.acquisition))
    planes = read_planes(twins) if twins else []
    if not all(map(np.array_equal, planes[::2], planes[1::2], strict=False)):
        raise FBPError("different slices lie at the same position, and no tag tells which belong together.")
    repeats = len(slices) - len(kept)
    return kept, [f"{repeats} of its slices repeat a position, and were left out"] * bool(repeats)


def _shifted(plane: NDArray[np.generic], shift: NDArray[np.float64], size: list[int]) -> NDArray[np.generic]:
    whole = np.floor(shift).astype(int)
    widths = [(before, total - before - n) for before, total, n in zip(whole, size, plane.shape, strict=True)]
    padded = np.pad(np.maximum(plane, AIR_HU), widths, constant_values=AIR_HU)
    # A spline of high order leaves the noise spectrum nearly as it was.
    return np.asarray(ndimage.shift(padded, shift - whole, order=5, mode="nearest") if (shift % 1).any() else padded)
