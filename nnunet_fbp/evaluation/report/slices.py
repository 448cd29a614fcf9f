"""A scan's axial slices as pictures, small enough for a thousand scans to share one file."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from PIL import Image

from atlas.space import Matrix, corners_mm, resampled
from nnunet_fbp.evaluation.pictures import data_uri
from nnunet_fbp.scans.grid import Grid

# The grey of some HU. Soft tissue gets most of them, and enough are left for the page's lung and bone windows.
GREYS = (-1024, 0), (-200, 70), (300, 230), (1500, 255)
_MOST_PIXELS, _MOST_SLICES = 288, 160
_COLUMNS = 12
_BLOCK = 16  # Lossy compression works on blocks, which must not span two slices.
_BODY_HU = -400


@dataclass(frozen=True)
class Slices:
    """A grid along the LPS axes. Its rows and columns are as a radiologist sees them, from the feet."""

    grid: Grid

    @classmethod
    def of(cls, maps: Sequence[sitk.Image], scan: sitk.Image | None) -> Self:
        """Lay slices over some label maps on one grid, cut to the body and the labels if there is a scan."""
        corners, own = corners_mm(maps[0]), Grid.of(maps[0])
        low, high = corners.min(0), corners.max(0)
        step_mm = own.spacing_mm[int(np.abs(own.affine[2, :3] / own.spacing_mm).argmax())]
        count = int(np.clip(round((high[2] - low[2]) / step_mm), 1, _MOST_SLICES))
        if scan is not None:
            rough = cls._between(low, high, (min(count, 24), 64, 64))
            seen = ((rough.hu(scan) > _BODY_HU).mean(0) > 0.2) | np.any(
                [rough.labels(labels) for labels in maps], (0, 1)
            )
            for axis, line in enumerate((seen.any(0), seen.any(1)) if seen.any() else ()):
                ends = (np.flatnonzero(line)[[0, -1]] + [-2, 3]).clip(0, 64)
                low[axis], high[axis] = low[axis] + ends * rough.grid.spacing_mm[axis]
        pixel_mm = max((high - low)[:2].max() / _MOST_PIXELS, min(own.spacing_mm) / 2)
        size = np.ceil((high - low)[:2] / pixel_mm / _BLOCK - 1e-6) * _BLOCK
        spare = np.append(size * pixel_mm - (high - low)[:2], 0) / 2
        return cls._between(low - spare, high + spare, (count, int(size[1]), int(size[0])))

    @classmethod
    def _between(cls, low_mm: Matrix, high_mm: Matrix, shape: tuple[int, int, int]) -> Self:
        spacing_mm = (high_mm - low_mm) / shape[::-1]
        return cls(Grid(shape, tuple(spacing_mm), tuple(low_mm + spacing_mm / 2), tuple(np.eye(3).ravel())))

    def hu(self, scan: sitk.Image) -> NDArray[Any]:
        """Return a scan on the grid."""
        return resampled(scan, self.grid.blank(np.uint8)[0], outside=-1024)

    def labels(self, labels: sitk.Image) -> NDArray[Any]:
        """Return a label map on the grid."""
        return resampled(labels, self.grid.blank(np.uint8)[0], nearest=True)

    def place(self, points_mm: Sequence[Sequence[float]]) -> Matrix:
        """Return the column, row and slice of some points. Pixel i spans i to i + 1."""
        return np.asarray((np.array(points_mm) - self.grid.origin_mm) / self.grid.spacing_mm + 0.5)

    def number(self, place: float | np.floating) -> int:
        """Return the slice that holds a place, or the nearest one."""
        return int(np.clip(place, 0, self.grid.shape_zyx[0] - 1))


def grey_picture(hu: NDArray[Any]) -> str:
    """Return slices of HU side by side, or one."""
    knots, levels = np.transpose(GREYS)
    table = np.interp(np.arange(knots[0], knots[-1] + 1), knots, levels).round().astype(np.uint8)
    greys = table.take((hu - GREYS[0][0]).astype(np.int32), mode="clip")
    return data_uri(Image.fromarray(_mosaic(greys)), "webp", quality=62, method=1)


def label_picture(numbers: NDArray[np.uint8]) -> str:
    """Return slices of labels side by side, without loss."""
    return data_uri(Image.fromarray(_mosaic(numbers)), "webp", lossless=True, method=1, quality=20)


def _mosaic(slices: NDArray[np.uint8]) -> NDArray[np.uint8]:
    if slices.ndim == 2:
        return slices
    columns = min(_COLUMNS, len(slices))
    rows, (height, width) = ceil(len(slices) / columns), slices.shape[1:]
    padded = np.pad(slices, [(0, rows * columns - len(slices)), (0, 0), (0, 0)])
    return padded.reshape(rows, columns, height, width).swapaxes(1, 2).reshape(rows * height, columns * width)
