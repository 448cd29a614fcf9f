"""A small labelled torso made of ellipsoids, in LPS."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LABELS = {
    "background": 0,
    "lung_left": 1,
    "lung_right": 2,
    "liver": 3,
    "spleen": 4,
    "kidney_left": 5,
    "kidney_right": 6,
}
# Centre and radii as (x, y, z) shares of half the field of view, then HU. Later ones cover earlier ones.
_ORGANS = {
    "lung_left": ((0.30, -0.02, 0.68), (0.20, 0.27, 0.42), -800),
    "lung_right": ((-0.29, -0.02, 0.70), (0.22, 0.30, 0.42), -800),
    "liver": ((-0.20, -0.08, 0.02), (0.33, 0.25, 0.36), 95),
    "spleen": ((0.36, 0.08, 0.02), (0.14, 0.18, 0.24), 70),
    "kidney_left": ((0.28, 0.14, -0.58), (0.11, 0.13, 0.28), 130),
    "kidney_right": ((-0.28, 0.14, -0.62), (0.14, 0.11, 0.28), 130),
}


@dataclass(frozen=True)
class Phantom:
    """The true HU and the labels, as (z, y, x)."""

    hu: NDArray[np.float32]
    labels: NDArray[np.uint8]


def make_phantom(shape_zyx: tuple[int, int, int], seed: int) -> Phantom:
    """Return a torso that fills two thirds of the width. Each seed gives other sizes, places and contrast."""
    rng = np.random.default_rng(seed)
    z, y, x = np.meshgrid(*((np.arange(n) + 0.5) * 2 / n - 1 for n in shape_zyx), indexing="ij", sparse=True)
    scale = rng.uniform(0.93, 1.05)
    x, y = x / scale + rng.uniform(-0.03, 0.03), y / scale + rng.uniform(-0.03, 0.03)
    girth = np.broadcast_to(np.hypot(x / 0.66, y / 0.46) / (1 + 0.05 * z), shape_zyx)
    hu = np.select([girth < 0.9, girth < 1], [30, -100], -1000).astype(np.float32)
    labels = np.zeros(shape_zyx, np.uint8)
    for name, (centre, radii, value) in _ORGANS.items():
        offsets = zip((x, y, z), centre + rng.normal(0, 0.02, 3), radii * rng.uniform(0.88, 1.1, 3), strict=True)
        inside = (sum(((axis - middle) / radius) ** 2 for axis, middle, radius in offsets) < 1) & (girth < 0.88)
        hu[inside], labels[inside] = value + rng.normal(0, 4), LABELS[name]
    spine = np.broadcast_to(np.hypot(x, y - 0.28) < 0.08, shape_zyx)
    hu[spine], labels[spine] = 450, 0
    return Phantom(hu, labels)
