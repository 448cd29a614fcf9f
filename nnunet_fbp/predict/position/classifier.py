"""Telling from a body alone how it lies, whether it is a trunk, and whether its proportions are a person's.

The body is scaled to one width first, so a child looks like an adult.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage, special

from atlas import Body
from atlas.space import SPACING_MM, affine_of, lps_image, resampled, transformed
from nnunet_fbp._support.cache import file_digest
from nnunet_fbp._support.floats import Floats
from nnunet_fbp.predict.engines.conversion import Network
from nnunet_fbp.predict.engines.loading import Engine, load_engine

if TYPE_CHECKING:
    import torch

WEIGHTS = Path(__file__).with_name("weights.safetensors")
INPUT_SHAPE = 2, 32, 40, 40
_CELLS_ACROSS = 22  # in a body's width, which gives an adult cells of 11 mm and leaves room for any shape
_UNSEEN_HU = -2000


class Turn(NamedTuple):
    """A way to turn a (z, y, x) array in LPS: first y and x are swapped, and then the axes are flipped."""

    swap: bool = False
    flip_z: bool = False
    flip_y: bool = False
    flip_x: bool = False

    @property
    def matrix(self) -> NDArray[np.float64]:
        """The turn of (x, y, z) vectors."""
        signs = np.diag([-1.0 if flip else 1.0 for flip in self[:0:-1]])
        return signs[:, [1, 0, 2]] if self.swap else signs


TURNS = [Turn(*choice) for choice in product((False, True), repeat=4)]
OUTPUTS = len(TURNS) + 2  # then come the logit of a trunk and the log of the stretch


@dataclass(frozen=True)
class Posture:
    """What the classifier sees.

    Attributes:
        turns: For each turn, the probability that it brings the patient to LPS.
        trunk: The probability that some of a chest, an abdomen or a pelvis is in view.
        stretch: The body's length for its width, where a usual person has 1.
    """

    turns: dict[Turn, float]
    trunk: float
    stretch: float


def classify(body: Body) -> Posture:
    """Return the posture of a body whose mask is not empty."""
    hu, mask = sitk.GetArrayViewFromImage(body.hu), sitk.GetArrayViewFromImage(body.mask) > 0
    image = lps_image(np.where(mask, hu, -1000), body.hu.GetOrigin())
    outputs = np.array([_engine().run(channels(window)).copy() for window in windows(image, mask, body.width_mm)])
    trunk = special.expit(outputs[:, -2].astype(float))
    mean = np.average(outputs, 0, trunk + 1e-9)  # Legs and a head say nothing of the trunk's posture.
    turns = dict(zip(TURNS, special.softmax(mean[: len(TURNS)]).tolist(), strict=True))
    return Posture(turns, float(trunk.max()), float(np.exp(mean[-1])))


def windows(image: sitk.Image, mask: NDArray[np.bool_], width_mm: float) -> list[Floats]:
    """Return windows of HU on the body's axis that cover its length, from an image of the body alone."""
    cell_mm, shape = max(width_mm, SPACING_MM) / _CELLS_ACROSS, np.array(INPUT_SHAPE[1:])
    heights = np.flatnonzero(mask.any((1, 2)))
    middle = [*ndimage.center_of_mass(mask.sum(0))[::-1], (heights[0] + heights[-1]) / 2]
    corner_mm = transformed(affine_of(image), np.array(middle)) - (shape[::-1] - 1) / 2 * cell_mm
    spare_mm = max(0.0, np.ptp(heights) * image.GetSpacing()[2] - shape[0] * cell_mm)
    shifts_mm = np.linspace(-spare_mm / 2, spare_mm / 2, min(ceil(spare_mm / (shape[0] * cell_mm)), 7) + 1)
    grids = (lps_image(np.zeros(shape, np.uint8), corner_mm + [0, 0, mm], cell_mm) for mm in shifts_mm)
    return [resampled(image, grid, outside=_UNSEEN_HU) for grid in grids]


def channels(hu: Floats) -> Floats:
    """Return a window as the network takes it: all of its HU, and the soft tissue's with more contrast."""
    return np.stack([hu.clip(-1000, 1000) / 1000 + 1, (hu.clip(-200, 250) + 200) / 225]).astype(np.float32)


@cache
def _engine() -> Engine:
    def build() -> torch.nn.Module:
        from safetensors.torch import load_file

        from nnunet_fbp.predict.position.network import position_network

        network = position_network(INPUT_SHAPE[0], OUTPUTS)
        network.load_state_dict(load_file(WEIGHTS))
        return network.eval()

    return load_engine(Network(build, INPUT_SHAPE, file_digest(WEIGHTS)), full_precision=True, one_at_a_time=True)
