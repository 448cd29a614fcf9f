"""Restoring clipped pixels before a scan is smoothed.

A sharp kernel undershoots beside every edge, and the scanner clips that at about -1024 HU. Smoothing then no longer
cancels the overshoot, so skin, pleura and emphysema come out too dense. A small network therefore estimates how far
below the floor each clipped pixel lay, from the pixels around it. README.md is its card.
"""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

WEIGHTS = Path(__file__).with_name("weights.npz")
REACH = 3  # pixels
UNIT_HU = 200.0
_FLOORS_HU = -1030, -995
_TISSUE_HU = -500
_LEAST_CLIPPED = 20  # Fewer pixels at the lowest value are there by chance.

Image = NDArray[np.float32]


def restore_undershoot(image: Image, outside: NDArray[np.bool_], pixel_mm: float) -> None:
    """Lower a slice's clipped pixels in and beside the body, in place. Those `outside` the field of view stay."""
    floor = float(image.min())
    if not _FLOORS_HU[0] <= floor <= _FLOORS_HU[1]:
        return
    y, x = np.divmod(np.flatnonzero((image == floor) & ~outside), image.shape[1])
    if len(y) < _LEAST_CLIPPED:
        return
    tissue = image > _TISSUE_HU
    near = _is_between(tissue, y, x) | _is_between(tissue.T, x, y)
    y, x = y[near], x[near]
    values = seen_around(image, y, x, floor, pixel_mm)
    has_context = values[:, :-2].any(1)
    for weights, bias in _layers():
        values = np.maximum(values @ weights + bias, 0)
    image[y, x] -= UNIT_HU * values[:, 0] * has_context


def seen_around(image: Image, y: NDArray[np.intp], x: NDArray[np.intp], floor: float, pixel_mm: float) -> Image:
    """Return the network's input for some pixels: their neighbours' heights, the floor and the pixel size."""
    side = 2 * REACH + 1
    around = sliding_window_view(np.pad(image, REACH, "edge"), (side, side))[y, x].reshape(-1, side**2)
    values = np.empty((len(y), side**2 + 2), np.float32)
    np.sqrt((around - floor) / UNIT_HU, out=values[:, :-2])
    values[:, -2:] = (floor + 1000) / 24, pixel_mm
    return values


def _is_between(tissue: NDArray[np.bool_], lines: NDArray[np.intp], places: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Tell which places lie between the first and the last tissue of their lines, or just beyond."""
    first, last = tissue.argmax(1), tissue.shape[1] - 1 - tissue[:, ::-1].argmax(1)
    is_within = (places >= first[lines] - 2 * REACH) & (places <= last[lines] + 2 * REACH)
    return np.asarray(is_within & tissue[lines, first[lines]])


@cache
def _layers() -> list[tuple[Image, Image]]:
    with np.load(WEIGHTS) as stored:
        return [(layer[:-1], layer[-1]) for layer in stored.values()]
