"""The sharpness of edges: the kernel's effect on signal, where the spectrum shows that on noise.

A denoiser changes the noise and keeps the edges. And an edge's contrast is absolute, whereas a spectrum's level is not.
"""

from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from nnunet_fbp._support.files import Schema
from nnunet_fbp.kernel.stack import PADDING_BELOW_HU, Stack, padding
from nnunet_fbp.kernel.undershoot.restoring import restore_undershoot

EDGE_FREQUENCIES = np.array([0.1, 0.2, 0.3, 0.4])  # cycles/mm: where kernels differ in what they show of a body
_EDGE_HU = -450
_REACH_MM = 4.5  # on each side, which holds any kernel's overshoot and little anatomy
_DARK_MM, _BRIGHT_MM = np.arange(2, 10.1, 1), np.r_[1:5:0.5, 5:14.1:1.5]  # Clothes and the table's shell are thinner.
_AIR_HU, _LUNG_HU, _TISSUE_HU = -960, -700, (-200, 250)
_SLICES, _MOST_CROSSINGS = 16, 4000
_LINES = np.array([-3, 0, 3])  # A strip's three columns
_MOST_TILT, _MOST_BEND_MM = 0.4, 0.5
_SHARPEST_SHARES = 0.1, 0.5  # of the skin's crossings, and of the lung's, whose sharpest lie on ribs
_LEAST_CROSSINGS, _LEAST_SHARPEST, _BATCHES = 48, 24, 6
_SLICE_SCATTER = np.array([0.03, 0.07, 0.12, 0.2])  # One slice may have no edge that runs straight across it.
_USUAL_SPREAD = 0.2
SLOPING = np.array([0.03, 0.12, 0.22, 0.3])  # Edges that slope across the slices often look softer by so much.
_UNKNOWN = 9.0  # an error that gives a value no weight

Four = Annotated[tuple[float, ...], Field(min_length=len(EDGE_FREQUENCIES), max_length=len(EDGE_FREQUENCIES))]


class Contrast(Schema):
    """The log of an edge's contrast at `EDGE_FREQUENCIES`, relative to a perfect step, with standard errors."""

    log_contrast: Four
    error: Four

    @classmethod
    def of(cls, log_contrast: NDArray[np.float64], error: NDArray[np.float64]) -> Self:
        """Round a measurement for storage."""
        return cls(log_contrast=np.round(log_contrast, 3).tolist(), error=np.round(error, 3).tolist())


class Edge(Schema):
    """The skin's log contrast at 0.2 cycles/mm, as profiles of version 1 hold it."""

    log_contrast: float
    error: float = Field(ge=0)

    @property
    def contrast(self) -> Contrast:
        """The same on today's scale. It came from fewer crossings, which read 0.15 ± 0.08 higher on eight scans."""
        error = float(np.hypot(self.error, 0.08))
        return Contrast(log_contrast=(0, self.log_contrast - 0.15, 0, 0), error=(_UNKNOWN, error, _UNKNOWN, _UNKNOWN))


