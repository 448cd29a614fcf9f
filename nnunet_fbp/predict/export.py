"""Scores back onto the scan's own grid, a chunk at a time and only where labels meet."""

from collections.abc import Collection

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_fbp.predict.boxes import Box, chunks
from nnunet_fbp.predict.frame import Frame
from nnunet_fbp.predict.resample import Floats, present, resample, support
from nnunet_fbp.predict.scores import Scores
from nnunet_fbp.threads import thread_map

_CHUNK = (16, 64, 128)


def export_labels(scores: Scores, labels: NDArray[np.integer], frame: Frame, kept: Collection[int]) -> sitk.Image:
    """Return the label map of the scan, given the scores and their labels on the network's grid.

    Values that are not `kept` become background.
    """
    coding = scores.coding
    result, voxels = frame.grid.blank(coding.dtype)
    target = frame.view(voxels)
    table = np.zeros(np.iinfo(coding.dtype).max + 1, coding.dtype)
    table[list(kept)] = list(kept)
    every_head = coding.labels.has_regions or coding.is_exact

    def fill(box: Box) -> None:
        source = support(frame.outward, box)
        values = present(labels[source])
        if len(values) > 1:
            # A class that wins nowhere nearby hardly ever wins between voxels.
            heads = [head for head, value in enumerate(coding.labels.values) if every_head or value in values]
            target[box] = table.take(coding.decide(heads, resample(scores.read(source, heads), frame.outward, box)))
        elif table[values[0]]:
            target[box] = values[0]

    thread_map(fill, chunks(target.shape, _CHUNK))
    return result


def label_counts(labels: NDArray[np.integer]) -> NDArray[np.intp]:
    """Return the voxels of every value that a label map's type can hold, leaving the background at zero."""
    size = np.iinfo(labels.dtype).max + 1
    return sum((np.bincount(plane[plane > 0], minlength=size) for plane in labels), np.zeros(size, np.intp))


def export_probabilities(scores: Scores, frame: Frame) -> Floats:
    """Return each head's probability on the scan's grid, as (head, z, y, x)."""
    labels = scores.coding.labels
    result = np.zeros((len(labels.values), *frame.grid.shape_zyx), np.float32)
    result[0] = not labels.has_regions
    targets = [frame.view(plane) for plane in result]

    def fill(box: Box) -> None:
        values = resample(scores.read(support(frame.outward, box), range(len(targets))), frame.outward, box)
        for target, plane in zip(targets, scores.coding.probabilities(values), strict=True):
            target[box] = plane

    thread_map(fill, chunks(targets[0].shape, _CHUNK))
    return result
