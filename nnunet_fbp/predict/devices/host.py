"""Running tiles on engines that take NumPy's arrays, and adding them up in sparse blocks."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from nnunet_fbp._support.floats import Floats, Stored, widened
from nnunet_fbp._support.threads import thread_imap, thread_map
from nnunet_fbp.predict.devices.seam import TileLabels, mirrorings, sampled
from nnunet_fbp.predict.engines.conversion import Head
from nnunet_fbp.predict.engines.loading import Engine
from nnunet_fbp.predict.scores.accumulator import BlockScores, TilePart, keys_of, pieces
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.preprocessing.boxes import Box, overlap, shape_of, whole, within


@dataclass(frozen=True)
class Output:
    """A tile's logits as (class, z, y, x), or the features from which `head` gives them."""

    values: Stored
    head: Head | None = None
    fold_samples: Sequence[Floats] = ()  # each fold's own logits at some voxels, if there are several folds

    def logits(self, box: Box) -> Floats:
        """Return a new array of the logits in a box."""
        part = self.values[:, *box]
        return self.head(widened(part)) if self.head else part.copy()


@dataclass(frozen=True)
class Ensemble:
    """Some folds, each under every mirroring of `mirror_axes`. A 2-D network takes tiles of one slice."""

    engines: Sequence[Engine]
    mirror_axes: tuple[int, ...] = ()
    is_2d: bool = False

    @property
    def name(self) -> str:
        """The engine and its precision."""
        return self.engines[0].name

    @property
    def workers(self) -> int:
        """How many tiles are computed at once."""
        return self.engines[0].workers

    def logits(self, tile: Floats, box: Box) -> Floats:
        """Return part of one tile's mean logits."""
        return self(tile).logits(box)

    def begin(self, data: Floats, weight: Floats, compression: Compression) -> _BlockSum:
        """Take a scan's input, and the weight of each voxel of a tile."""
        return _BlockSum(self, data, weight, BlockScores(data.shape[1:], compression))

    def __call__(self, tile: Floats, sample: Box | None = None) -> Output:
        if len(self.engines) == 1:
            return self._mirrored(self.engines[0], tile)
        total: Floats | None = None
        samples = []
        for engine in self.engines:
            output = self._mirrored(engine, tile)
            samples += [output.logits(sample)] if sample else []
            for z in range(tile.shape[1]):
                plane = output.logits((slice(z, z + 1),))[:, 0] / np.float32(len(self.engines))
                if total is None:
                    total = np.zeros((len(plane), *tile.shape[1:]), np.float32)
                total[:, z] += plane
            if engine.workers == 1:  # Only one fold's large tile is held at a time.
                engine.release()
        assert total is not None
        return Output(total, fold_samples=samples)

    def _mirrored(self, engine: Engine, tile: Floats) -> Output:
        """Return one fold's mean. A head is linear, so its features may be averaged in place of its logits."""
        flips = mirrorings(self.mirror_axes, 1)
        tile = tile[:, 0] if self.is_2d else tile
        values = engine.run(tile)
        if flips:
            values = widened(values).copy("K")
            for flip in flips:
                values += np.flip(widened(engine.run(np.ascontiguousarray(np.flip(tile, flip)))), flip)
            values /= len(flips) + 1
        return Output(values[:, None] if self.is_2d else values, engine.head)


@dataclass(frozen=True)
class _BlockSum:
    ensemble: Ensemble
    data: Floats
    weight: Floats
    scores: BlockScores

    def add(self, boxes: Sequence[Box]) -> Iterator[TileLabels]:
        keys = [keys_of(overlap(box, whole(self.scores.shape))) for box in boxes]
        last, settling = {key: number for number, own in enumerate(keys) for key in own}, []
        with ThreadPoolExecutor(self.ensemble.workers) as pool:
            # Tiles are added in order by one thread, so that rounding is the same in every run.
            for number, (parts, labels) in enumerate(thread_imap(self._compute, boxes, self.ensemble.workers)):
                self.scores.add(parts)
                settling.append(pool.submit(self.scores.settle, [key for key in keys[number] if last[key] == number]))
                yield labels
        for future in settling:
            future.result()

    def _compute(self, box: Box) -> tuple[list[TilePart], TileLabels]:
        compression, inside = self.scores.compression, overlap(box, whole(self.scores.shape))
        values = np.zeros((len(self.data), *shape_of(box)), np.float32)
        values[:, *within(inside, box)] = self.data[:, *inside]
        output, labels = self.ensemble(values, sampled(within(inside, box))), np.empty(shape_of(box), compression.dtype)

        def part_in(piece: Box) -> TilePart:
            index = within(piece, box)
            sparse, weight = compression.compress(output.logits(index)), self.weight[index]
            labels[index] = compression.label(sparse)
            np.multiply(sparse.planes, weight, out=sparse.planes)
            return TilePart(piece, sparse, weight)

        # A large tile has all the cores to itself.
        parts = list((thread_map if self.ensemble.workers == 1 else map)(part_in, pieces(inside)))
        return parts, TileLabels(labels, [compression.decide(range(len(own)), own) for own in output.fold_samples])
