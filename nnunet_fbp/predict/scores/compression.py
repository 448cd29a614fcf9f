"""From a network's logits to the few scores that matter in a block, and from scores to labels.

A class's score is its logit less the best one, or for a region's sigmoid the logit itself. A block keeps
the classes that win somewhere and their nearest rivals voxel by voxel, and one number for each other class.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.floats import Floats
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.preprocessing.resample import winners

NOT_FINITE = "The network's output is not finite. Its weights may be damaged."
_MARGIN = 5.0  # A class that is never nearer than this to winning has a probability under 0.7%.
RULED_OUT = 10.0  # under 0.005%
_MOST_RIVALS = 3  # bounds the memory where an unsure network has many runners-up
_SAMPLE_STEP = 61  # a prime, so that the samples do not line up in a block


@dataclass(frozen=True)
class SparseScores:
    """One tile's scores in a block: `planes` for `heads`, and `levels` for all. A score is the sum of the two."""

    heads: list[int]
    planes: Floats
    levels: Floats


@dataclass(frozen=True)
class Compression:
    """The way between logits, scores and labels. If it `is_lossless`, the scores are all the logits as they are."""

    labels: Labels
    is_lossless: bool = False

    def compress(self, logits: Floats, heads: Sequence[int] | None = None) -> SparseScores:
        """Return the scores of a block's logits, which are overwritten. They are those of `heads`, or of all."""
        numbers = np.arange(len(logits)) if heads is None else np.array(heads)
        best = logits.max(0)
        if not np.isfinite(best).all():
            raise FBPError(NOT_FINITE)
        if self.is_lossless:
            return SparseScores(numbers.tolist(), logits, np.zeros(len(logits), np.float32))
        if not self.labels.has_regions:
            logits -= best
        flat = logits.reshape(len(logits), -1)
        peaks = flat.max(1)
        winning = peaks >= 0
        # Only an organ can turn out to be a stray, and need a runner-up.
        margin = RULED_OUT if (numbers[winning] + self.labels.has_regions).any() else _MARGIN
        ranked = np.argsort(-peaks, kind="stable")[: np.count_nonzero(winning) + _MOST_RIVALS]
        kept = np.sort(ranked[peaks[ranked] > -margin])
        # A class that is left out matters most where it comes nearest, so its mean alone would be too low.
        levels = (peaks + flat[:, ::_SAMPLE_STEP].mean(1)) / 2
        levels[kept] = 0
        if len(kept) == 1 and not self.labels.has_regions:  # It is the best everywhere, so it scores zero.
            kept = kept[:0]
        return SparseScores(numbers[kept].tolist(), logits[kept], levels)

    def label(self, sparse: SparseScores) -> NDArray[np.integer] | int:
        """Return the labels of a block, or its only label."""
        if sparse.heads:
            return self.decide(sparse.heads, sparse.planes)
        return 0 if self.labels.has_regions else self.labels.values[sparse.levels.argmax()]

    def decide(self, heads: Sequence[int], scores: Floats) -> NDArray[np.integer]:
        """Return the labels of some heads' scores, the heads being in order."""
        values = np.array(self.labels.values, self.dtype)[list(heads)]
        if not self.labels.has_regions:
            return np.asarray(values.take(winners(scores)))
        result = np.zeros(scores.shape[1:], self.dtype)
        for value, plane in zip(values, scores, strict=True):
            result[plane > 0] = value
        return result

    def revised(self, scores: Floats, before: NDArray[np.integer], after: NDArray[np.integer]) -> Floats:
        """Multiply by zero the probability of each voxel's label `before`, in scores of (head, voxel), in place.

        Where the label was replaced, its score goes to the new one. Where it was erased, the runner-up wins.
        """
        heads = np.zeros(max(self.labels.values) + 1, np.intp)
        heads[list(self.labels.values)] = range(len(self.labels.values))
        own = heads[before], np.arange(len(before))
        taken = scores[own]
        if self.labels.has_regions:
            np.minimum(scores, -RULED_OUT, out=scores)
        else:  # The background wins if every other label is ruled out.
            scores[own] = lowest = scores.max(0) - RULED_OUT
            np.maximum(scores[0], lowest, out=scores[0])
        for head, members in enumerate(self.labels.members):
            np.copyto(scores[head], taken, where=np.isin(after, members) & (after > 0))
        return scores

    def probabilities(self, scores: Floats) -> Floats:
        """Return the probabilities of all heads' scores."""
        return np.asarray(special.expit(scores) if self.labels.has_regions else special.softmax(scores, 0))

    @property
    def background(self) -> Floats:
        """Each head's score where the network was not run."""
        levels = np.full(len(self.labels.values), -RULED_OUT, np.float32)
        levels[0] *= self.labels.has_regions
        return levels

    @property
    def dtype(self) -> type[np.uint8] | type[np.uint16]:
        """The type of a label map."""
        return np.uint8 if max(self.labels.values) < 256 else np.uint16
