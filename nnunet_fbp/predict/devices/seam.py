"""What the pipeline asks of a device."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple, Protocol

from nnunet_fbp._support.floats import Floats
from nnunet_fbp.predict.scores.base import Scores
from nnunet_fbp.predict.scores.block import LabelMap
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.preprocessing.boxes import Box

SAMPLE_STEP = 4  # Every fourth voxel along each axis is enough to tell whether an organ was found.


class TileLabels(NamedTuple):
    """One tile's own labels, and if there are several folds, each one's at the voxels of `sampled`."""

    labels: LabelMap
    by_fold: list[LabelMap]


class TileSum(Protocol):
    """The weighted mean of a network's tiles over one scan."""

    @property
    def scores(self) -> Scores:
        """The mean so far."""

    def add(self, boxes: Sequence[Box]) -> Iterator[TileLabels]:
        """Run tiles, which may reach beyond the scan, and yield their labels in order."""


class Runner(Protocol):
    """A network's folds and mirrorings on a device."""

    @property
    def name(self) -> str:
        """The engine and its precision, for the record."""

    @property
    def workers(self) -> int:
        """How many threads may call `logits` together."""

    def logits(self, tile: Floats, box: Box) -> Floats:
        """Return part of one tile's mean logits."""

    def begin(self, data: Floats, weight: Floats, compression: Compression) -> TileSum:
        """Take a scan's input, and the weight of each voxel of a tile."""


def sampled(box: Box) -> Box:
    """Return every few voxels of a box."""
    return tuple(slice(side.start, side.stop, SAMPLE_STEP) for side in box)


def mirrorings(axes: Sequence[int], first: int) -> list[tuple[int, ...]]:
    """Return each set of a network's axes to flip, in an array whose spatial axes begin at `first`."""
    return [flip for count in range(len(axes)) for flip in combinations([first + axis for axis in axes], count + 1)]
