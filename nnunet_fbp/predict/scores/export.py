"""Scores back onto the scan's own grid, a chunk at a time and only where labels meet."""

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_fbp._support.floats import Floats
from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.model.labels import Organs
from nnunet_fbp.predict.scores.base import Scores
from nnunet_fbp.predict.scores.block import LabelMap
from nnunet_fbp.preprocessing.boxes import Box, chunks
from nnunet_fbp.preprocessing.geometry import Geometry
from nnunet_fbp.preprocessing.resample import present, resample, support
from nnunet_fbp.scans.grid import Grid


def export_labels(scores: Scores, labels: LabelMap, geometry: Geometry, organs: Organs, voxels: LabelMap) -> None:
    """Write some organs into the `voxels` of the scan's label map, over those of any earlier network.

    `labels` are the scores' own, on the network's grid.
    """
    compression = scores.compression
    target = geometry.view(voxels)
    table = np.zeros(np.iinfo(compression.dtype).max + 1, compression.dtype)
    is_all = organs == compression.labels.organs  # A region's own value need not be one of its members.
    kept = list(compression.labels.values) if is_all else [value for values in organs.values() for value in values]
    table[kept] = kept
    every_head = compression.labels.has_regions or compression.is_lossless

    def fill(box: Box) -> None:
        values = present(labels[support(geometry.outward, box)])
        if len(values) > 1:
            # A class that wins nowhere nearby hardly ever wins between voxels.
            heads = [head for head, value in enumerate(compression.labels.values) if every_head or value in values]
            found = table.take(scores.resampled_labels(heads, geometry.outward, box))
            np.copyto(target[box], found, where=found > 0)
        elif table[values[0]]:
            target[box] = values[0]

    thread_map(fill, chunks(target.shape, scores.chunk))


def label_counts(labels: LabelMap) -> NDArray[np.intp]:
    """Return the voxels of every value that a label map's type can hold, leaving the background at zero."""
    size = np.iinfo(labels.dtype).max + 1
    return sum((np.bincount(plane[plane > 0], minlength=size) for plane in labels), np.zeros(size, np.intp))


def organ_volumes_ml(labels: sitk.Image, organs: Organs) -> dict[str, float]:
    """Return the volume of each organ in a label map."""
    counts, voxel_ml = label_counts(sitk.GetArrayViewFromImage(labels)), Grid.of(labels).voxel_ml
    return {name: round(float(counts[list(values)].sum() * voxel_ml), 2) for name, values in organs.items()}


def export_probabilities(scores: Scores, geometry: Geometry) -> Floats:
    """Return each head's probability on the scan's grid, as (head, z, y, x)."""
    labels = scores.compression.labels
    result = np.zeros((len(labels.values), *geometry.grid.shape_zyx), np.float32)
    result[0] = not labels.has_regions
    targets = [geometry.view(plane) for plane in result]

    def fill(box: Box) -> None:
        values = resample(scores.read(support(geometry.outward, box), range(len(targets))), geometry.outward, box)
        for target, plane in zip(targets, scores.compression.probabilities(values), strict=True):
            target[box] = plane

    thread_map(fill, chunks(targets[0].shape, scores.chunk))
    return result
