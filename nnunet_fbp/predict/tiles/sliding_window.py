"""Running the network over a region, which grows wherever an organ reaches its wall."""

from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from nnunet_fbp._support.batch import progress
from nnunet_fbp._support.floats import Floats
from nnunet_fbp._support.threads import thread_imap, thread_map
from nnunet_fbp.predict.engines.ensemble import Ensemble
from nnunet_fbp.predict.scores.accumulator import Scores, TilePart, keys_of, pieces
from nnunet_fbp.predict.scores.block import LabelMap
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.predict.tiles.grid import Region, Tile, TileGrid
from nnunet_fbp.preprocessing.boxes import Box, overlap, shape_of, whole, within
from nnunet_fbp.preprocessing.resample import present

_COUNT_STEP = 4  # Every fourth voxel along each axis is enough to tell whether an organ was found.


class Vote(NamedTuple):
    """What one fold made of one tile: its labels at every few voxels of the network's grid."""

    voxels: Box
    labels: LabelMap


class SlidingWindow:
    """The tiles computed so far for one scan. None is computed twice."""

    def __init__(
        self, data: Floats, ensemble: Ensemble, tile_grid: TileGrid, compression: Compression, show_progress: bool
    ) -> None:
        self.scores = Scores(data.shape[1:], compression)
        self.grown = 0
        self.voxels: Counter[int] = Counter()  # a rough count of each label
        self.votes: list[Vote] = []
        self._data, self._ensemble, self._tile_grid = data, ensemble, tile_grid
        self._show_progress = show_progress
        self._weight = tile_grid.weight()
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
        keys = {tile: keys_of(overlap(self._tile_grid.box(tile), whole(self.scores.shape))) for tile in tiles}
        last = {key: tile for tile in tiles for key in keys[tile]}
        workers, settling = self._ensemble.engines[0].workers, []
        results = thread_imap(self._compute, tiles, workers)
        shown = progress(results, "Segmenting", len(tiles), "tile", shown=self._show_progress)
        with ThreadPoolExecutor(workers) as pool:
            # Tiles are added in order by one thread, so that rounding is the same in every run.
            for tile, (parts, walls, counts, votes) in zip(tiles, shown, strict=True):
                self._walls[tile] = walls
                self.scores.add(parts)
                settling.append(pool.submit(self.scores.settle, [key for key in keys[tile] if last[key] == tile]))
                self.voxels += counts
                self.votes += votes
        for future in settling:
            future.result()

    def _compute(self, tile: Tile) -> tuple[list[TilePart], dict[Tile, set[int]], Counter[int], list[Vote]]:
        """Return a tile's weighted scores, the labels at its wall to each neighbour, its counts and its votes."""
        box, compression = self._tile_grid.box(tile), self.scores.compression
        inside = overlap(box, whole(self.scores.shape))
        values = np.zeros((len(self._data), *shape_of(box)), np.float32)
        values[:, *within(inside, box)] = self._data[:, *inside]
        samples = [tuple(slice(s.start, s.stop, _COUNT_STEP) for s in part) for part in (inside, within(inside, box))]
        output, labels = self._ensemble(values, samples[1]), np.empty(shape_of(box), compression.dtype)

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
        counts = Counter(dict(enumerate((np.bincount(sample) * (core.size // sample.size)).tolist())))
        folds = [compression.decide(range(len(logits)), logits) for logits in output.fold_samples]
        return parts, walls, counts, [Vote(samples[0], own) for own in folds or [labels[samples[1]].copy()]]
