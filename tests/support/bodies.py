"""Synthetic scans."""

from functools import cache
from itertools import permutations, product

import numpy as np
import SimpleITK as sitk

from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.simulation.phantom import make_phantom
from nnunet_fbp.simulation.scanner import Protocol, project, reconstruct

ORIENTATIONS = ["".join(code) for axes in permutations(("LR", "PA", "SI")) for code in product(*axes)]
array = sitk.GetArrayFromImage


def image(values, spacing_mm=(1.0, 1.0, 1.0), origin_mm=(0.0, 0.0, 0.0)):
    return Grid(values.shape, spacing_mm, origin_mm, tuple(np.eye(3).ravel())).image(values)


def like(values, other):
    return Grid.of(other).image(values)


def torso(seed, shape=(72, 96, 96), spacing_mm=(5.0, 5.0, 6.0)):
    """A life-sized noiseless phantom and its labels."""
    phantom = make_phantom(shape, seed)
    return image(phantom.hu.astype(np.int16), spacing_mm), image(phantom.labels, spacing_mm)


def small_scan(seed=0):
    """A scan with no symmetry, on which a toy model takes milliseconds."""
    scan, _ = torso(seed, (20, 28, 24), (3.0, 2.5, 4.0))
    scan.SetOrigin((-31.0, 12.0, 70.0))
    return scan


@cache
def _sinograms(pixel_mm, seed):
    size = round(180 / pixel_mm)
    return project(make_phantom((6, size, size), seed).hu, pixel_mm)


@cache
def _reconstructed(protocol, pixel_mm, seed):
    return reconstruct(_sinograms(pixel_mm, seed), protocol, seed)


def scanned(kernel, seed=0, photons=3e4, pixel_mm=0.9, thickness_mm=3.0, **protocol):
    """A phantom through the simulated scanner. One seed and dose is one acquisition."""
    values = _reconstructed(Protocol(kernel, photons, **protocol), pixel_mm, seed)
    return image(values, (pixel_mm, pixel_mm, thickness_mm))


def rmse(a, b):
    inside = array(b) > -500
    return float(np.sqrt(np.mean((array(a).astype(float) - array(b))[inside] ** 2)))


def thighs():
    """Two legs of muscle, fat and bone, on the grid of `torso`."""
    y, x = np.ogrid[-48:48, -48:48]
    radius = np.hypot(y, abs(x) - 18)
    plane = np.select([radius < 1.5, radius < 3, radius < 13, radius < 16], [40, 900, 50, -100], -1000)
    return image(np.repeat(plane[None], 72, 0).astype(np.int16), (5.0, 5.0, 6.0))
