"""A scan as the scanner made it: a stack of slices, with padding outside the field of view."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import isclose
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

PADDING_BELOW_HU = -1500  # No undershoot reaches this; padding of -2000, -2048 and -3024 does.
_EQUAL_SPACING = 0.01


@dataclass(frozen=True)
class Stack:
    """A view of a scan in HU whose first axis is the one across the acquisition plane."""

    slices: NDArray[Any]
    pixel_mm: tuple[float, float]
    spacing_mm: float  # between slices
    thickness_mm: float = 0.0  # of a slice, if that is known

    @classmethod
    def of(cls, array: NDArray[Any], spacing_mm: Sequence[float], thickness_mm: float = 0.0) -> Self:
        """Find the acquisition plane: the one with square pixels, and by preference that across the first axis."""
        planes = {axis: (*spacing_mm[:axis], *spacing_mm[axis + 1 :]) for axis in range(3)}
        axis = next((a for a, mm in planes.items() if isclose(*mm, rel_tol=_EQUAL_SPACING)), 0)
        return cls(np.moveaxis(array, axis, 0), (planes[axis][0], planes[axis][1]), spacing_mm[axis], thickness_mm)

    @property
    def has_square_pixels(self) -> bool:
        """Whether the pixels are as every CT scanner makes them."""
        return isclose(*self.pixel_mm, rel_tol=_EQUAL_SPACING)

    def spread(self, count: int, *, spare: int = 0) -> NDArray[np.intp]:
        """Return up to `count` slice numbers, evenly spread and leaving out the last `spare`."""
        available = len(self.slices) - spare
        count = min(count, available)
        return ((np.arange(count) + 0.5) * available / count).astype(np.intp)


@lru_cache(maxsize=4)
def _beyond_circle(shape: tuple[int, ...], margin: float) -> NDArray[np.bool_]:
    y, x = (np.arange(size) - (size - 1) / 2 for size in shape)
    return np.asarray(np.hypot(y[:, None], x) > max(shape) / 2 + margin)


def padding_with_rim(image: NDArray[Any], outside: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a slice's padding, with the rim where clipped air may be taken for it. Slices mostly share this mask."""
    is_like_air = outside[0, 0] and image[0, 0] >= PADDING_BELOW_HU
    return np.asarray(outside | _beyond_circle(outside.shape, -2)) if is_like_air else outside


def padding(image: NDArray[Any]) -> NDArray[np.bool_]:
    """Return the pixels of a slice that lie outside the field of view.

    Padding of -1024 is also the value of clipped air, so it is known by filling the corners.
    """
    mask: NDArray[np.bool_] = image < PADDING_BELOW_HU
    if not mask[0, 0] and image[0, 0] == image[-1, -1]:
        same = image == image[0, 0]
        if (same | ~_beyond_circle(image.shape, 2)).all():
            mask |= same & _beyond_circle(image.shape, -2)
    return mask


def store_slice(values: NDArray[Any], out: NDArray[Any], source: NDArray[Any], outside: NDArray[np.bool_]) -> None:
    """Put a changed slice into `out`, rounded for an integer type, with the padding of its `source`."""
    limits = np.iinfo(out.dtype) if out.dtype.kind in "iu" else None
    out[:] = np.rint(values, out=values).clip(limits.min, limits.max, out=values) if limits else values
    np.copyto(out, source, where=outside, casting="unsafe")
