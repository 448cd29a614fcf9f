"""The scans of a simulated site."""

import numpy as np
import SimpleITK as sitk

from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.simulation.phantom import make_phantom
from nnunet_fbp.simulation.scanner import Protocol, project, reconstruct

Labelled = tuple[sitk.Image, sitk.Image]


def scan_phantom(
    protocol: Protocol, shape_zyx: tuple[int, int, int], spacing_mm: tuple[float, float, float], seed: int
) -> Labelled:
    """Return a phantom's scan and its true labels. `spacing_mm` is (x, y, z)."""
    phantom = make_phantom(shape_zyx, seed)
    grid = Grid(shape_zyx, spacing_mm, (0.0, 0.0, 0.0), tuple(np.eye(3).ravel()))
    return grid.image(reconstruct(project(phantom.hu, spacing_mm[0]), protocol, seed)), grid.image(phantom.labels)
