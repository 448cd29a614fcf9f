"""The weighted mean of the tiles' scores over a scan, in blocks that store only the scores that vary."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from nnunet_fbp.predict.boxes import Box, blocks, overlap, shape_of, whole, within
from nnunet_fbp.predict.coding import RULED_OUT, Coded, Coding
from nnunet_fbp.predict.resample import Floats, present
from nnunet_fbp.threads import thread_map

_BLOCK = (32, 32, 32)


@dataclass(frozen=True)
class Part:
    """A tile's scores in one of its `pieces`. Their planes are already multiplied by `weight`."""

    box: Box
    coded: Coded
    weight: Floats


@dataclass
class _Block:
    """A head's score is its plane, or without one its level. `tiles` holds each tile's place, weight and levels."""

    box: Box
    levels: Floats
    planes: dict[int, Floats] = field(default_factory=dict)
    tiles: list[tuple[Box, Floats, Floats]] = field(default_factory=list)

    def plane(self, head: int, fill: float | None = None) -> Floats:
        """Return a head's plane, which is made from `fill` or the head's level if there is none."""
        if head not in self.planes:
            self.planes[head] = np.full(shape_of(self.box), self.levels[head] if fill is None else fill, np.float32)
        return self.planes[head]


def pieces(box: Box) -> list[Box]:
    """Return a box cut where the blocks of storage meet."""
    return [overlap(block, box) for block in blocks(box, _BLOCK)]


class Scores:
    """Tiles are added, then `finish` turns the sums into means. Where no tile was, there is background."""

    def __init__(self, shape: tuple[int, ...], coding: Coding) -> None:
        self.shape, self.coding = shape, coding
        self._blocks: dict[tuple[int, ...], _Block] = {}
        self._unseen = _Block((), coding.background)

    def add(self, parts: Iterable[Part]) -> None:
        """Add a tile."""
        for part in parts:
            box = overlap(next(blocks(part.box, _BLOCK)), whole(self.shape))
            block, target = self._blocks.setdefault(_key(box), _Block(box, self._unseen.levels)), within(part.box, box)
            block.tiles.append((target, part.weight, part.coded.levels))
            for head, values in zip(part.coded.heads, part.coded.planes, strict=True):
                block.plane(head, 0)[target] += values

    def finish(self) -> None:
        """Divide by the weights."""
        thread_map(self._finish, self._blocks.values())

    def _finish(self, block: _Block) -> None:
        tiles, block.tiles = block.tiles, []
        every = np.array([levels for *_, levels in tiles])
        block.levels = every.mean(0)
        contenders = set(np.flatnonzero(every.max(0) == 0).tolist())
        if not block.planes and contenders <= {0}:
            return
        total = np.zeros(shape_of(block.box), np.float32)
        for target, weight, _ in tiles:
            total[target] += weight
        unseen = total == 0
        if has_unseen := unseen.any():
            contenders.add(0)
            total[unseen] = 1
        for head in contenders if block.planes or len(contenders) > 1 else ():
            plane = block.plane(head, 0)
            for target, weight, levels in tiles:
                if levels[head]:
                    plane[target] += weight * levels[head]
            plane /= total
            if has_unseen:
                plane[unseen] = self._unseen.levels[head]

    def read(self, box: Box, heads: Sequence[int], ceiling: float = 0) -> Floats:
        """Return the scores of some heads in a box. Where one is out of the running, it is at most `ceiling`."""
        result = np.empty((len(heads), *shape_of(box)), np.float32)
        for cell in blocks(box, _BLOCK):
            shared, block = overlap(cell, box), self._blocks.get(_key(cell), self._unseen)
            source, target = within(shared, cell), within(shared, box)
            for plane, head in zip(result, heads, strict=True):
                level = block.levels[head]
                plane[target] = block.planes[head][source] if head in block.planes else level and min(level, ceiling)
        return result

    def read_all(self, box: Box) -> Floats:
        """Return every head's scores for probabilities, which a level, being a block's best, would overstate."""
        return self.read(box, range(len(self.coding.labels.values)), -RULED_OUT)

    def labels(self) -> NDArray[np.integer]:
        """Return the label of each voxel."""
        result = np.zeros(self.shape, self.coding.dtype)
        thread_map(lambda block: self._label(block, result), self._blocks.values())
        return result

    def revise(self, before: NDArray[np.integer], after: NDArray[np.integer]) -> bool:
        """Multiply by zero the probability of each label that was taken away, and update `after`.

        Where a label was replaced, its score goes to the new one. Where it was erased, the runner-up wins,
        or the background if all are ruled out. Tell whether that changed `after`.
        """
        labels, has_changed = self.coding.labels, False
        for block in self._blocks.values():
            was, now = before[block.box], after[block.box]
            changed = was != now
            if not changed.any():
                continue
            if not labels.has_regions:
                np.maximum(block.plane(0), -RULED_OUT, out=block.plane(0), where=changed)
            for old in present(was[changed]):
                for new in present(now[lost := changed & (was == old)]):
                    mask, own = lost & (now == new), block.plane(labels.values.index(old))
                    score = own[mask]
                    for plane in block.planes.values() if labels.has_regions else [own]:
                        plane[mask] = -RULED_OUT
                    for head, members in enumerate(labels.members):
                        if new and new in members:
                            block.plane(head)[mask] = score
            verdict = now.copy()
            self._label(block, after)
            has_changed = has_changed or not np.array_equal(verdict, now)
        return has_changed

    def confidence(self, box: Box, mask: NDArray[np.bool_], value: int) -> float:
        """Return a label's mean probability in a mask."""
        scores = self.read_all(box)[:, mask]
        return float(self.coding.probabilities(scores)[self.coding.labels.values.index(value)].mean())

    def _label(self, block: _Block, result: NDArray[np.integer]) -> None:
        if heads := sorted(block.planes):
            result[block.box] = self.coding.decide(heads, self.read(block.box, heads))
        elif label := self.coding.only_label(block.levels):
            result[block.box] = label


def _key(block: Box) -> tuple[int, ...]:
    return tuple(side.start for side in block)
