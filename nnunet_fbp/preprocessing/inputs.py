"""The network's input: clipped, normalised and resampled, for training and prediction alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.floats import Floats
from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.model.configuration import Channel, Configuration
from nnunet_fbp.preprocessing.boxes import Box, chunks, whole
from nnunet_fbp.preprocessing.geometry import Geometry
from nnunet_fbp.preprocessing.resample import AxisMap, resample, resample_labels, support

_SLAB_PLANES = 16
_LEAST_STD = 1e-8


def network_input(
    channels: Sequence[sitk.Image], geometry: Geometry, configuration: Configuration, previous: sitk.Image | None = None
) -> Floats:
    """Return the channels on the network's grid, then a cascade's masks from its `previous` stage."""
    arrays = [geometry.view(sitk.GetArrayViewFromImage(channel)) for channel in channels]
    result = np.empty((configuration.input_count, *geometry.shape), np.float32)
    for target, array, channel in zip(result, arrays, configuration.channels, strict=False):
        if channel.masked and channel.scheme == "ZScoreNormalization":
            array, channel = _z_scored_in_mask(array, arrays), replace(channel, scheme="NoNormalization")
        _resample_channel(array, channel, geometry, target, configuration.zooms)
    if previous is not None:
        result[len(arrays) :] = previous_stage_masks(previous, geometry, configuration)
    return result


def previous_stage_masks(previous: sitk.Image, geometry: Geometry, configuration: Configuration) -> list[NDArray[Any]]:
    """Return a mask on the network's grid for each label of a cascade's previous stage."""
    labels = network_labels(previous, geometry)
    return [labels == value for value in configuration.previous_labels]


def _resample_channel(array: NDArray[Any], channel: Channel, geometry: Geometry, target: Floats, zooms: bool) -> None:
    low, high, offset, scale = map(float, _normalisation(array, channel))
    is_spline = any(axis.order > 1 for axis in geometry.inward)
    extremes = _spline_bounds(array, geometry.inward) if is_spline else np.array([low, high], np.float32)
    bounds = [np.broadcast_to(own.clip(low, high), geometry.shape) for own in extremes]

    def fill(box: Box) -> None:
        slab = array[support(geometry.inward, box)].astype(np.float32, order="C")
        slab = resample(slab if zooms else slab.clip(low, high, out=slab), geometry.inward, box)
        if zooms:  # TotalSegmentator cuts the fractions off. Whole numbers must survive the rounding of float32.
            np.trunc(slab * np.float32(1 + 1e-6), out=slab)
        slab.clip(bounds[0][box], bounds[1][box], out=slab)
        slab -= offset
        np.divide(slab, max(scale, _LEAST_STD), out=target[box])

    thread_map(fill, chunks(geometry.shape, (_SLAB_PLANES, *geometry.shape[1:])))


def _spline_bounds(array: NDArray[Any], maps: Sequence[AxisMap]) -> list[Floats]:
    """Return the range to which nnU-Net cuts a spline's overshoot: each slice's if they are resampled one by one."""
    if (orders := [axis.order for axis in maps]).count(0) != 1:
        return [np.array(extreme, np.float32) for extreme in (array.min(), array.max())]
    planes = tuple(np.flatnonzero(orders).tolist())
    across = [AxisMap(1, 1) if axis.order else axis for axis in maps]
    box = whole([axis.size_out for axis in across])
    extremes = (find(planes, keepdims=True).astype(np.float32) for find in (array.min, array.max))
    return [resample(own[support(across, box)], across, box) for own in extremes]


def network_labels(labels: sitk.Image, geometry: Geometry) -> NDArray[np.integer]:
    """Return a label map on the network's grid."""
    maps = [replace(axis, order=min(axis.order, 1)) for axis in geometry.inward]
    return resample_labels(geometry.view(sitk.GetArrayViewFromImage(labels)), maps)


def _normalisation(array: NDArray[Any], channel: Channel) -> tuple[float, float, float, float]:
    """Return the bounds to clip to, and the offset and scale to take out after that."""
    if channel.is_ct:
        low, high, mean, std = (
            channel.statistics[key] for key in ("percentile_00_5", "percentile_99_5", "mean", "std")
        )
        return low, high, mean, std
    low, high = float(array.min()), float(array.max())
    match channel.scheme:
        case "ZScoreNormalization":
            mean = float(array.mean(dtype=np.float64))
            return low, high, mean, float(np.mean([np.square(plane - mean).mean() for plane in array])) ** 0.5
        case "RescaleTo01Normalization":
            return low, high, low, high - low
        case "NoNormalization":
            return low, high, 0, 1
    raise FBPError(f"The plans normalise with {channel.scheme}, which is not supported.")


def _z_scored_in_mask(array: NDArray[Any], arrays: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
    from nnunetv2.preprocessing.cropping.cropping import create_nonzero_mask

    mask, result = create_nonzero_mask(np.stack(arrays)), array.astype(np.float32)
    inside = result[mask]
    result[mask] = (inside - inside.mean()) / max(inside.std(), _LEAST_STD)
    return result
