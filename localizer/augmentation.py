"""Training samples: a window of a scan, deformed in ways under which its boxes stay known."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from localizer.design import Design
from localizer.inputs import AIR_HU, Floats, View

Augmentation = Literal["none", "paper", "strong"]

_PAPER_SHIFT = 5 / 256  # of the input's width
_SHORTEST_MM = {"paper": 300.0, "strong": 100.0}
_KNOTS = 7
_SLIVER = 0.4  # An organ with less than this share of its length in view is neither present nor absent.


@dataclass(frozen=True)
class Sample:
    """`corners` is (organ, low and high, zyx) in voxels, and is empty for an organ that is out of view."""

    hu: Floats
    corners: NDArray[np.float64]
    counts: NDArray[np.bool_]


def draw_sample(
    view: View, corners: NDArray[np.float64], design: Design, kind: Augmentation, rng: np.random.Generator
) -> Sample:
    """Return a random window of a scan. `corners` is as in `Sample`, in the view's voxels."""
    shape, strong = np.array(design.shape_zyx), kind == "strong"
    first, last = 0, len(view.hu)
    if kind != "none" and rng.random() < 0.5:
        length = round(rng.uniform(min(_SHORTEST_MM[kind] / view.spacing_mm[0], last), last))
        first = int(rng.integers(last - length + 1))
        last = first + length

    centre = view.centre(design)
    scale = np.ones(3) if design.field_mm else np.array([(last - first) / shape[0], 1, 1])
    if strong:
        scale *= np.exp(rng.uniform(-0.15, 0.15) + rng.uniform(-0.08, 0.08, 3))
    spare = max(0, last - first - shape[0] * scale[0])
    centre[0] = (first + last + rng.uniform(-spare, spare)) / 2
    if kind != "none":
        centre += rng.uniform(-1, 1, 3) * (np.full(3, 3.0) if strong else shape * _PAPER_SHIFT * [0, 1, 1])
    # Each axis is warped on its own, which takes boxes to boxes.
    knots = np.linspace(0, 1, _KNOTS) * shape[:, None]
    warped = (knots - shape[:, None] / 2 + strong * rng.normal(0, 0.014, knots.shape) * shape[:, None]) * scale[:, None]
    z, y, x = (np.interp(np.arange(n) + 0.5, a, b) for n, a, b in zip(shape, knots, warped, strict=True))
    angle = strong * rng.normal(0, 0.07)
    turn = np.array([[1, 0, 0], [0, np.cos(angle), -np.sin(angle)], [0, np.sin(angle), np.cos(angle)]])

    places = [z[:, None, None], *(row[1] * y[:, None] + row[2] * x for row in turn[1:])]
    grid = torch.empty(1, *design.shape_zyx, 3)
    for axis, place in enumerate(places):
        grid[..., 2 - axis] = torch.from_numpy(2 * (place + centre[axis]) / view.hu.shape[axis] - 1)
    source = torch.from_numpy(view.hu - AIR_HU)
    source[:first], source[last:] = 0, 0
    hu = torch.nn.functional.grid_sample(source[None, None], grid, align_corners=False)[0, 0].numpy() + AIR_HU

    seen = corners.copy()
    seen[:, :, 0] = seen[:, :, 0].clip(first, last)
    # An organ is nearer to the ellipsoid in its box than to the box, and turns like one.
    middle, half = (seen.mean(1) - centre) @ turn, np.sqrt((np.diff(seen, axis=1)[:, 0] / 2) ** 2 @ turn**2)
    ends = np.stack([middle - half, middle + half], 1)
    moved = np.stack([np.interp(ends[..., axis], warped[axis], knots[axis]) for axis in range(3)], -1)
    in_view = np.diff(np.interp(moved[..., 0], knots[0], warped[0])) / np.maximum(np.diff(corners[..., 0]), 1e-6)
    moved[(np.diff(moved, axis=1) <= 0).any((1, 2))] = 0
    return Sample(_recoloured(hu, rng) if strong else hu, moved, (in_view[:, 0] <= 0) | (in_view[:, 0] > _SLIVER))


def _recoloured(hu: Floats, rng: np.random.Generator) -> Floats:
    """Vary the contrast agent, the calibration and the noise."""
    enhanced = hu + np.float32(rng.uniform(-0.5, 0.6)) * (hu - 40).clip(0, 200)
    noise = rng.standard_normal(hu.shape, np.float32) * np.float32(rng.uniform(0, 15)) + np.float32(rng.normal(0, 12))
    return np.asarray(enhanced + noise * (hu > AIR_HU))
