"""The mean logits of several folds and mirrorings."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from nnunet_fbp._support.floats import Floats, Stored, widened
from nnunet_fbp.predict.engines.conversion import Head
from nnunet_fbp.predict.engines.loading import Engine
from nnunet_fbp.preprocessing.boxes import Box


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
        axes = [axis + 1 for axis in self.mirror_axes]
        flips = [flip for count in range(1, len(axes) + 1) for flip in combinations(axes, count)]
        tile = tile[:, 0] if self.is_2d else tile
        values = engine.run(tile)
        if flips:
            values = widened(values).copy("K")
            for flip in flips:
                values += np.flip(widened(engine.run(np.ascontiguousarray(np.flip(tile, flip)))), flip)
            values /= len(flips) + 1
        return Output(values[:, None] if self.is_2d else values, engine.head)
