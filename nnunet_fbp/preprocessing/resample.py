"""Resampling as one banded matrix per axis, which gives any box of the result on its own.

The grids are nnU-Net's: both cover the same extent, and values continue flat beyond the edges.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

import numpy as np
from numpy.typing import NDArray

from nnunet_fbp._support.floats import Floats
from nnunet_fbp.preprocessing.boxes import Box, chunks

_SPLINE_POLE = 3**0.5 - 2
_REACH = {0: 1, 1: 1, 3: 8}  # in voxels; the cubic spline's tail beyond is under 1e-4
_BAND_ROWS = 32
_TIE = 1e-5  # gives a tie to the nearest voxel's label, as nnU-Net does
_LABEL_CHUNK = (32, 64, 64)


def _interpolant(offset: NDArray[np.float64], order: int) -> NDArray[np.float64]:
    """Return the weight of a sample that lies `offset` voxels before the point wanted."""
    if order == 0:
        return ((offset >= -0.5) & (offset < 0.5)).astype(np.float64)
    if order == 1:
        return np.asarray(np.maximum(0, 1 - np.abs(offset)))
    knots = np.arange(-_REACH[3] - 2, _REACH[3] + 3)
    distance = np.abs(offset[..., None] - knots)
    b_spline = (np.maximum(0, 2 - distance) ** 3 - 4 * np.maximum(0, 1 - distance) ** 3) / 6
    return np.asarray(b_spline @ (3**0.5 * _SPLINE_POLE ** np.abs(knots)))


@dataclass(frozen=True)
class AxisMap:
    """How one axis is resampled. `order` is 0 (nearest), 1 (linear) or 3 (cubic spline).

    With `zooms`, the first and last voxels of both grids coincide, as in `scipy.ndimage.zoom`.
    """

    size_in: int
    size_out: int
    order: int = 1
    zooms: bool = False

    @property
    def step(self) -> float:
        """The input voxels from one output voxel to the next."""
        return (self.size_in - 1) / (self.size_out - 1) if self._is_zoom else self.size_in / self.size_out

    @property
    def first(self) -> float:
        """The place of the first output voxel among the input's."""
        return 0 if self._is_zoom else self.step / 2 - 0.5

    @property
    def _is_zoom(self) -> bool:
        return self.zooms and min(self.size_in, self.size_out) > 1

    def matrix(self, side: slice) -> Floats:
        """Return the weights that take `support(side)` to these output voxels."""
        return _band(self, side.start, side.stop)[1]

    def support(self, side: slice) -> slice:
        """Return the input voxels that these output voxels depend on."""
        return _band(self, side.start, side.stop)[0]


@lru_cache(maxsize=1024)
def _band(axis: AxisMap, start: int, stop: int) -> tuple[slice, Floats]:
    order = axis.order if axis.size_in != axis.size_out else 0
    index = np.arange(start, stop)[:, None]
    position = index * axis.step if axis.zooms else (index + 0.5) * axis.step - 0.5  # Ties fall by these roundings.
    taps = np.floor(position).astype(int) + np.arange(1 - _REACH[order], _REACH[order] + 1)
    weights = _interpolant(position - taps, order)
    rows, used = np.nonzero(weights)
    columns = taps[rows, used].clip(0, axis.size_in - 1)
    first, last = int(columns.min()), int(columns.max())
    matrix = np.zeros((stop - start, last - first + 1))
    np.add.at(matrix, (rows, columns - first), weights[rows, used])
    return slice(first, last + 1), (matrix / matrix.sum(1, keepdims=True)).astype(np.float32)


def support(maps: Sequence[AxisMap], box: Box) -> Box:
    """Return the box of the input that a box of the output depends on."""
    return tuple(axis.support(side) for axis, side in zip(maps, box, strict=True))


def resample(values: Floats, maps: Sequence[AxisMap], box: Box) -> Floats:
    """Return `box` of the result, given `support(maps, box)` of the input in the last axes of `values`."""
    dims = range(-len(maps), 0)
    # Shrinking first and growing last keeps the intermediate results small.
    for dim in sorted(dims, key=lambda dim: maps[dim].size_out / maps[dim].size_in):
        axis, side = maps[dim], box[dim]
        if axis.size_in == axis.size_out:
            continue
        origin = axis.support(side).start
        before, after = values.shape[:dim], values.shape[dim:][1:]
        lines = values.reshape(prod(before), values.shape[dim], prod(after))
        result = np.empty((len(lines), side.stop - side.start, prod(after)), np.float32)
        for start in range(side.start, side.stop, _BAND_ROWS):
            band, matrix = _band(axis, start, min(start + _BAND_ROWS, side.stop))
            source = lines[:, band.start - origin : band.stop - origin]
            target = result[:, start - side.start : start - side.start + len(matrix)]
            if after:
                np.matmul(matrix, source, out=target)
            else:
                np.matmul(source[..., 0], matrix.T, out=target[..., 0])
        values = result.reshape(*before, -1, *after)
    return values


def present(labels: NDArray[np.integer]) -> NDArray[np.intp]:
    """Return the values in a label map, in order."""
    low, high = labels.min(), labels.max()
    if low == high:
        return np.array([low], np.intp)
    flat = labels.ravel()  # Labels come in runs, and counting only the start of each is several times as fast.
    return np.flatnonzero(np.bincount(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0])))


def winners(scores: Floats) -> NDArray[np.int16]:
    """Return the argmax over the first axis. With few classes this is much faster than NumPy's."""
    best, index = scores[0].copy(), np.zeros(scores.shape[1:], np.int16)
    for i in range(1, len(scores)):
        np.maximum(index, (scores[i] > best) * np.int16(i), out=index)
        np.maximum(best, scores[i], out=best)
    return index


def resample_labels(labels: NDArray[np.integer], maps: Sequence[AxisMap]) -> NDArray[np.integer]:
    """Return a label map on the other grid: the label whose resampled mask is highest wins."""
    result = np.empty([axis.size_out for axis in maps], labels.dtype)
    nearest_maps = [replace(axis, order=0) for axis in maps]
    for box in chunks(result.shape, _LABEL_CHUNK):
        source = labels[support(maps, box)]
        values = present(source)
        if len(values) == 1:
            result[box] = values[0]
        else:
            masks = np.ascontiguousarray(source == values[:, None, None, None], np.float32)
            nearest = resample(labels[support(nearest_maps, box)].astype(np.float32), nearest_maps, box)
            scores = resample(masks, maps, box) + np.float32(_TIE) * (nearest == values[:, None, None, None])
            result[box] = values[winners(scores)]
    return result
