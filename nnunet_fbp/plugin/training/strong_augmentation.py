"""Augmentation in HU: a patch as another patient's contrast, another protocol and another coverage would show it."""

from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTansform
from torch import Tensor
from torch.nn import functional

from nnunet_fbp.model.configuration import Configuration

_UNENHANCED_HU = 40.0  # of blood and most organs
_BONE_HU = 170.0, 210.0  # Outside the labels, bone takes over from contrast agent across this range.
_AIR_HU = -1000.0
_AERATED_BELOW_HU = -400.0
_FIELD_CELLS = 6
_MOST_TURN = np.radians(15)
_PADDING = -1  # nnU-Net's label beyond a scan's edge


class HounsfieldTransform(BasicTransform):
    """Varies the CT channels of a 3-D patch. Unlike nnU-Net's, it keeps what HU mean."""

    def __init__(self, configuration: Configuration) -> None:
        super().__init__()
        self.axis = configuration.slice_axis
        self.statistics = {number: configuration.channels[number].statistics for number in configuration.ct_channels}

    def apply(self, data_dict: dict[str, Tensor], **params: Any) -> dict[str, Tensor]:
        """Change the image, and the labels where the coverage is cut."""
        image, labels = data_dict["image"].movedim(self.axis + 1, 1), data_dict["segmentation"][0].movedim(self.axis, 0)
        unseen = _beyond_field_of_view(labels.shape) if _happens(0.1) else torch.tensor(False)
        if _happens(0.15):
            cut = np.random.randint(1, len(labels) // 2)
            labels[slice(cut) if _happens(0.5) else slice(-cut, None)] = _PADDING
        for number, figures in self.statistics.items():
            hu = _protocol(_patient(image[number] * figures["std"] + figures["mean"], labels))
            hu = hu.masked_fill_(unseen, _AIR_HU).clamp_(figures["percentile_00_5"], figures["percentile_99_5"])
            image[number] = (hu - figures["mean"]) / figures["std"]
        image.masked_fill_(labels == _PADDING, 0)  # as prediction pads a scan that is shorter than a tile
        labels.masked_fill_(unseen, 0)
        return data_dict


def strong_transforms(stock: list[BasicTransform], configuration: Configuration) -> list[BasicTransform]:
    """Return nnU-Net's transforms with more changes of shape, and with ours in HU in place of those of intensity."""
    kept = [transform for transform in stock if not isinstance(transform, RandomTransform)]
    spatial = next(transform for transform in kept if isinstance(transform, SpatialTransform))
    spatial.p_rotation, spatial.rotation = 0.4, (-_MOST_TURN, _MOST_TURN)
    spatial.p_scaling, spatial.scaling, spatial.p_synchronize_scaling_across_axes = 0.5, (0.78, 1.28), 0.3
    last = next(i for i, transform in enumerate(kept) if isinstance(transform, RemoveLabelTansform))
    return [*kept[:last], HounsfieldTransform(configuration), *kept[last:]]


def _happens(chance: float) -> bool:
    return bool(np.random.random() < chance)


def _log_uniform(low: float, high: float) -> float:
    return float(np.exp(np.random.uniform(np.log(low), np.log(high))))


def _smooth_field(shape: torch.Size) -> Tensor:
    return functional.interpolate(torch.randn(1, 1, *[_FIELD_CELLS] * 3), shape, mode="trilinear")[0, 0]


def _softened(values: Tensor, dims: tuple[int, ...], share: float = 0.25) -> Tensor:
    """Return the values with `share` taken from each neighbour along some axes."""
    for dim in dims:
        step = values.diff(dim=dim).mul_(share)
        values = values.clone()
        values.narrow(dim, 0, step.shape[dim]).add_(step)
        values.narrow(dim, 1, step.shape[dim]).sub_(step)
    return values


def _patient(hu: Tensor, labels: Tensor) -> Tensor:
    """Vary the contrast agent, each organ's density, the lungs' air, and add lesions."""
    is_organ = labels > 0
    if _happens(0.5):
        not_bone = ((_BONE_HU[1] - hu) / (_BONE_HU[1] - _BONE_HU[0])).clamp_(0, 1).masked_fill_(is_organ, 1)
        hu += (_log_uniform(0.1, 1.8) - 1) * (hu - _UNENHANCED_HU).clamp_(min=0) * not_bone
    if _happens(0.5):
        offsets = torch.randn(max(int(labels.max()), 0) + 1) * 20
        offsets[0] *= 0.3
        hu += _softened(offsets[labels.clamp(min=0).int()], (0, 1, 2))
    aerated = is_organ & (hu < _AERATED_BELOW_HU)
    if _happens(0.5):
        density = (_smooth_field(hu.shape) * np.random.uniform(0, 0.7)).exp_() * _log_uniform(0.3, 2.2)
        hu = torch.where(aerated, ((hu - _AIR_HU) * density + _AIR_HU).clamp_(max=-250), hu)
    if _happens(0.2):
        lesions = ((_smooth_field(hu.shape) - np.random.uniform(0.5, 1.2)) * 8).clamp_(0, 1) * (is_organ & ~aerated)
        hu += lesions * (np.random.uniform(0, 110) - _softened(hu, (0, 1, 2))).clamp_(-120, 50)
    return hu


def _protocol(hu: Tensor) -> Tensor:
    """Vary the slices' thickness and the dose."""
    if _happens(0.25):
        hu = _softened(hu, (0,), np.random.uniform(0.1, 0.33))
    if _happens(0.15):
        hu = _softened(hu, (1, 2), np.random.uniform(0.05, 0.25))
    if _happens(0.6):
        hu += torch.randn_like(hu) * _log_uniform(5, 70)
    return hu


def _beyond_field_of_view(shape: torch.Size) -> Tensor:
    """Return what lies outside a circle whose rim crosses the patch."""
    size, angle = max(shape[1:]), np.random.uniform(0, 2 * np.pi)
    distance, radius = size * 0.6, size * np.random.uniform(0.75, 1.1)
    y, x = (torch.arange(n) - n / 2 - distance * f(angle) for n, f in zip(shape[1:], (np.sin, np.cos), strict=True))
    return torch.hypot(y[:, None], x) > radius
