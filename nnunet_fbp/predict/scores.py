"""The network's scores over a scan, stored only for the classes that stand a chance in each block.

A class's score is its logit's lead over a floor: `depth` below the best class, or for a region's
sigmoid below zero. In each block, a tile keeps the classes that win somewhere and their three nearest
rivals. The rest count as on the floor there, and take no memory.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

from nnunet_fbp.errors import FBPError
from nnunet_fbp.predict.boxes import Box, blocks, overlap, shape_of, whole, within
from nnunet_fbp.predict.configuration import Labels
from nnunet_fbp.predict.resample import Floats, present, winners
from nnunet_fbp.threads import thread_map

DEPTH = 10.0  # A class this far below the best has a probability under 0.005%.
_BLOCK = (32, 32, 32)
_MOST_RIVALS = 3

Heads = dict[int, Floats]


@dataclass(frozen=True)
class Coding:
    """The way between logits, scores and labels. With no `depth`, scores are the logits themselves."""

    labels: Labels
    depth: float | None

    def scores(self, logits: Floats) -> tuple[list[int], Floats]:
        """Return the heads that win somewhere in a block, and their nearest rivals, with their scores."""
        best = logits.max(0)
        if not np.isfinite(best).all():
            raise FBPError("The network's output is not finite. Its weights may be damaged.")
        if self.depth is None:
            return list(range(len(logits))), logits
        if not self.labels.has_regions:
            logits -= best
        peaks = logits.reshape(len(logits), -1).max(1)
        ranked = np.argsort(-peaks, kind="stable")[: np.count_nonzero(peaks >= 0) + _MOST_RIVALS]
        heads = sorted(ranked[peaks[ranked] > -self.depth].tolist()) or [0]
        scores = logits[heads]
        scores += np.float32(self.depth)
        return heads, np.maximum(scores, 0, out=scores)

    def decide(self, heads: Sequence[int], scores: Floats) -> NDArray[np.integer]:
        """Return the labels of some heads' scores, the heads being in order."""
        values = np.array(self.labels.values, self.dtype)[list(heads)]
        if not self.labels.has_regions:
            return np.asarray(values.take(winners(scores)))
        result = np.zeros(scores.shape[1:], self.dtype)
        for value, plane in zip(values, scores, strict=True):
            result[plane > (self.depth or 0)] = value
        return result

    def probabilities(self, scores: Floats) -> Floats:
        """Return the probabilities of all heads' scores."""
        has_regions = self.labels.has_regions
        return np.asarray(
            special.expit(scores - np.float32(self.depth or 0)) if has_regions else special.softmax(scores, 0)
        )

    @property
    def dtype(self) -> type[np.uint8] | type[np.uint16]:
        """The type of a label map."""
        return np.uint8 if max(self.labels.values) < 256 else np.uint16


@dataclass(frozen=True)
class Part:
    """Some heads' scores in one of a tile's `pieces`, already multiplied by `weight`."""

    box: Box
    heads: list[int]
    weighted: Floats
    weight: Floats


def pieces(box: Box) -> list[Box]:
    """Return a box cut where the blocks of storage meet."""
    return [overlap(block, box) for block in blocks(box, _BLOCK)]


class Scores:
    """Tiles are added, then `finish` turns the sums into means. Where no tile was, there is background."""

    def __init__(self, shape: tuple[int, ...], coding: Coding) -> None:
        self.shape, self.coding = shape, coding
        self._blocks: dict[tuple[int, ...], Heads] = {}
        self._weights: dict[tuple[int, ...], list[tuple[Box, Floats]]] = {}  # views of the one Gaussian

    def add(self, parts: Iterable[Part]) -> None:
        """Add a tile."""
        for part in parts:
            block = next(blocks(part.box, _BLOCK))
            stored, target = self._blocks.setdefault(_key(block), {}), within(part.box, block)
            self._weights.setdefault(_key(block), []).append((target, part.weight))
            for head, values in zip(part.heads, part.weighted, strict=True):
                if head not in stored:
                    stored[head] = np.zeros(_BLOCK, np.float32)
                stored[head][target] += values

    def finish(self) -> None:
        """Divide by the weights."""
        for key, stored in self._blocks.items():
            weight = np.zeros(_BLOCK, np.float32)
            for target, values in self._weights.pop(key):
                weight[target] += values
            unseen = weight == 0
            weight[unseen] = 1
            for values in stored.values():
                values /= weight
            if unseen.any():
                stored.setdefault(0, np.zeros(_BLOCK, np.float32))[unseen] = self._empty(0)

    def read(self, box: Box, heads: Sequence[int]) -> Floats:
        """Return the scores of some heads in a box."""
        result = np.empty((len(heads), *shape_of(box)), np.float32)
        for block in blocks(box, _BLOCK):
            shared, stored = overlap(block, box), self._blocks.get(_key(block))
            source, target = within(shared, block), within(shared, box)
            for plane, head in zip(result, heads, strict=True):
                plane[target] = self._empty(head) if stored is None else stored[head][source] if head in stored else 0
        return result

    def labels(self) -> NDArray[np.integer]:
        """Return the label of each voxel."""
        result = np.zeros(self.shape, self.coding.dtype)
        thread_map(lambda key: self._label_block(key, result), self._blocks)
        return result

    def revise(self, before: NDArray[np.integer], after: NDArray[np.integer]) -> bool:
        """Multiply by zero the probability of each label that was taken away, and update `after`.

        Where a label was replaced, its score goes to the new one. Where it was erased, the runner-up wins.
        Tell whether that changed `after`.
        """
        head_of = {value: head for head, value in enumerate(self.coding.labels.values)}
        has_changed = False
        for key, stored in self._blocks.items():
            block, box = self._boxes(key)
            changed = before[box] != after[box]
            if not changed.any():
                continue
            inner = within(box, block)
            for old in present(before[box][changed]):
                for new in present(after[box][lost := changed & (before[box] == old)]):
                    mask = lost & (after[box] == new)
                    score = stored[head_of[old]][inner][mask]
                    for head in stored if self.coding.labels.has_regions else [head_of[old]]:
                        stored[head][inner][mask] = 0
                    for head, members in enumerate(self.coding.labels.members):
                        if new and new in members:
                            stored.setdefault(head, np.zeros(_BLOCK, np.float32))[inner][mask] = score
            verdict = after[box].copy()
            self._label_block(key, after)
            has_changed = has_changed or not np.array_equal(verdict, after[box])
        return has_changed

    def confidence(self, box: Box, mask: NDArray[np.bool_], value: int) -> float:
        """Return a label's mean probability in a mask."""
        scores = self.read(box, range(len(self.coding.labels.values)))[:, mask]
        return float(self.coding.probabilities(scores)[self.coding.labels.values.index(value)].mean())

    def _empty(self, head: int) -> float:
        return DEPTH if head == 0 and not self.coding.labels.has_regions else 0

    def _boxes(self, key: tuple[int, ...]) -> tuple[Box, Box]:
        block = tuple(slice(start, start + size) for start, size in zip(key, _BLOCK, strict=True))
        return block, overlap(block, whole(self.shape))

    def _label_block(self, key: tuple[int, ...], result: NDArray[np.integer]) -> None:
        _, box = self._boxes(key)
        heads = sorted({0, *self._blocks[key]})  # The background wins where every other label was erased.
        result[box] = self.coding.decide(heads, self.read(box, heads))


def _key(block: Box) -> tuple[int, ...]:
    return tuple(side.start for side in block)
