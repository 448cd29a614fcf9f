"""The sharpness of the skin's edge: the kernel's effect on signal, where the spectrum shows that on noise."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from nnunet_fbp._support.files import Schema
from nnunet_fbp.kernel.stack import PADDING_BELOW_HU, Stack

EDGE_FREQUENCY = 0.2  # cycles/mm: where kernels differ most in what they show of a body
_SKIN_HU = -500
_REACH_MM = 7.0  # on each side of the skin, which holds any kernel's overshoot
_SLICES = 24
_MOST_TILT = 0.3  # of the edge against the pixel row or column that crosses it
_SHARPEST_SHARE, _LEAST_CROSSINGS = 0.1, 60  # That leaves one crossing for each of the error's six batches.
_SLICE_SCATTER = 0.15  # of the log contrast: one slice may have no skin that is flat and bare


class Edge(Schema):
    """The log of the skin edge's contrast at `EDGE_FREQUENCY`, relative to a perfect step."""

    log_contrast: float
    error: float = Field(ge=0)


def measure_edge(stack: Stack) -> Edge | None:
    """Return the sharpness of the skin, or None where too little bare skin is in view.

    Skin that slopes across a thick slice, or lies under clothes, only ever looks softer. So the sharpest
    crossings are the ones that show the kernel.
    """
    pixel_mm = stack.pixel_mm[0]
    reach = round(_REACH_MM / pixel_mm)
    images = stack.slices[stack.spread(_SLICES)]
    views = (images, images[:, ::-1], images.swapaxes(1, 2), images.swapaxes(1, 2)[:, ::-1])
    found = [_crossings(view, reach) for view in views]
    strips, tilt = (np.concatenate(part) for part in zip(*found, strict=True))
    if len(strips) < _LEAST_CROSSINGS:
        return None
    slopes = np.diff(strips, axis=1)
    offset_mm = (np.arange(2 * reach - 1) - reach + 1) * pixel_mm
    taper = np.minimum(1, 2 - 2 * np.abs(offset_mm) / (reach * pixel_mm))
    frequency = EDGE_FREQUENCY / np.hypot(1, tilt)
    wave = taper * np.exp(-2j * np.pi * frequency[:, None] * offset_mm)
    # Each strip is three lines wide. The middle one is measured and its neighbours rank it, so that
    # picking the sharpest does not pick the luckiest noise.
    contrast = np.abs(np.einsum("nil,ni->nl", slopes, wave)) / np.einsum("nil,i->nl", slopes, taper)
    contrast /= np.sinc(frequency * pixel_mm)[:, None]  # A difference is not a derivative.
    rank = contrast[:, 0] + contrast[:, 2]
    sharpest = np.log(contrast[rank >= np.quantile(rank, 1 - _SHARPEST_SHARE), 1])
    batches = [np.median(batch) for batch in np.array_split(sharpest, 6)]
    error = np.sqrt(np.var(batches, ddof=1) / len(batches) + _SLICE_SCATTER**2 / len(images))
    return Edge(log_contrast=round(float(np.median(sharpest)), 3), error=round(float(error), 3))


def _crossings(images: NDArray[Any], reach: int) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Return strips that run down the columns from clean air into the body, and the edge's tilt in each."""
    # The first run of tissue as thick as the reach is the body; clothes and the table's shell are thinner.
    thick, length = images > _SKIN_HU, 1
    while length < reach:
        step = min(length, reach - length)
        thick, length = thick[:, :-step] & thick[:, step:], length + step
    first = thick.argmax(1)
    span = 4
    tilt = (first[:, 2 * span :] - first[:, : -2 * span]) / (2 * span)
    first = first[:, span:-span]
    number, column = np.nonzero((np.abs(tilt) < _MOST_TILT) & (first >= reach) & (first <= images.shape[1] - reach))
    rows = first[number, column][:, None, None] + np.arange(-reach, reach)[:, None]
    strips = images[number[:, None, None], rows, column[:, None, None] + span + np.arange(-3, 4, 3)].astype(np.float32)
    air, tissue = strips[:, : reach // 2].mean(1), strips[:, -(reach // 2) :].mean(1)
    bare = ((air < -930) & (tissue > -200) & (tissue < 200) & (strips.min(1) > PADDING_BELOW_HU)).all(1)
    return strips[bare], tilt[number, column][bare]