def measure_edges(stack: Stack) -> tuple[Contrast | None, Contrast | None]:
    """Return the sharpness of the skin, and of the edges of lung and gas, as far as enough of each is in view."""
    pixel_mm, slices = stack.pixel_mm[0], stack.slices[stack.spread(_SLICES)]
    images = slices.astype(np.float32)
    for image, source in zip(images, slices, strict=True):
        image[outside := padding(source)] = _AIR_HU
        restore_undershoot(image, outside, pixel_mm)
        image[outside] = PADDING_BELOW_HU
    views = images, images[:, ::-1], images.swapaxes(1, 2), images.swapaxes(1, 2)[:, ::-1]
    strips, is_outer = (np.concatenate(part) for part in zip(*(_crossings(v, pixel_mm) for v in views), strict=True))
    quarter = max(1, strips.shape[1] // 4)
    dark, bright = strips[:, :quarter].mean((1, 2)), strips[:, -quarter:].mean(1)
    is_step = ((bright > _TISSUE_HU[0]) & (bright < _TISSUE_HU[1]) & (strips.min(1) > PADDING_BELOW_HU)).all(1)
    kinds = is_outer & (dark < _AIR_HU), ~is_outer & (dark < _LUNG_HU)
    skin, lung = (
        _contrast(strips[is_step & kind], share, pixel_mm, len(images))
        for kind, share in zip(kinds, _SHARPEST_SHARES, strict=True)
    )
    return skin, lung


def _crossings(images: NDArray[Any], pixel_mm: float) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Return strips that run down the columns from air or lung into tissue, and which are their column's first."""
    reach, rows, margin = round(_REACH_MM / pixel_mm), images.shape[1], _LINES[-1]
    is_bright = np.ascontiguousarray(images > _EDGE_HU)
    number, row, column = np.unravel_index(np.flatnonzero(is_bright[:, 1:] > is_bright[:, :-1]), images[:, 1:].shape)
    row = row + 1

    def along(distances_mm: NDArray[np.float64]) -> NDArray[np.bool_]:
        places = (row[:, None] + np.rint(distances_mm / pixel_mm).astype(int)).clip(0, rows - 1)
        return np.asarray(is_bright[number[:, None], places, column[:, None]])

    is_thick = along(_BRIGHT_MM).all(1)
    first = np.full((len(images), images.shape[2]), rows)
    np.minimum.at(first, (number[is_thick], column[is_thick]), row[is_thick])
    first[is_bright[:, 0]] = 0
    is_inside = (row >= reach) & (row <= rows - reach) & (column >= margin) & (column < images.shape[2] - margin)
    chosen = is_thick & is_inside & ~along(-_DARK_MM).any(1)
    number, row, column = (index[chosen][:, None, None] for index in (number, row, column))
    strips = images[number, row + np.arange(-reach, reach)[:, None], column + _LINES]
    return strips, (row == first[number, column]).ravel()


def _contrast(strips: NDArray[np.float32], share: float, pixel_mm: float, slices: int) -> Contrast | None:
    """Return the contrast of the sharpest strips. An edge that slopes across a thick slice only ever looks softer."""
    slopes = np.diff(strips[:: len(strips) // _MOST_CROSSINGS + 1], axis=1)
    offset_mm = (np.arange(slopes.shape[1]) - slopes.shape[1] // 2) * pixel_mm
    slopes = slopes * np.minimum(1, 2 - 2 * np.abs(offset_mm) / (offset_mm[-1] + pixel_mm))[:, None]
    turn = -2j * np.pi * offset_mm
    lowest = EDGE_FREQUENCIES[0]
    left, middle, right = -np.angle(np.exp(lowest * turn) @ slopes).T / (2 * np.pi * lowest)
    tilt = (right - left) / (np.ptp(_LINES) * pixel_mm)
    is_straight = (np.abs(tilt) < _MOST_TILT) & (np.abs(left + right - 2 * middle) < _MOST_BEND_MM)
    is_straight &= (slopes.sum(1) > 0).all(1)
    if is_straight.sum() < _LEAST_CROSSINGS:
        return None
    slopes, frequency = slopes[is_straight], EDGE_FREQUENCIES / np.hypot(1, tilt[is_straight])[:, None]
    contrast = np.abs(np.exp(frequency[..., None] * turn) @ slopes) / slopes.sum(1, keepdims=True)
    contrast /= np.sinc(frequency * pixel_mm)[..., None]  # A difference is not a derivative.
    # The middle line is measured and its neighbours rank it, so that the sharpest is not the luckiest noise.
    rank = contrast[:, 2, 0] + contrast[:, 2, 2]
    sharpest = np.log(
        np.maximum(contrast[rank >= np.quantile(rank, 1 - max(share, _LEAST_SHARPEST / len(rank))), :, 1], 1e-3)
    )
    batches = [np.median(batch, 0) for batch in np.array_split(sharpest, _BATCHES)]
    error = np.sqrt(np.var(batches, 0, ddof=1) / _BATCHES + _SLICE_SCATTER**2 / slices)
    # Where the body tapers, as at the neck, even the sharpest slope. They then stand far above the next sharpest.
    low, high = np.quantile(rank, [max(0.5, 1 - 2.5 * share), 1 - share / 2])
    taper = max(0, np.log(high / low) - _USUAL_SPREAD)
    return Contrast.of(np.median(sharpest, 0), np.hypot(error, taper * SLOPING / SLOPING[2]))
