"""Where to look for each organ: in its box, else where the atlas puts it, else anywhere in the body."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from atlas import Body, Prior
from atlas.space import SPACING_MM, affine_of, resampled, transformed
from localizer.boxes import OrganBox
from nnunet_fbp.model.labels import Organs
from nnunet_fbp.predict.tiles.grid import Region
from nnunet_fbp.scans.grid import Grid

_BOX_MARGIN_MM = 10.0  # about twice the localizer's mean error at a wall
_SURE_BOX = 0.8  # A less confident box is often in the wrong place.
_LIKELY = 0.1  # An atlas's frequency from which to start. The rest of an organ is reached by growing.
_USUAL = 0.5  # The volume above this frequency is about the organ's own.
_IN_VIEW = 0.25  # of an organ's typical volume
_LEAST_FILL = 0.1  # of its box or usual place, for an organ to count as found there

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class SearchRegion:
    """A mask on the body's coarse grid. An organ counts as found there if it comes to `least_ml`."""

    name: str
    mask: Mask
    least_ml: float = 0


@dataclass(frozen=True)
class CropPlan:
    """The places in which to look for each organ, one after the other until it is found."""

    body: Body
    places: dict[str, list[SearchRegion]]

    @classmethod
    def of(cls, organs: Organs, body: Body, prior: Prior | None, boxes: Mapping[str, OrganBox]) -> Self:
        """Choose the places of each organ, which is given with its label values. `boxes` is by organ."""
        inside = sitk.GetArrayViewFromImage(body.mask) > 0
        anywhere = SearchRegion("the whole body", inside)
        places: dict[str, list[SearchRegion]] = {name: [] for name in organs}
        for name, values in organs.items():
            if (box := boxes.get(name)) and box.confidence >= _SURE_BOX:
                places[name].append(SearchRegion("its box", _in_box(body, box) & inside, _LEAST_FILL * box.volume_ml))
            if prior and prior.organs.keys() >= set(values):
                frequency = prior.frequency(values)
                # An organ that should be in view and is not found may lie anywhere, as a transplant does.
                expected_ml = np.count_nonzero(frequency > _USUAL) * SPACING_MM**3 / 1000
                least_ml = _LEAST_FILL * expected_ml * (expected_ml > _IN_VIEW * prior.organs[values[0]].typical_ml)
                places[name].append(SearchRegion("where the atlas expects it", frequency >= _LIKELY, least_ml))
            places[name].append(anywhere)
        return cls(body, places)

    def region(self, mask: Mask, grid: Grid) -> Region:
        """Return a mask of the body's grid over the network's."""
        cell = np.maximum(1, SPACING_MM * 1.01 // np.array(grid.spacing_mm)).astype(int)
        to_voxels = np.diag([*cell, 1.0])
        to_voxels[:3, 3] = (cell - 1) / 2
        shape = -(-np.array(grid.shape_zyx) // cell[::-1])
        cells = Grid.from_affine(grid.affine @ to_voxels, shape.tolist()).image(np.zeros(shape, np.uint8))
        # The body's grid may stop short of the scan's end slices.
        padded = sitk.ZeroFluxNeumannPad(Grid.of(self.body.mask).image(mask.astype(np.uint8)), [2] * 3, [2] * 3)
        return Region(resampled(padded, cells, nearest=True) > 0, tuple(cell[::-1].tolist()))

    def limit(self, grid: Grid) -> Region:
        """Return the region beyond which nothing grows: the body."""
        return self.region(ndimage.binary_dilation(sitk.GetArrayViewFromImage(self.body.mask)), grid)


def _in_box(body: Body, box: OrganBox) -> Mask:
    to_index = np.linalg.inv(affine_of(body.mask))
    corners_mm = box.corners_mm + [[-_BOX_MARGIN_MM], [_BOX_MARGIN_MM]]
    low, high = np.rint(transformed(to_index, corners_mm)[:, ::-1]).astype(int)
    mask = np.zeros(body.mask.GetSize()[::-1], bool)
    mask[tuple(map(slice, np.maximum(low, 0), np.maximum(high + 1, 0)))] = True
    return mask
