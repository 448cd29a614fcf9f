"""Running the network over a region, which grows wherever an organ reaches its wall."""

from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nnunet_fbp._support.batch import progress
from nnunet_fbp._support.floats import Floats
from nnunet_fbp._support.threads import thread_imap, thread_map
from nnunet_fbp.predict.engines.ensemble import Ensemble
from nnunet_fbp.predict.scores.accumulator import Scores, TilePart, keys_of, pieces
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.predict.tiles.grid import Region, Tile, TileGrid
from nnunet_fbp.preprocessing.boxes import Box, overlap, shape_of, whole, within
from nnunet_fbp.preprocessing.resample import present

_COUNT_STEP = 4  # Every fourth voxel along each axis is enough to tell whether an organ was found.


class SlidingWindow:
    """The tiles computed so far for one scan. None is computed twice."""

    def __init__(
        self, data: Floats, ensemble: Ensemble, tile_grid: TileGrid, compression: Compression, show_progress: bool
    ) -> None:
        self.scores = Scores(data.shape[1:], compression)
        self.grown = 0
        self.voxels: Counter[int] = Counter()  # a rough count of each label
        self._data, self._ensemble, self._tile_grid = data, ensemble, tile_grid
        self._show_progress = show_progress
        self._weight = tile_grid.weight()
        self._walls: dict[Tile, dict[Tile, set[int]]] = {}

    def cover(self, regions: Sequence[tuple[Collection[int], Region | None]], limit: Region | None = None) -> None:
        """Compute the tiles of each organ's region, and follow the organ out of them as far as `limit`.

        An organ is given by its label values. Its strays in other organs' tiles are not followed.
        """
        fronts = [set(self._tile_grid.tiles(region)) for _, region in regions]
        visited = [set(front) for front in fronts]
        planned = self.done.union(*fronts)
        while any(fronts):
            self._add(sorted(set().union(*fronts) - self.done))
            for front, own, (values, _) in zip(fronts, visited, regions, strict=True):
                walls = (wall for tile in front for wall in self._walls[tile].items())
                reached = {neighbour for neighbour, labels in walls if not labels.isdisjoint(values)} - own
                front.clear()
                front.update(tile for tile in reached if limit is None or limit.meets(self._tile_grid.core(tile)))
                own |= front
        self.grown += len(self.done - planned)

    @property
    def done(self) -> set[Tile]:
        """The tiles that have been computed."""
        return set(self._walls)

    def _add(self, tiles: list[Tile]) -> None:
        keys = {tile: keys_of(overlap(self._tile_grid.box(tile), whole(self.scores.shape))) for tile in tiles}
        last = {key: tile for tile in tiles for key in keys[tile]}
        workers, settling = self._ensemble.engines[0].workers, []
        results = thread_imap(self._compute, tiles, workers)
        shown = progress(results, "Segmenting", len(tiles), "tile", shown=self._show_progress)
        with ThreadPoolExecutor(workers) as pool:
            # Tiles are added in order by one thread, so that rounding is the same in every run.
            for tile, (parts, walls, counts) in zip(tiles, shown, strict=True):
                self._walls[tile] = walls
                self.scores.add(parts)
                settling.append(pool.submit(self.scores.settle, [key for key in keys[tile] if last[key] == tile]))
                self.voxels += counts
        for future in settling:
            future.result()

    def _compute(self, tile: Tile) -> tuple[list[TilePart], dict[Tile, set[int]], Counter[int]]:
        """Return a tile's weighted scores, the labels at its wall to each neighbour, and a count of its core."""
        box, compression = self._tile_grid.box(tile), self.scores.compression
        inside = overlap(box, whole(self.scores.shape))
        values = np.zeros((len(self._data), *shape_of(box)), np.float32)
        values[:, *within(inside, box)] = self._data[:, *inside]
        output, labels = self._ensemble(values), np.empty(shape_of(box), compression.dtype)

        def part_in(piece: Box) -> TilePart:
            index = within(piece, box)
            sparse, weight = compression.compress(output.logits(index)), self._weight[index]
            labels[index] = compression.label(sparse)
            np.multiply(sparse.planes, weight, out=sparse.planes)
            return TilePart(piece, sparse, weight)

        # A large tile has all the cores to itself.
        parts = list((thread_map if self._ensemble.engines[0].workers == 1 else map)(part_in, pieces(inside)))
        walls = {other: set(present(labels[within(wall, box)]).tolist()) for other, wall in self._tile_grid.walls(tile)}
        core = labels[within(self._tile_grid.core(tile), box)]
        sample = core[::_COUNT_STEP, ::_COUNT_STEP, ::_COUNT_STEP].ravel()
        return parts, walls, Counter(dict(enumerate((np.bincount(sample) * (core.size // sample.size)).tolist())))
