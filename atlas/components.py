"""The connected pieces of a label map, each with a sample of its points."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import cc3d
import numpy as np
from contourpy import contour_generator
from numpy.typing import NDArray

from atlas.space import Matrix, transformed

_SAMPLE_MM = 4.0


@dataclass(frozen=True, eq=False)
class Component:
    """One connected component. `box` indexes the label map that it was found in."""

    value: int
    volume_ml: float
    box: tuple[slice, ...]
    points_mm: Matrix
    _number: int
    _numbers: NDArray[Any]

    @property
    def mask(self) -> NDArray[np.bool_]:
        """The piece's voxels within its box."""
        return np.asarray(self._numbers == self._number)

    def roundness(self, affine: Matrix) -> float:
        """Return the volume over that of a ball with the same moment of inertia: 1 for a ball, and 0.6 for a kidney."""
        spacing_mm = np.linalg.norm(affine[:3, 2::-1], axis=0)
        square_mm = ((np.argwhere(self.mask).var(0) + 1 / 12) * spacing_mm**2).sum()
        return float(1000 * self.volume_ml / (4 / 3 * np.pi * (5 / 3 * square_mm) ** 1.5))

    def corners_mm(self, affine: Matrix) -> Matrix:
        """Return the low and the high corner of the box."""
        corners = transformed(
            affine, np.array(list(product(*((side.start, side.stop) for side in self.box[::-1])))) - 0.5
        )
        return np.array([corners.min(0), corners.max(0)])

    def outline_mm(self, affine: Matrix) -> Matrix:
        """Return the outline of the piece's largest axial section."""
        axis = int(np.abs(affine[2, 2::-1]).argmax())
        planes = np.moveaxis(self.mask, axis, 0)
        level = int(planes.sum((1, 2)).argmax())
        lines = [np.asarray(line) for line in contour_generator(z=np.pad(planes[level], 1)).lines(0.5)]
        line = max(lines, key=len)
        index = np.insert(line[:, ::-1] - 1, axis, level, axis=1) + [side.start for side in self.box]
        return transformed(affine, index[:, ::-1])


def find_components(labels: NDArray[Any], affine: Matrix) -> list[Component]:
    """Return the pieces of a (z, y, x) label map. `affine` takes (x, y, z) indices to millimetres."""
    planes = np.asarray(labels.any(0))
    extents = [np.flatnonzero(line) for line in (labels.any((1, 2)), planes.any(1), planes.any(0))]
    if not len(extents[0]):
        return []
    corner = np.array([extent[0] for extent in extents])
    crop = np.ascontiguousarray(labels[tuple(slice(extent[0], extent[-1] + 1) for extent in extents)])
    numbers = cc3d.connected_components(crop)
    statistics = cc3d.statistics(numbers)

    steps = np.maximum(1, _SAMPLE_MM / np.linalg.norm(affine[:3, 2::-1], axis=0)).astype(int)
    index = np.argwhere(numbers[:: steps[0], :: steps[1], :: steps[2]]) * steps
    owners = numbers[*index.T]
    counts = np.bincount(owners, minlength=len(statistics["voxel_counts"]))
    samples = np.split(index[np.argsort(owners, kind="stable")], np.cumsum(counts)[:-1])
    voxel_ml = abs(np.linalg.det(affine)) / 1000
    pieces = []
    for number in range(1, len(samples)):
        box, sample = statistics["bounding_boxes"][number], samples[number]
        if not len(sample):
            sample = np.argwhere(numbers[box] == number)[:1] + [side.start for side in box]
        pieces.append(
            Component(
                value=int(crop[*sample[0]]),
                volume_ml=float(statistics["voxel_counts"][number] * voxel_ml),
                box=tuple(
                    slice(side.start + first, side.stop + first)
                    for side, first in zip(box, corner.tolist(), strict=True)
                ),
                points_mm=transformed(affine, (sample + corner)[:, ::-1]),
                _number=number,
                _numbers=numbers[box],
            )
        )
    return pieces
