"""Running one network over a scan, on the tiles that the crop calls for."""

from dataclasses import dataclass

from nnunet_fbp._support.floats import Floats
from nnunet_fbp.predict.inputs import LoadedModel
from nnunet_fbp.predict.scores.accumulator import Scores
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.predict.tiles.crop import CropPlan
from nnunet_fbp.predict.tiles.grid import Region, TileGrid
from nnunet_fbp.predict.tiles.sliding_window import SlidingWindow, Vote
from nnunet_fbp.preprocessing.boxes import whole
from nnunet_fbp.preprocessing.geometry import Geometry

_BODY = "the whole body"


@dataclass(frozen=True)
class Segmentation:
    """The scores on the network's grid, each tile's votes, where each organ was sought, and the count of tiles."""

    scores: Scores
    votes: list[Vote]
    searched: dict[str, list[str]]
    tiles_computed: int
    tiles_by_growth: int
    tiles_without_crop: int


def segment(data: Floats, geometry: Geometry, crop: CropPlan | None, model: LoadedModel) -> Segmentation:
    """Search the crop's regions, and the whole body unless every organ is found. Without a crop, search everywhere."""
    settings, grid, shape = model.settings, geometry.upright_grid, geometry.shape
    tiling = shape, (1, *model.configuration.patch_size)[-3:], settings.step_size
    compression = Compression(model.configuration.labels, settings.full_precision)
    wanted, limit = {v for values in settings.organs.values() for v in values}, crop.limit(grid) if crop else None

    def window_around(region: Region | None) -> SlidingWindow:
        extent = region.extent() if region and not settings.stock_tiles else None
        tiles = TileGrid.around(extent or whole(shape), *tiling)
        return SlidingWindow(data, model.ensemble, tiles, compression, settings.show_progress)

    first = crop.first(grid) if crop else None
    window, discarded = window_around(first), 0
    searched = {name: [_BODY if crop else "the whole scan"] for name in settings.organs}
    with model.turn:
        window.cover(first, wanted, limit)
        if crop and crop.regions:
            found = {name: sum(window.voxels[v] for v in values) for name, values in settings.organs.items()}
            missed = {name for name, region in crop.regions.items() if found[name] * grid.voxel_ml <= region.least_ml}
            searched = {name: [region.name, *[_BODY] * (name in missed)] for name, region in crop.regions.items()}
            if missed:
                # Tiles that were laid around a small region may suit the body so badly that starting anew is faster.
                anew = window_around(interior := crop.interior(grid))
                if len(anew.missing(interior)) < len(window.missing(interior)):
                    window, discarded = anew, len(window.done)
                window.cover(interior, wanted, limit)
    counts = len(window.done) + discarded, window.grown, len(TileGrid.around(whole(shape), *tiling))
    return Segmentation(window.scores, window.votes, searched, *counts)
