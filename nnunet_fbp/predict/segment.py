"""Running one network over a scan, on the tiles that the crop calls for."""

from collections import Counter
from dataclasses import dataclass

from nnunet_fbp._support.floats import Floats
from nnunet_fbp.predict.inputs import LoadedModel, LoadedNetwork
from nnunet_fbp.predict.scores.base import Scores
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.predict.tiles.crop import CropPlan
from nnunet_fbp.predict.tiles.grid import Region, TileGrid
from nnunet_fbp.predict.tiles.sliding_window import SlidingWindow, Vote
from nnunet_fbp.preprocessing.boxes import whole
from nnunet_fbp.preprocessing.geometry import Geometry

_BODY = "the whole body"


@dataclass(frozen=True)
class Segmentation:
    """The scores on the network's grid, each tile's votes, where each organ was sought, and the counts of tiles."""

    scores: Scores
    votes: list[Vote]
    searched: dict[str, list[str]]
    tiles: Counter[str]
    engine: str


def segment(
    data: Floats, geometry: Geometry, crop: CropPlan | None, network: LoadedNetwork, model: LoadedModel
) -> Segmentation:
    """Search the crop's regions, and the whole body unless every organ is found. Without a crop, search everywhere."""
    settings, organs, grid, shape = model.settings, network.organs, geometry.upright_grid, geometry.shape
    tiling = shape, (1, *network.configuration.patch_size)[-3:], settings.step_size
    compression = Compression(network.configuration.labels, settings.full_precision)
    wanted, limit = {v for values in organs.values() for v in values}, crop.limit(grid) if crop else None

    everywhere = TileGrid.around(whole(shape), *tiling)

    def window_around(region: Region | None) -> SlidingWindow:
        extent = region.extent() if region and not settings.stock_tiles else None
        tiles = TileGrid.around(extent or whole(shape), *tiling)
        # Where the crop saves nothing, growing out of it would cost more than the whole scan.
        tiles = tiles if len(tiles.tiles(region)) < len(everywhere) else everywhere
        return SlidingWindow(data, runner, tiles, compression, settings.show_progress)

    first = crop.first(grid) if crop else None
    searched = {name: [_BODY if crop else "the whole scan"] for name in organs}
    with model.turn:
        runner = network.open()
        window, discarded = window_around(first), 0
        # Tiles that were laid around the whole body reach beyond its skin, so a label there needs no more of them.
        window.cover(first, wanted, limit if settings.stock_tiles or (crop and crop.regions) else first)
        if crop and crop.regions:
            found = {name: sum(window.voxels[v] for v in values) for name, values in organs.items()}
            missed = {name for name, region in crop.regions.items() if found[name] * grid.voxel_ml < region.least_ml}
            searched = {name: [region.name, *[_BODY] * (name in missed)] for name, region in crop.regions.items()}
            if missed:
                # Tiles that were laid around a small region may suit the body so badly that starting anew is faster.
                anew = window_around(interior := crop.interior(grid))
                if len(anew.missing(interior)) < len(window.missing(interior)):
                    window, discarded = anew, len(window.done)
                window.cover(interior, wanted, limit)
    tiles = Counter(computed=len(window.done) + discarded, by_growth=window.grown, without_crop=len(everywhere))
    return Segmentation(window.scores, window.votes, searched, tiles, runner.name)
