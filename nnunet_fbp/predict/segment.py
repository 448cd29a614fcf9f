"""Running one network over a scan, on the tiles that the crop calls for."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nnunet_fbp._support.floats import Floats
from nnunet_fbp.predict.inputs import LoadedModel
from nnunet_fbp.predict.scores.accumulator import Scores
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.predict.tiles.crop import CropPlan, SearchRegion
from nnunet_fbp.predict.tiles.grid import TileGrid
from nnunet_fbp.predict.tiles.sliding_window import SlidingWindow
from nnunet_fbp.preprocessing.boxes import whole
from nnunet_fbp.preprocessing.geometry import Geometry


@dataclass(frozen=True)
class Segmentation:
    """The scores on the network's grid, the regions in which each organ was sought, and the count of tiles."""

    scores: Scores
    searched: dict[str, list[str]]
    tiles_computed: int
    tiles_by_growth: int
    tiles_without_crop: int


def segment(data: Floats, geometry: Geometry, crop: CropPlan | None, model: LoadedModel) -> Segmentation:
    """Seek each organ in one region of the crop after the other until it is found, or without a crop everywhere."""
    settings, grid, shape = model.settings, geometry.upright_grid, geometry.shape
    tiling = shape, (1, *model.configuration.patch_size)[-3:], settings.step_size
    pending, extent = dict(crop.places) if crop else {}, None
    if crop and not settings.stock_tiles:
        extent = crop.region(np.logical_or.reduce([places[0].mask for places in pending.values()]), grid).extent()
    tiles = TileGrid.around(extent or whole(shape), *tiling)
    compression = Compression(model.configuration.labels, settings.full_precision)
    window = SlidingWindow(data, model.ensemble, tiles, compression, settings.show_progress)
    searched: dict[str, list[str]] = {name: [] if crop else ["the whole scan"] for name in settings.organs}
    with model.turn:
        if crop is None:
            window.cover([((), None)])
        while crop and pending:
            sought: dict[SearchRegion, list[int]] = defaultdict(list)  # Organs in one region are sought together.
            for name, (place, *_) in pending.items():
                sought[place] += settings.organs[name]
                searched[name].append(place.name)
            window.cover([(values, crop.region(p.mask, grid)) for p, values in sought.items()], crop.limit(grid))
            pending = {
                name: rest
                for name, (place, *rest) in pending.items()
                if sum(window.voxels[value] for value in settings.organs[name]) * grid.voxel_ml < place.least_ml
            }
    uncropped = len(TileGrid.around(whole(shape), *tiling))
    return Segmentation(window.scores, searched, len(window.done), window.grown, uncropped)
