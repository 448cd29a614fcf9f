"""One block of a scan's scores: the sums while tiles are added, and then their mean."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_fbp._support.floats import Floats, Stored, store, widened
from nnunet_fbp.predict.scores.compression import RULED_OUT, Compression, SparseScores
from nnunet_fbp.preprocessing.boxes import Box, shape_of

LabelMap = NDArray[np.integer]


@dataclass
class Block:
    """A head's score is its plane, or without one its level. Boxes given to methods lie within the block's own."""

    box: Box
    compression: Compression
    levels: Floats
    _planes: dict[int, Stored] = field(default_factory=dict)
    _weights: list[tuple[Box, Floats]] = field(default_factory=list)  # views of the one Gaussian
    _open: list[tuple[Box, Floats, Floats]] = field(default_factory=list)  # the place, weight and levels of each sum

    def add(self, box: Box, sparse: SparseScores, weight: Floats) -> None:
        """Add a tile's scores, whose planes are already multiplied by `weight`. A settled block opens again."""
        if self._weights and not self._open:
            total = self._total_weight()
            self._open.append(((), total, self.levels))
            for head in self._planes:
                self._assign(head, self.scores(head) * total)
        self._weights.append((box, weight))
        self._open.append((box, weight, sparse.levels))
        for head, values in zip(sparse.heads, sparse.planes, strict=True):
            if head in self._planes:
                store(self.scores(head, box) + values, self._planes[head][box])
            else:
                store(values, self._new_plane(head)[box])

    def settle(self) -> None:
        """Take the mean. That frees memory, as it has fewer contenders than the tiles had between them."""
        every = np.array([levels for *_, levels in self._open])
        contenders, levels = set(np.flatnonzero(every.max(0) == 0).tolist()), every.mean(0)
        if self._planes or contenders - {0}:
            total = self._total_weight()
            unseen = total == 0
            heads = sorted(contenders | {0} if unseen.any() else contenders)
            means = np.array([self._sum(head) for head in heads])
            means /= total + unseen
            np.copyto(means, self.compression.background[heads, None, None, None], where=unseen)
            sparse = self.compression.compress(means, heads)
            levels[heads] = sparse.levels
            self._planes = {}
            for head, plane in zip(sparse.heads, sparse.planes, strict=True):
                store(plane, self._new_plane(head))
        self.levels, self._open = np.where(levels < 0, np.minimum(levels, -RULED_OUT), levels), []

    def scores(self, head: int, box: Box = ()) -> Any:
        """Return a head's scores in a box, or its level."""
        return widened(self._planes[head][box]) if head in self._planes else self.levels[head]

    def scores_at(self, voxels: NDArray[np.intp]) -> Floats:
        """Return every head's score at some voxels, which are rows of (z, y, x)."""
        result = np.repeat(self.levels[:, None], len(voxels), 1)
        for head, plane in self._planes.items():
            result[head] = widened(plane[*voxels.T])
        return result

    def labels(self) -> LabelMap | int:
        """Return the label of each voxel, or the only one."""
        heads = sorted(self._planes)
        return self.compression.label(SparseScores(heads, np.array([self.scores(head) for head in heads]), self.levels))

    def revise(self, before: LabelMap, after: LabelMap) -> None:
        """Apply `Compression.revised` where two label maps differ."""
        changed = before != after
        old = self.scores_at(np.argwhere(changed))
        new = self.compression.revised(old.copy(), before[changed], after[changed])
        differs = (old != new).any(1)
        differs[0] |= not self.compression.labels.has_regions  # Only a head with a plane can win.
        for head in np.flatnonzero(differs).tolist():
            self._assign(head, new[head], changed)

    def _sum(self, head: int) -> Floats:
        result: Floats = self.scores(head) if head in self._planes else np.zeros(shape_of(self.box), np.float32)
        for box, weight, levels in self._open:
            if levels[head]:
                result[box] += weight * levels[head]
        return result

    def _total_weight(self) -> Floats:
        total = np.zeros(shape_of(self.box), np.float32)
        for box, weight in self._weights:
            total[box] += weight
        return total

    def _assign(self, head: int, values: Any, mask: NDArray[np.bool_] | slice = slice(None)) -> None:
        plane = np.full(shape_of(self.box), self.scores(head), np.float32)
        plane[mask] = values
        store(plane, self._new_plane(head))

    def _new_plane(self, head: int) -> Stored:
        self._planes[head] = np.zeros(shape_of(self.box), np.float32 if self.compression.is_lossless else np.uint16)
        return self._planes[head]
