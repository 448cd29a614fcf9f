"""Running the network over a region, which grows wherever an organ reaches its wall."""

from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nnunet_fbp.batch import progress
from nnunet_fbp.predict.boxes import Box, overlap, shape_of, whole, within
from nnunet_fbp.predict.coding import Coding
from nnunet_fbp.predict.ensemble import Ensemble
from nnunet_fbp.predict.resample import Floats, present
from nnunet_fbp.predict.scores import Part, Scores, keys_of, pieces
from nnunet_fbp.predict.tiling import Lattice, Region, Tile
from nnunet_fbp.threads import thread_imap, thread_map

_CENSUS_STEP = 4


class Segmentation:
    """The tiles computed so far for one scan. None is computed twice."""

    def __init__(
        self,
        data: Floats,
        ensemble: Ensemble,
        lattice: Lattice,
        coding: Coding,
        *,
        show_progress: bool,
    ) -> None:
        self.scores = Scores(data.shape[1:], coding)
        self.grown = 0
        self.voxels: Counter[int] = Counter()  # a rough count of each label
        self._data, self._ensemble, self._lattice = data, ensemble, lattice
        self._show_progress = show_progress
        self._weight = lattice.weight()
        self._walls: dict[Tile, dict[Tile, set[int]]] = {}

    def cover(self, regions: Sequence[tuple[Collection[int], Region | None]], limit: Region | None = None) -> None:
        """Compute the tiles of each organ's region, and follow the organ out of them as far as `limit`.

        An organ is given by its label values. Its strays in other organs' tiles are not followed.
        """
        fronts = [set(self._lattice.tiles(region)) for _, region in regions]
        visited = [set(front) for front in fronts]
        planned = self.done.union(*fronts)
        while any(fronts):
            self._add(sorted(set().union(*fronts) - self.done))
            for front, own, (values, _) in zip(fronts, visited, regions, strict=True):
                walls = (wall for tile in front for wall in self._walls[tile].items())
                reached = {neighbour for neighbour, labels in walls if not labels.isdisjoint(values)} - own
                front.clear()
                front.update(tile for tile in reached if limit is None or limit.meets(self._lattice.core(tile)))
                own |= front
        self.grown += len(self.done - planned)

    @property
    def done(self) -> set[Tile]:
        """The tiles that have been computed."""
        return set(self._walls)

    def _add(self, tiles: list[Tile]) -> None:
        keys = {tile: keys_of(overlap(self._lattice.box(tile), whole(self.scores.shape))) for tile in tiles}
        last = {key: tile for tile in tiles for key in keys[tile]}
        workers, settling = self._ensemble.engines[0].workers, []
        results = thread_imap(self._compute, tiles, workers)
        shown = progress(results, "Segmenting", len(tiles), "tile", shown=self._show_progress)
        with ThreadPoolExecutor(workers) as pool:
            # Tiles are added in order by one thread, so that rounding is the same in every run.
            for tile, (parts, walls, census) in zip(tiles, shown, strict=True):
                self._walls[tile] = walls
                self.scores.add(parts)
                settling.append(pool.submit(self.scores.settle, [key for key in keys[tile] if last[key] == tile]))
                self.voxels += census
        for future in settling:
            future.result()

    def _compute(self, tile: Tile) -> tuple[list[Part], dict[Tile, set[int]], Counter[int]]:
        """Return a tile's weighted scores, the labels at its wall to each neighbour, and a count of its core."""
        box, coding = self._lattice.box(tile), self.scores.coding
        inside = overlap(box, whole(self.scores.shape))
        values = np.zeros((len(self._data), *shape_of(box)), np.float32)
        values[:, *within(inside, box)] = self._data[:, *inside]
        output, labels = self._ensemble(values), np.empty(shape_of(box), coding.dtype)

        def part_in(piece: Box) -> Part:
            index = within(piece, box)
            coded, weight = coding.code(output.logits(index)), self._weight[index]
            labels[index] = coding.label(coded)
            np.multiply(coded.planes, weight, out=coded.planes)
            return Part(piece, coded, weight)

        # A large tile has all the cores to itself.
        parts = list((thread_map if self._ensemble.engines[0].workers == 1 else map)(part_in, pieces(inside)))
        walls = {other: set(present(labels[within(wall, box)]).tolist()) for other, wall in self._lattice.walls(tile)}
        core = labels[within(self._lattice.core(tile), box)]
        sample = core[::_CENSUS_STEP, ::_CENSUS_STEP, ::_CENSUS_STEP].ravel()
        return parts, walls, Counter(dict(enumerate((np.bincount(sample) * (core.size // sample.size)).tolist())))
