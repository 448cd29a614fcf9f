"""Running the network over a region, which grows wherever an organ reaches its wall."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from nnunet_fbp.batch import progress
from nnunet_fbp.errors import FBPError
from nnunet_fbp.predict.boxes import Box, overlap, shape_of, whole, within
from nnunet_fbp.predict.engines import Engine
from nnunet_fbp.predict.resample import Floats, present
from nnunet_fbp.predict.scores import Coding, Heads, Scores
from nnunet_fbp.predict.tiling import Lattice, Region, Tile
from nnunet_fbp.threads import thread_imap

_CENSUS_STEP = 4


@dataclass(frozen=True)
class Ensemble:
    """The mean logits of some folds, each under every mirroring of `mirror_axes`."""

    engines: Sequence[Engine]
    mirror_axes: tuple[int, ...] = ()

    def __call__(self, tile: Floats) -> Floats:
        axes = [axis + 1 for axis in self.mirror_axes]
        flips = [flip for count in range(len(axes) + 1) for flip in combinations(axes, count)]
        if len(flips) * len(self.engines) == 1:
            return self.engines[0].run(tile)
        total = np.zeros(1, np.float32)
        for engine in self.engines:
            for flip in flips:
                total = total + np.flip(engine.run(np.ascontiguousarray(np.flip(tile, flip))), flip)
            if engine.workers == 1 < len(self.engines):  # Only one fold's large tile is held at a time.
                engine.release()
        return total / np.float32(len(flips) * len(self.engines))


class Segmentation:
    """The tiles computed so far for one scan. None is computed twice."""

    def __init__(
        self,
        data: Floats,
        ensemble: Ensemble,
        lattice: Lattice,
        coding: Coding,
        *,
        is_2d: bool,
        show_progress: bool,
    ) -> None:
        self.scores = Scores(data.shape[1:], coding)
        self.grown = 0
        self.voxels: Counter[int] = Counter()  # a rough count of each label
        self._data, self._ensemble, self._lattice = data, ensemble, lattice
        self._is_2d, self._show_progress = is_2d, show_progress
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
        results = thread_imap(self._compute, tiles, self._ensemble.engines[0].workers)
        shown = progress(results, "Segmenting", len(tiles), "tile", shown=self._show_progress)
        for tile, (weighted, walls, census) in zip(tiles, shown, strict=True):
            self._walls[tile] = walls
            self.scores.add(self._lattice.box(tile), weighted, self._weight)
            self.voxels += census

    def _compute(self, tile: Tile) -> tuple[Heads, dict[Tile, set[int]], Counter[int]]:
        """Return a tile's weighted scores, the labels at its wall to each neighbour, and a count of its core."""
        box, coding = self._lattice.box(tile), self.scores.coding
        inside = overlap(box, whole(self.scores.shape))
        values = np.zeros((len(self._data), *shape_of(box)), np.float32)
        values[:, *within(inside, box)] = self._data[:, *inside]
        logits = self._ensemble(values[:, 0])[:, None] if self._is_2d else self._ensemble(values)
        if not np.isfinite(logits[0]).all():
            raise FBPError("The network's output is not finite. Its weights may be damaged.")
        scores = coding.scores(logits) or {0: np.zeros(shape_of(box), np.float32)}

        def labels_in(part: Box, step: int = 1) -> np.typing.NDArray[np.integer]:
            index = tuple(slice(side.start, side.stop, step) for side in within(part, box))
            return coding.decide(list(scores), np.array([plane[index] for plane in scores.values()]))

        walls = {neighbour: set(present(labels_in(wall)).tolist()) for neighbour, wall in self._lattice.walls(tile)}
        core = self._lattice.core(tile)
        sample = labels_in(core, _CENSUS_STEP).ravel()
        counts = np.bincount(sample) * (np.prod(shape_of(core)) // sample.size)
        for plane in scores.values():
            plane *= self._weight
        return scores, walls, Counter(dict(enumerate(counts.tolist())))
