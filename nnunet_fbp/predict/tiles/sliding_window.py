"""Running the network over a region, which grows wherever an organ reaches its wall."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from nnunet_fbp._support.batch import progress
from nnunet_fbp._support.floats import Floats
from nnunet_fbp.predict.devices.seam import Runner, sampled
from nnunet_fbp.predict.scores.block import LabelMap
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.predict.tiles.grid import Region, Tile, TileGrid
from nnunet_fbp.preprocessing.boxes import Box, overlap, whole, within
from nnunet_fbp.preprocessing.resample import present


class Vote(NamedTuple):
    """What one fold made of one tile: its labels at every few voxels of the network's grid."""

    voxels: Box
    labels: LabelMap


class SlidingWindow:
    """The tiles computed so far for one scan. None is computed twice."""

    def __init__(
        self, data: Floats, runner: Runner, tile_grid: TileGrid, compression: Compression, show_progress: bool
    ) -> None:
        self._sum = runner.begin(data, tile_grid.weight(), compression)
        self.scores = self._sum.scores
        self.grown = 0
        self.voxels: Counter[int] = Counter()  # a rough count of each label
        self.votes: list[Vote] = []
        self._tile_grid, self._show_progress = tile_grid, show_progress
        self._walls: dict[Tile, dict[Tile, set[int]]] = {}

    def cover(self, region: Region | None, wanted: Collection[int], limit: Region | None = None) -> None:
        """Compute the tiles of a region, or all, and follow the `wanted` labels out of them as far as `limit`."""
        front = self.missing(region)
        planned = self.done | front
        while front:
            self._add(sorted(front))
            walls = (wall for tile in front for wall in self._walls[tile].items())
            reached = {neighbour for neighbour, labels in walls if not labels.isdisjoint(wanted)} - self.done
            front = {tile for tile in reached if limit is None or limit.meets(self._tile_grid.core(tile))}
        self.grown += len(self.done - planned)

    def missing(self, region: Region | None) -> set[Tile]:
        """Return the tiles of a region, or of the whole grid, that have not been computed."""
        return set(self._tile_grid.tiles(region)) - self.done

    @property
    def done(self) -> set[Tile]:
        """The tiles that have been computed."""
        return set(self._walls)

    def _add(self, tiles: list[Tile]) -> None:
        boxes = list(map(self._tile_grid.box, tiles))
        results = progress(self._sum.add(boxes), "Segmenting", len(tiles), "tile", shown=self._show_progress)
        for tile, box, (labels, by_fold) in zip(tiles, boxes, results, strict=True):
            walls, inside = self._tile_grid.walls(tile), overlap(box, whole(self.scores.shape))
            self._walls[tile] = {other: set(present(labels[within(wall, box)]).tolist()) for other, wall in walls}
            core = labels[within(self._tile_grid.core(tile), box)]
            sample = core[sampled(whole(core.shape))].ravel()
            self.voxels += Counter(dict(enumerate((np.bincount(sample) * (core.size // sample.size)).tolist())))
            self.votes += [
                Vote(sampled(inside), own) for own in by_fold or [labels[sampled(within(inside, box))].copy()]
            ]
