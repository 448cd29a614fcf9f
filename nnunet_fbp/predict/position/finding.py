"""Whether a scan's header tells the truth about the patient's position, and the turn that would put it right."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import SimpleITK as sitk

from atlas import Body
from atlas.space import SPACING_MM
from localizer import Localizer
from nnunet_fbp.predict.inputs import Locate
from nnunet_fbp.predict.locating import compiled
from nnunet_fbp.predict.position.classifier import Turn, classify
from nnunet_fbp.scans.grid import Grid

_LEAST_LENGTH_MM = 40.0  # A thinner slab does not show which way is up, or what it is part of.
_TRUNK = 0.3  # Limbs get under 0.1, and trunks over 0.8.
_AS_STATED, _MIRRORED = 0.3, 0.7  # probabilities of the header's position with its mirror image, and of that alone
_LEAST_LEAD = 1.0  # in the localizer's evidence, to which each organ that it is sure of adds about 1
_ADULT_WIDTH_MM = 260.0
SMALL_WIDTH_MM = 185.0  # The slimmest adults have 200.


@dataclass(frozen=True)
class Position:
    """What the anatomy shows. The defaults are those of a usual scan, and of one too short to tell.

    Attributes:
        is_as_stated: False if the patient does not lie as the header says.
        turn: What puts that right, if the localizer confirms it.
        is_mirrored: Whether only left and right are swapped, as they also are in situs inversus.
        stretch: The body's length for its width, where a usual person has 1.
    """

    is_judged: bool = False
    has_trunk: bool = True
    is_as_stated: bool = True
    turn: Turn | None = None
    is_mirrored: bool = False
    stretch: float = 1.0


def find_position(coarse: sitk.Image, body: Body) -> Position:
    """Judge a scan's coarse copy. Two networks must agree before it is turned."""
    if sitk.GetArrayViewFromImage(body.mask).any((1, 2)).sum() * SPACING_MM < _LEAST_LENGTH_MM:
        return Position()
    posture = classify(body)
    if posture.trunk < _TRUNK:
        return Position(is_judged=True, has_trunk=False)
    found, mirrored = Position(is_judged=True, stretch=posture.stretch), posture.turns[Turn(flip_x=True)]
    if posture.turns[Turn()] + mirrored >= _AS_STATED:
        return replace(found, is_mirrored=mirrored >= _MIRRORED)
    best = max(posture.turns, key=posture.turns.__getitem__)
    scale = _ADULT_WIDTH_MM / body.width_mm if body.width_mm < SMALL_WIDTH_MM else 1.0
    is_confirmed = _evidence(coarse, best, scale) >= _evidence(coarse, Turn(), scale) + _LEAST_LEAD
    return replace(found, is_as_stated=False, turn=best if is_confirmed else None)


def turned_grid(grid: Grid, turn: Turn) -> Grid:
    """Return the header that a scan should have had."""
    return replace(grid, direction=tuple((turn.matrix @ np.reshape(grid.direction, (3, 3))).ravel().tolist()))


def _evidence(coarse: sitk.Image, turn: Turn, scale: float) -> float:
    """Return how surely the shipped localizer, which knows adults only, finds organs in a turned scan."""
    grid = turned_grid(Grid.of(coarse), turn)
    grid = replace(grid, spacing_mm=tuple(mm * scale for mm in grid.spacing_mm))
    return sum(box.confidence**4 for box in _shipped_localizer()(grid.placed(sitk.Image(coarse))).values())


@cache
def _shipped_localizer() -> Locate:
    return compiled(Localizer.load())
