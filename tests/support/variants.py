"""Unusual anatomy, as changes to the labels of a phantom from `bodies.torso`."""

import numpy as np
from scipy import ndimage

from nnunet_fbp.simulation.phantom import LABELS

LEFT, RIGHT, SPLEEN = LABELS["kidney_left"], LABELS["kidney_right"], LABELS["spleen"]
SPACING_MM = 6.0, 5.0, 5.0


def ball(centre, radius_mm, shape=(72, 96, 96)):
    axes = np.ogrid[tuple(map(slice, shape))]
    return sum(((axis - at) * mm) ** 2 for axis, at, mm in zip(axes, centre, SPACING_MM, strict=True)) <= radius_mm**2


def moved(values, mask, centre, value):
    """Draw a mask's shape around another centre, where there is no organ."""
    shift = np.rint(np.subtract(centre, ndimage.center_of_mass(mask))).astype(int)
    values[ndimage.shift(mask, shift, order=0) & (values == 0)] = value
    return values


def graft(values):
    kidney = values == LEFT
    for value in (LEFT, RIGHT):
        values[(values == value) & ~ndimage.binary_erosion(values == value, iterations=2)] = 0
    return moved(values, kidney, (11, 36, 46), LEFT)


def crossed(values):
    kidney = values == LEFT
    values[kidney] = 0
    return moved(values, kidney, np.add(ndimage.center_of_mass(values == RIGHT), (-2, -11, 2)), LEFT)


def accessory(values):
    gap_mm = ndimage.distance_transform_edt(values != SPLEEN, SPACING_MM)
    free = np.argwhere((abs(gap_mm - 30) < 3) & (ndimage.distance_transform_edt(values == 0, SPACING_MM) > 18))
    values[ball(free[np.linalg.norm(free - (36, 44, 56), axis=1).argmin()], 10)] = SPLEEN
    return values


def horseshoe(values):
    z, y, x = np.rint(ndimage.center_of_mass(values == LEFT)).astype(int)
    values[z - 6 : z - 3, y - 2 : y + 1, 35:x] = np.where(np.arange(35, x) < 48, RIGHT, LEFT)
    return values


# Each with the organ that must be marked
VARIANTS = {
    "usual": (lambda values: values, None),
    "no spleen": (lambda values: values * (values != SPLEEN), None),
    "horseshoe kidney": (horseshoe, None),
    "graft beside small kidneys": (graft, "kidney_left"),
    "crossed ectopic kidney": (crossed, "kidney_left"),
    "accessory spleen": (accessory, "spleen"),
}
