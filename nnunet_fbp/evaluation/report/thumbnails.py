"""A scan's three planes side by side, small enough for a thousand of them to share one file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from atlas.space import corners_mm, grid_around, lps_image, resampled
from nnunet_fbp.evaluation.pictures import busiest_plane, data_uri

_PIXELS = 256  # along a scan's longest side
_GAP = 6
# Soft tissue gets most of the greys, and the lungs keep a few.
_GREYS = {-1000: 0, -200: 40, 250: 235, 1000: 255}
_FILL_ALPHA = 60


@dataclass(frozen=True)
class Planes:
    """An axial, a coronal and a sagittal plane, with the head or the front at the top. Vectors are (x, y, z)."""

    low_mm: NDArray[np.float64]
    pixel_mm: float
    size: tuple[int, ...]
    through_mm: tuple[float, ...]

    @classmethod
    def of(cls, labels: sitk.Image) -> Self:
        """Choose the planes that show most of a label map's organs."""
        corners = corners_mm(labels)
        extent_mm = np.ptp(corners, axis=0)
        pixel_mm = float(extent_mm.max() / _PIXELS)
        coarse = grid_around(corners, 3 * pixel_mm)
        sample = resampled(labels, coarse, nearest=True)
        through_mm = coarse.TransformIndexToPhysicalPoint([busiest_plane(sample, axis) for axis in (2, 1, 0)])
        return cls(
            corners.min(0), pixel_mm, tuple(np.maximum(1, extent_mm / pixel_mm).astype(int).tolist()), through_mm
        )

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of the strip."""
        x, y, z = self.size
        return max(y, z), 2 * x + y + 2 * _GAP

    def _views(self) -> list[tuple[int, int, int, int]]:
        """Return for each plane the axes to its right and along its height, and its first column and row."""
        (x, y, z), height = self.size, self.shape[0]
        side_top = (height - z) // 2
        return [(0, 1, 0, (height - y) // 2), (0, 2, x + _GAP, side_top), (1, 2, 2 * (x + _GAP), side_top)]

    def _strip(self, image: sitk.Image, *, outside: int, nearest: bool) -> NDArray[Any]:
        strip = np.full(self.shape, outside, np.float32)
        for right, up, column, row in self._views():
            across, size, origin = 3 - right - up, list(self.size), self.low_mm + self.pixel_mm / 2
            size[across], origin[across] = 1, self.through_mm[across]
            grid = lps_image(np.zeros(size[::-1], np.uint8), origin.tolist(), self.pixel_mm)
            plane = resampled(image, grid, outside=outside, nearest=nearest).take(0, 2 - across)
            strip[row : row + size[up], column : column + size[right]] = plane[::-1] if up == 2 else plane
        return strip

    def rectangles(self, corners: NDArray[np.float64], *, cut_only: bool) -> list[tuple[int, ...]]:
        """Return a box's left, top, width and height in each plane, or with `cut_only` in each that cuts it."""
        found = []
        low, high = np.rint((corners - self.low_mm) / self.pixel_mm).clip(0, self.size).astype(int).tolist()
        for right, up, column, row in self._views():
            across = 3 - right - up
            if not cut_only or corners[0, across] <= self.through_mm[across] <= corners[1, across]:
                top = self.size[up] - high[up] if up == 2 else low[up]
                found.append((column + low[right], row + top, *(max(2, high[i] - low[i]) for i in (right, up))))
        return found

    def greys(self, scan: sitk.Image) -> str:
        """Return a scan's picture."""
        hu = self._strip(scan, outside=-1000, nearest=False)
        return data_uri(Image.fromarray(np.interp(hu, list(_GREYS), list(_GREYS.values())).astype(np.uint8)), "jpeg")

    def overlay(self, labels: sitk.Image, colours: Mapping[int, Sequence[float]], *, filled: bool) -> str:
        """Return the outline of each label that has a colour, on a clear ground."""
        values = self._strip(labels, outside=0, nearest=True).astype(int)
        table = np.zeros((max([values.max(), *colours]) + 1, 4), np.uint8)
        for value, colour in colours.items():
            table[value] = *(round(255 * part) for part in colour[:3]), 255
        picture, cross = table[values], ndimage.generate_binary_structure(2, 1)
        inner = ndimage.grey_erosion(values, footprint=cross) == values
        picture[inner, 3] = np.minimum(picture[inner, 3], _FILL_ALPHA * filled)
        return data_uri(Image.fromarray(picture), "webp", lossless=True, method=1)
