"""Scores back onto the scan's own grid, a chunk at a time and only where labels meet."""

import numpy as np
from numpy.typing import NDArray

from nnunet_fbp.predict.boxes import Box, chunks
from nnunet_fbp.predict.frame import Frame
from nnunet_fbp.predict.resample import Floats, present, resample, support
from nnunet_fbp.predict.scores import Scores
from nnunet_fbp.threads import thread_map

_CHUNK = (16, 64, 128)


def export_labels(scores: Scores, labels: NDArray[np.integer], frame: Frame) -> NDArray[np.integer]:
    """Return the (z, y, x) label map of the scan, given the scores and their labels on the network's grid."""
    coding = scores.coding
    result = np.zeros(frame.grid.shape_zyx, coding.dtype)
    target = frame.view(result)
    every_head = coding.labels.has_regions or coding.depth is None

    def fill(box: Box) -> None:
        source = support(frame.outward, box)
        values = present(labels[source])
        if len(values) > 1:
            # A class that wins nowhere nearby hardly ever wins between voxels.
            heads = [head for head, value in enumerate(coding.labels.values) if every_head or value in values]
            target[box] = coding.decide(heads, resample(scores.read(source, heads), frame.outward, box))
        elif values[0]:
            target[box] = values[0]

    thread_map(fill, chunks(target.shape, _CHUNK))
    return result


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
