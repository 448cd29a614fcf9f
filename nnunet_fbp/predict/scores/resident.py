"""The weighted mean of the tiles' scores on one of torch's devices.

With many classes, each voxel keeps only its few best: 24 bytes, where 118 classes would take 476.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnunet_fbp._support.floats import Floats
from nnunet_fbp.predict.scores.base import Scores
from nnunet_fbp.predict.scores.block import LabelMap
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.preprocessing.boxes import Box, chunks
from nnunet_fbp.preprocessing.resample import AxisMap, support

_KEPT, _MOST_DENSE = 4, 12  # classes
_BEHIND = 1.0  # A class that is not kept is taken to score this much less than the last that is.
_REVISED_AT_ONCE = 200_000  # voxels

Index = tuple[slice | Tensor, ...]


def decide(scores: Tensor, compression: Compression, heads: Sequence[int] | None = None) -> LabelMap:
    """Do as `Compression.decide`, for all heads or some, and bring only the labels to the host."""
    values = np.array(compression.labels.values)[list(range(len(scores)) if heads is None else heads)]
    if compression.labels.has_regions:  # The last region that holds a voxel names it.
        scores = (scores > 0) * torch.arange(1, len(scores) + 1, device=scores.device).view(
            -1, *[1] * (scores.ndim - 1)
        )
        return _on_host(scores.amax(0), np.append(0, values), compression)
    return _on_host(scores.argmax(0), values, compression)


def _on_host(numbers: Tensor, values: NDArray[np.integer], compression: Compression) -> LabelMap:
    table = torch.tensor(values, dtype=torch.uint8 if compression.dtype == np.uint8 else torch.int32)
    return np.asarray(table.to(numbers.device)[numbers].cpu().numpy(), compression.dtype)


class ResidentScores(Scores):
    """A running mean, which is up to date after every tile."""

    chunk = (48, 256, 256)

    def __init__(self, shape: tuple[int, ...], compression: Compression, device: torch.device) -> None:
        super().__init__(shape, compression)
        self.device, self._count = device, len(compression.labels.values)
        is_dense = self._count <= _MOST_DENSE or compression.is_lossless or compression.labels.has_regions
        start = torch.from_numpy(compression.background[: None if is_dense else _KEPT]).to(device)
        self._values, self._weights = start.view(-1, 1, 1, 1).repeat(1, *shape), torch.zeros(shape, device=device)
        heads = torch.arange(_KEPT, dtype=torch.uint8 if self._count <= 256 else torch.int16, device=device)
        self._heads = None if is_dense else heads.view(-1, 1, 1, 1).repeat(1, *shape)

    def move_to(self, device: torch.device) -> None:
        """Go on on another device."""
        self.device, self._values, self._weights = device, self._values.to(device), self._weights.to(device)
        self._heads = None if self._heads is None else self._heads.to(device)

    def add(self, box: Box, logits: Tensor, weight: Tensor) -> None:
        """Add a tile, whose logits are overwritten. If memory runs out, nothing has been added."""
        scores, weight = logits.to(self.device), weight.to(self.device)
        total = self._weights[box] + weight
        self._store(box, scores.lerp_(self._planes(box), self._weights[box] / total))
        self._weights[box] = total

    def read(self, box: Box, heads: Sequence[int]) -> Floats:
        """Return the scores of some heads in a box."""
        return np.asarray(self._planes(box, heads).cpu().numpy())

    def scores_at(self, voxels: NDArray[np.intp]) -> Floats:
        """Return every head's score at some voxels, which are rows of (z, y, x)."""
        return np.asarray(self._planes(self._index(voxels)).cpu().numpy())

    def labels(self) -> LabelMap:
        """Return the label of each voxel."""
        result, values = np.empty(self.shape, self.compression.dtype), np.array(self.compression.labels.values)
        for box in chunks(self.shape, (self.chunk[0], *self.shape[1:])):
            if self._heads is None:
                result[box] = decide(self._planes(box), self.compression)
            else:
                result[box] = _on_host(self._heads[0][box].int(), values, self.compression)
        return result

    def resampled_labels(self, heads: Sequence[int], maps: Sequence[AxisMap], box: Box) -> LabelMap:
        """Return the labels in a box of the scan's grid, from the scores of some heads."""
        scores = self._planes(support(maps, box), heads)
        for axis, side in zip(maps, box, strict=True):  # Each product moves its axis to the end.
            scores = torch.tensordot(scores, torch.from_numpy(axis.matrix(side)).to(self.device), ([1], [1]))
        return decide(scores, self.compression, heads)

    def revise(self, before: LabelMap, after: LabelMap) -> bool:
        """Do as `Scores.revise`."""
        changed, has_changed = np.column_stack(np.unravel_index(np.flatnonzero(before != after), self.shape)), False
        for first in range(0, len(changed), _REVISED_AT_ONCE):
            voxels = changed[first : first + _REVISED_AT_ONCE]
            scores = self.compression.revised(self.scores_at(voxels), before[*voxels.T], after[*voxels.T])
            labels = self.compression.decide(range(self._count), scores)
            self._store(self._index(voxels), torch.from_numpy(scores).to(self.device))
            has_changed |= bool(np.any(labels != after[*voxels.T]))
            after[*voxels.T] = labels
        return has_changed

    def _index(self, voxels: NDArray[np.intp]) -> Index:
        return tuple(torch.from_numpy(voxels).to(self.device).T)

    def _planes(self, index: Index, heads: Sequence[int] | None = None) -> Tensor:
        """Return the scores of all heads or some. They may be a view."""
        values = self._values[:, *index]
        if self._heads is None:
            return values if heads is None else values[list(heads)]
        heads = range(self._count) if heads is None else heads
        rows = np.full(self._count, len(heads))  # The heads that are not wanted go to a spare row.
        rows[list(heads)] = range(len(heads))
        planes = (values[-1:] - _BEHIND).repeat_interleave(len(heads) + 1, 0)
        return planes.scatter_(0, torch.from_numpy(rows).to(self.device)[self._heads[:, *index].int()], values)[:-1]

    def _store(self, index: Index, scores: Tensor) -> None:
        """Keep all heads' scores, or the best in order. `scores` is overwritten."""
        if self._heads is None:
            self._values[:, *index] = scores
            return
        best = []
        for _ in range(_KEPT):
            best.append(scores.max(0, keepdim=True))
            scores.scatter_(0, best[-1].indices, -torch.inf)
        values, heads = (torch.cat(column) for column in zip(*best, strict=True))
        self._heads[:, *index], self._values[:, *index] = heads.to(self._heads.dtype), values
