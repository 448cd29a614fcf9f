"""The weighted mean of the tiles' scores over a scan, in blocks that store only the scores that vary."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nnunet_fbp._support.floats import Floats
from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.predict.scores.base import Scores
from nnunet_fbp.predict.scores.block import Block, LabelMap
from nnunet_fbp.predict.scores.compression import Compression, SparseScores
from nnunet_fbp.preprocessing.boxes import Box, blocks, overlap, shape_of, whole, within
from nnunet_fbp.preprocessing.resample import AxisMap, resample, support

_BLOCK = (32, 32, 32)

Key = tuple[int, ...]  # a block's first voxel


@dataclass(frozen=True)
class TilePart:
    """A tile's scores in one of its `pieces`. Their planes are already multiplied by `weight`."""

    box: Box
    sparse: SparseScores
    weight: Floats


def pieces(box: Box) -> list[Box]:
    """Return a box cut where the blocks of storage meet."""
    return [overlap(block, box) for block in blocks(box, _BLOCK)]


def keys_of(box: Box) -> list[Key]:
    """Return the blocks that a box meets."""
    return list(map(_key, blocks(box, _BLOCK)))


class BlockScores(Scores):
    """Tiles are added, and `settle` turns the sums into means."""

    chunk = (16, 64, 128)

    def __init__(self, shape: tuple[int, ...], compression: Compression) -> None:
        super().__init__(shape, compression)
        self._blocks: dict[Key, Block] = {}
        self._unseen = Block((), compression, compression.background)

    def add(self, parts: Iterable[TilePart]) -> None:
        """Add a tile. What is settled may be added to again."""
        for part in parts:
            box = overlap(next(blocks(part.box, _BLOCK)), whole(self.shape))
            block = self._blocks.setdefault(_key(box), Block(box, self.compression, self._unseen.levels))
            block.add(within(part.box, box), part.sparse, part.weight)

    def settle(self, keys: Iterable[Key]) -> None:
        """Take the mean in some blocks."""
        for key in keys:
            self._blocks[key].settle()

    def read(self, box: Box, heads: Sequence[int]) -> Floats:
        """Return the scores of some heads in a box."""
        result = np.empty((len(heads), *shape_of(box)), np.float32)
        for cell in blocks(box, _BLOCK):
            shared, block = overlap(cell, box), self._blocks.get(_key(cell), self._unseen)
            source, target = within(shared, cell), within(shared, box)
            for plane, head in zip(result, heads, strict=True):
                plane[target] = block.scores(head, source)
        return result

    def labels(self) -> LabelMap:
        """Return the label of each voxel."""
        result = np.zeros(self.shape, self.compression.dtype)

        def fill(block: Block) -> None:
            if np.any(labels := block.labels()):
                result[block.box] = labels

        thread_map(fill, self._blocks.values())
        return result

    def revise(self, before: LabelMap, after: LabelMap) -> bool:
        """Do as `Scores.revise`."""
        has_changed = False
        for block in self._blocks.values():
            if not np.array_equal(before[block.box], after[block.box]):
                block.revise(before[block.box], after[block.box])
                labels = block.labels()
                has_changed |= bool(np.any(labels != after[block.box]))
                after[block.box] = labels
        return has_changed

    def resampled_labels(self, heads: Sequence[int], maps: Sequence[AxisMap], box: Box) -> LabelMap:
        """Return the labels in a box of the scan's grid, from the scores of some heads."""
        return self.compression.decide(heads, resample(self.read(support(maps, box), heads), maps, box))

    def scores_at(self, voxels: NDArray[np.intp]) -> Floats:
        """Return every head's score at some voxels, which are rows of (z, y, x)."""
        scores = np.empty((len(self.compression.labels.values), len(voxels)), np.float32)
        corners = voxels // _BLOCK * _BLOCK
        numbers = np.asarray(np.ravel_multi_index(corners.T, self.shape))
        order = np.argsort(numbers, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            corner = corners[own[0]]
            scores[:, own] = self._blocks.get(tuple(corner.tolist()), self._unseen).scores_at(voxels[own] - corner)
        return scores


def _key(block: Box) -> Key:
    return tuple(side.start for side in block)
