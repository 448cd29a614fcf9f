"""What the stages after the network ask of a scan's scores, wherever those are kept."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nnunet_fbp._support.floats import Floats
from nnunet_fbp.predict.scores.block import LabelMap
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.preprocessing.boxes import Box
from nnunet_fbp.preprocessing.resample import AxisMap

_MOST_SAMPLES = 500  # voxels, which give a mean probability to within 0.005


class Scores(ABC):
    """Each head's mean score over the network's grid. Where no tile was, there is background."""

    chunk: tuple[int, int, int]  # the part of a scan that is best resampled at once

    def __init__(self, shape: tuple[int, ...], compression: Compression) -> None:
        self.shape, self.compression = shape, compression

    @abstractmethod
    def read(self, box: Box, heads: Sequence[int]) -> Floats:
        """Return the scores of some heads in a box."""

    @abstractmethod
    def scores_at(self, voxels: NDArray[np.intp]) -> Floats:
        """Return every head's score at some voxels, which are rows of (z, y, x)."""

    @abstractmethod
    def labels(self) -> LabelMap:
        """Return the label of each voxel."""

    @abstractmethod
    def resampled_labels(self, heads: Sequence[int], maps: Sequence[AxisMap], box: Box) -> LabelMap:
        """Return the labels in a box of the scan's grid, from the scores of some heads."""

    @abstractmethod
    def revise(self, before: LabelMap, after: LabelMap) -> bool:
        """Apply `Compression.revised` where two label maps differ. Update `after`, and tell whether that changed it."""

    def confidence(self, box: Box, mask: NDArray[np.bool_], value: int) -> float:
        """Return a label's mean probability in a mask."""
        voxels = np.argwhere(mask[::2, ::2, ::2]) * 2 if mask.size > _MOST_SAMPLES * 8 else np.argwhere(mask)
        voxels = voxels if len(voxels) else np.argwhere(mask)
        voxels = voxels[:: len(voxels) // _MOST_SAMPLES + 1] + [side.start for side in box]
        return float(self.probabilities_at(voxels)[self.compression.labels.values.index(value)].mean())

    def probabilities_at(self, voxels: NDArray[np.intp]) -> Floats:
        """Return each head's probability at some voxels."""
        return self.compression.probabilities(self.scores_at(voxels))
