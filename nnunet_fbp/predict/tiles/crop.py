"""Where to look first: in each organ's box, or where the atlas puts it. If any is not found whole, everywhere."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from atlas import Body, Prior
from atlas.space import SPACING_MM, affine_of, corners_mm, resampled, transformed
from localizer.boxes import OrganBox
from nnunet_fbp.model.labels import Organs, same_name
from nnunet_fbp.predict.tiles.grid import Region
from nnunet_fbp.scans.grid import Grid

_BOX_MARGIN_MM = 10.0  # about twice the localizer's mean error at a wall
_COARSE_MARGIN_MM = 12.0
_SURE_COARSE_ML = 50.0  # If a part misses so much of an organ, it searches the whole body.
_ACCESSORY_MM = 40.0  # One in seven people has a second spleen, nearly always this near to the first.
_WALL_MM = 18.0  # No organ lies wholly within this of the skin.
_LIKELY = 0.1  # An atlas's frequency from which to start. The rest of an organ is reached by growing.
_LEAST_FILL = 0.1  # of its box
_LEAST_SIZE, _LEAST_KIDNEY = 0.25, 0.65  # of the usual volume. Beside kidneys that are smaller, there may be a graft.

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class SearchRegion:
    """A mask on the body's coarse grid. An organ counts as found there if it comes to `least_ml`."""

    name: str
    mask: Mask
    least_ml: float


@dataclass(frozen=True)
class CropPlan:
    """The region of each organ. There are none if some organ has none, as the whole body is searched then."""

    body: Body
    regions: dict[str, SearchRegion]

    @classmethod
    def of(
        cls,
        organs: Organs,
        typical_ml: Mapping[str, float],
        body: Body,
        prior: Prior | None,
        boxes: Mapping[str, OrganBox],
    ) -> Self:
        """Choose the region of each organ, which is given with its label values. The other mappings are by organ."""
        regions = {}
        for name, values in organs.items():
            least_size = _LEAST_KIDNEY if "kidney" in name.lower() else _LEAST_SIZE
            if box := boxes.get(name):
                usual_ml = 0 if reaches_an_end(box, body) else typical_ml.get(name, 0)
                how, mask = "its box", _in_box(body, box)
                least_ml = max(_LEAST_FILL * box.volume_ml, least_size * usual_ml)
            elif prior and prior.organs.keys() >= set(values):
                frequency = prior.frequency(values)
                how, mask = "where the atlas expects it", frequency >= _LIKELY
                share = _LEAST_FILL if mask[[0, -1]].any() else least_size  # What a scan cuts off varies widely.
                least_ml = share * float(frequency.sum()) * SPACING_MM**3 / 1000
            else:
                return cls(body, {})
            if same_name(name, ["spleen"]):
                mask = ndimage.maximum_filter(mask, 2 * round(_ACCESSORY_MM / SPACING_MM) + 1)
            regions[name] = SearchRegion(how, mask & (sitk.GetArrayViewFromImage(body.mask) > 0), least_ml)
        return cls(body, regions if all(region.mask.any() for region in regions.values()) else {})

    @classmethod
    def after(cls, coarse: NDArray[np.integer], organs: Organs, related: Organs, body: Body) -> Self:
        """Look for each organ around its `coarse` labels. One that has none is sought near all that are `related`."""

        def around(mask: Mask) -> Mask:
            return np.asarray(ndimage.maximum_filter(mask, 2 * round(_COARSE_MARGIN_MM / SPACING_MM) + 1))

        anywhere = np.isin(coarse, [value for values in related.values() for value in values])
        if not anywhere.any():
            return cls(body, {})
        near, regions = SearchRegion("near the other organs of the coarse pass", around(anywhere), 0), {}
        for name, values in organs.items():
            own = np.isin(coarse, values)
            volume_ml = np.count_nonzero(own) * SPACING_MM**3 / 1000
            least_ml = _LEAST_FILL * volume_ml if volume_ml > _SURE_COARSE_ML else 0
            mask = near.mask if organs == related else around(own)
            regions[name] = SearchRegion("where the coarse pass found it", mask, least_ml) if volume_ml else near
        return cls(body, regions)

    def first(self, grid: Grid) -> Region:
        """Return where the search starts, over the network's grid."""
        masks = [region.mask for region in self.regions.values()]
        return self._region(np.logical_or.reduce(masks), grid) if masks else self.whole_body(grid)

    def whole_body(self, grid: Grid) -> Region:
        """Return the body over the network's grid."""
        return self._region(sitk.GetArrayViewFromImage(self.body.mask) > 0, grid)

    def interior(self, grid: Grid) -> Region:
        """Return the body without its skin and the fat below. An organ that reaches out of it is followed."""
        inside = sitk.GetArrayViewFromImage(self.body.mask) > 0
        width = 2 * round(_WALL_MM / SPACING_MM) + 1
        return self._region(ndimage.minimum_filter(inside, (1, width, width), mode="nearest"), grid)

    def _region(self, mask: Mask, grid: Grid) -> Region:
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
        return self._region(ndimage.binary_dilation(sitk.GetArrayViewFromImage(self.body.mask)), grid)


def reaches_an_end(box: OrganBox, body: Body) -> bool:
    """Tell whether the scan may cut a box off above or below."""
    heights_mm = corners_mm(body.mask)[:, 2]
    return bool(min(box.min_mm[2] - heights_mm.min(), heights_mm.max() - box.max_mm[2]) < _BOX_MARGIN_MM)


def _in_box(body: Body, box: OrganBox) -> Mask:
    to_index = np.linalg.inv(affine_of(body.mask))
    wider_mm = box.corners_mm + [[-_BOX_MARGIN_MM], [_BOX_MARGIN_MM]]
    low, high = np.rint(transformed(to_index, wider_mm)[:, ::-1]).astype(int)
    mask = np.zeros(body.mask.GetSize()[::-1], bool)
    mask[tuple(map(slice, np.maximum(low, 0), np.maximum(high + 1, 0), strict=True))] = True
    return mask
