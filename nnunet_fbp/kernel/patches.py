"""Finding small in-plane patches that hold nothing but noise."""

from dataclasses import dataclass
from math import ceil
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from nnunet_fbp.kernel.stack import Stack

Medium = Literal["air", "tissue"]

PATCH_MM = 20.0  # Fixed in millimetres, so that the window blurs every scan's spectrum alike.
_CELLS = 4  # along each side of a patch; also the step between patches
_MEAN_HU = {"air": (-1040, -940), "tissue": (-160, 250)}
_SLICES = 24
_PARTNER_MM = 2.5  # Slices nearer than this share much of their noise.
_MOST_CLIPPED = 0.65  # of a patch. With more at the floor, too little noise is left to undo the clipping.
_LEAST_NOISE_HU = 1.0  # Below this, rounding to whole HU shapes the spectrum.
_MOST_KURTOSIS = 4.0  # Gaussian noise has 3; clothes, wires and vessels raise it.


@dataclass(frozen=True)
class Patches:
    """Noise with zero mean, in the order of the slices that it came from."""

    noise: NDArray[np.float32]
    clipped_share: NDArray[np.float64]
    rounding_variance: float
    slices: int = 1  # whose noise each patch holds

    @property
    def noise_hu(self) -> float:
        """The standard deviation in one slice."""
        return float(np.sqrt(np.median(self.noise.var((1, 2))) / self.slices))


def patch_side(stack: Stack) -> int:
    """Return the side of a patch in pixels."""
    return _CELLS * max(2, round(PATCH_MM / stack.pixel_mm[0] / _CELLS))


def find_patches(stack: Stack, medium: Medium, *, most: int, subtract: bool) -> Patches:
    """Return the flattest patches of a medium, at most `most`.

    With `subtract`, each is the difference between two nearby slices. That removes rings, shading and
    the table, which run along the scan, and leaves the shape of the noise's spectrum as it is.
    """
    side = patch_side(stack)
    cell = side // _CELLS
    gap = (
        min(ceil(max(_PARTNER_MM, stack.thickness_mm) / stack.spacing_mm - 0.01), len(stack.slices) - 1)
        if subtract
        else 0
    )
    numbers = stack.spread(_SLICES, spare=gap)
    layers = [stack.slices[numbers + offset] for offset in sorted({0, gap})]
    if most < 1 or min(stack.slices.shape[1:]) < side:
        return Patches(np.empty((0, side, side), np.float32), np.empty(0), 0)

    low, high = _MEAN_HU[medium]
    means = [_cell_means(layer, cell) for layer in layers]
    inside = np.logical_and.reduce([(mean > low) & (mean < high) for mean in means])
    places = np.argwhere(sliding_window_view(inside, (_CELLS, _CELLS), (1, 2)).all((-2, -1)))
    places = places[_spread(len(places), 12 * most if medium == "tissue" else 3 * most)]
    if medium == "tissue":
        # Most tissue has texture. Cell means show it at frequencies below those that the fit uses.
        texture = sum(sliding_window_view(m, (_CELLS, _CELLS), (1, 2))[*places.T].var((1, 2)) for m in means)
        places = places[np.sort(np.argsort(texture)[: max(len(places) // 25, min(len(places), 24))])]

    number, row, column = places.T
    cuts = [
        sliding_window_view(layer, (side, side), (1, 2))[number, row * cell, column * cell].astype(np.float32)
        for layer in layers
    ]
    lowest = [(cut == cut.min((1, 2), keepdims=True)).sum((1, 2)) for cut in cuts]
    clipped_share = (np.mean(lowest, 0) - 1) / side**2
    noise = cuts[0] - cuts[1] if gap else cuts[0]
    noise -= noise.mean((1, 2), keepdims=True)
    squares = noise**2
    variance = squares.mean((1, 2))
    # Clipping piles values up at the floor, which raises the kurtosis of pure noise too.
    most_kurtosis = _MOST_KURTOSIS + 12 * clipped_share**2
    usable = np.flatnonzero(
        (np.max(lowest, 0) < _MOST_CLIPPED * side**2)
        & (variance > _LEAST_NOISE_HU**2 * len(cuts))
        & ((squares**2).mean((1, 2)) < most_kurtosis * variance**2)
        & ~np.logical_or.reduce([_has_flat_cell(cut, cell) for cut in cuts])
    )
    if len(usable):
        # Soft structure, such as lung or a blanket, shows as cell means that vary more than elsewhere.
        structure = _cell_means(noise[usable], cell).var((1, 2)) / variance[usable]
        usable = usable[structure < 2.5 * np.median(structure)]
    usable = usable[_spread(len(usable), most)]
    is_rounded = len(usable) > 0 and bool((cuts[0][usable[0]] % 1 == 0).all())
    return Patches(noise[usable], clipped_share[usable], is_rounded * len(cuts) / 12, len(cuts))


def _spread(available: int, most: int) -> NDArray[np.intp]:
    return np.linspace(0, available - 1, min(available, most)).astype(np.intp)


def _cell_means(images: NDArray[Any], cell: int) -> NDArray[np.float32]:
    count, rows, columns = len(images), images.shape[1] // cell, images.shape[2] // cell
    strips = images[:, : rows * cell, : columns * cell].reshape(count, rows, cell, columns * cell)
    cells = strips.sum(2, dtype=np.float32).reshape(count, rows, columns, cell)
    return np.asarray(cells @ np.full(cell, cell**-2, np.float32))


def _has_flat_cell(cuts: NDArray[np.float32], cell: int) -> NDArray[np.bool_]:
    """Tell which patches reach into padding: a corner holds one value only."""
    ends = slice(None, 3), slice(-3, None)
    corners = [cuts[:, rows, columns] for rows in ends for columns in ends]
    return np.asarray(np.logical_or.reduce([np.ptp(corner, axis=(1, 2)) == 0 for corner in corners]))
