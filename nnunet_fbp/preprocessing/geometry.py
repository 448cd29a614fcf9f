"""The relation between a scan's grid and the network's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.preprocessing.boxes import Box, shape_of, whole
from nnunet_fbp.preprocessing.resample import AxisMap
from nnunet_fbp.scans.grid import Grid, reorientation


@dataclass(frozen=True)
class Geometry:
    """A scan's array is turned to the network's axes, cut to `crop` and resampled by `inward`."""

    grid: Grid
    axes: tuple[int, ...]
    flipped: tuple[int, ...]
    crop: Box
    inward: tuple[AxisMap, ...]
    outward: tuple[AxisMap, ...]

    @classmethod
    def of(cls, channels: Sequence[sitk.Image], configuration: Configuration) -> Self:
        """Lay the network's grid over a scan, exactly as nnU-Net would."""
        uncut = cls.on(Grid.of(channels[0]), configuration)
        if configuration.zooms:
            return uncut
        crop = nonzero_box([uncut.view(sitk.GetArrayViewFromImage(channel)) for channel in channels])
        return cls.on(uncut.grid, configuration, crop)

    @classmethod
    def on(cls, grid: Grid, configuration: Configuration, crop: Box | None = None, shape: Sequence[int] = ()) -> Self:
        """Return the geometry of a grid whose crop is known, and perhaps the `shape` that it is resampled to."""
        axes, flips = reorientation(grid.orientation, configuration.orientation or grid.orientation)
        axes = tuple(axes[i] for i in configuration.transpose)
        flipped = tuple(i for i, source in enumerate(configuration.transpose) if flips[source])
        crop = crop or whole([grid.shape_zyx[axis] for axis in axes])
        from_mm = tuple(grid.spacing_mm[::-1][axis] for axis in axes)
        to_mm = (from_mm[0], *configuration.spacing_mm)[-3:] if configuration.resamples else from_mm
        to_mm = tuple(wanted or own for wanted, own in zip(to_mm, from_mm, strict=True))
        sizes = [(n, max(1, round(a / b * n))) for n, a, b in zip(shape_of(crop), from_mm, to_mm, strict=True)]
        sizes = list(zip(shape_of(crop), shape, strict=True)) if shape else sizes
        inward = zip(sizes, configuration.image_interpolation.orders(from_mm, to_mm), strict=True)
        outward = zip(sizes, configuration.score_interpolation.orders(to_mm, from_mm), strict=True)
        to_network = tuple(AxisMap(native, network, order, configuration.zooms) for (native, network), order in inward)
        to_scan = tuple(AxisMap(network, native, order, configuration.zooms) for (native, network), order in outward)
        return cls(grid, axes, flipped, crop, to_network, to_scan)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the network's grid."""
        return tuple(axis.size_out for axis in self.inward)

    def view(self, array_zyx: NDArray[Any]) -> NDArray[Any]:
        """Return a view of an array on the scan's grid, turned and cut but not resampled."""
        return np.flip(array_zyx.transpose(self.axes), self.flipped)[self.crop]

    @property
    def upright_grid(self) -> Grid:
        """Where the network's voxels lie in the scan's coarse copy."""
        return replace(self, grid=self.grid.upright).network_grid

    @property
    def network_grid(self) -> Grid:
        """Where the network's voxels lie in the patient."""
        index_map = np.zeros((4, 4))  # from the network's (x, y, z) index to the scan's
        index_map[3, 3] = 1
        for i, (axis, side, resized) in enumerate(zip(self.axes, self.crop, self.inward, strict=True)):
            step, first = resized.step, side.start + resized.first
            if i in self.flipped:
                step, first = -step, self.grid.shape_zyx[axis] - 1 - first
            index_map[2 - axis, [2 - i, 3]] = step, first
        return Grid.from_affine(self.grid.affine @ index_map, self.shape)


def nonzero_box(arrays: Sequence[NDArray[Any]]) -> Box:
    """Return nnU-Net's crop. Searching from the faces inward ends at once on CT, where air is not zero."""
    box = []
    for axis, size in enumerate(arrays[0].shape):
        planes = [np.moveaxis(array, axis, 0) for array in arrays]
        first = next((i for i in range(size) if any(p[i].any() for p in planes)), 0)
        last = next((i for i in reversed(range(size)) if any(p[i].any() for p in planes)), size - 1)
        box.append(slice(first, last + 1))
    return tuple(box)
