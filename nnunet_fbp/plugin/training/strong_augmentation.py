"""Augmentation in HU: patches as another patient's contrast, another protocol and another coverage would show them.

All tensors are (batch, slice, row, column), and each patch of a batch gets its own random choices.
"""

from math import log, pi

import torch
from torch import Tensor
from torch.nn import functional

from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.plugin.training.patches import PADDING

_UNENHANCED_HU = 40.0  # of blood and most organs
_BONE_HU = 170.0, 210.0  # Outside the labels, bone takes over from contrast agent across this range.
_AIR_HU, _AERATED_BELOW_HU = -1000.0, -400.0
_FAT_HU = -200.0, -20.0
_FIELD_CELLS = 6


def augment(data: Tensor, labels: Tensor, configuration: Configuration) -> None:
    """Vary the CT channels of a batch in place, and its labels where the coverage is cut or fluid displaces a lung."""
    data, labels = data.movedim(configuration.slice_axis + 2, 2), labels.movedim(configuration.slice_axis + 1, 1)
    dice = _Dice(labels)
    unseen, heights = _beyond_field_of_view(dice) & dice.happens(0.1), dice.place(1)
    labels.masked_fill_((heights * dice.uniform(-1, 1).sign() > dice.uniform(0, 0.5)) & dice.happens(0.15), PADDING)
    for number in configuration.ct_channels:
        figures = configuration.channels[number].statistics
        hu = _patient(data[:, number] * figures["std"] + figures["mean"], labels, dice)
        hu = _protocol(_fluid(hu, labels, dice), dice).masked_fill_(unseen, _AIR_HU)
        hu.clamp_(figures["percentile_00_5"], figures["percentile_99_5"])
        data[:, number] = (hu - figures["mean"]) / figures["std"]
    data.masked_fill_((labels == PADDING)[:, None], 0)  # as prediction pads a scan that is shorter than a tile
    labels.masked_fill_(unseen & (labels > 0), 0)


class _Dice:
    """Random numbers with one value for each patch of a batch."""

    def __init__(self, batch: Tensor) -> None:
        self.shape, self.device = batch.shape, batch.device

    def uniform(self, low: float, high: float) -> Tensor:
        return torch.empty(self.shape[0], 1, 1, 1, device=self.device).uniform_(low, high)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(log(low), log(high)).exp_()

    def happens(self, chance: float) -> Tensor:
        return self.uniform(0, 1) < chance

    def field(self, cells: int = _FIELD_CELLS) -> Tensor:
        """Return smooth noise over each patch."""
        knots = torch.randn(self.shape[0], 1, cells, cells, cells, device=self.device)
        return functional.interpolate(knots, self.shape[1:], mode="trilinear")[:, 0]

    def place(self, axis: int) -> Tensor:
        """Return the place along an axis, from -0.5 to 0.5."""
        line = torch.linspace(-0.5, 0.5, self.shape[axis], device=self.device)
        return line.reshape(-1, *[1] * (3 - axis))


def _softened(values: Tensor, dims: tuple[int, ...], share: Tensor | float = 0.25) -> Tensor:
    """Return the values with `share` taken from each neighbour along some axes."""
    values = values.clone()
    for dim in dims:
        step = values.diff(dim=dim).mul_(share)
        values.narrow(dim, 0, step.shape[dim]).add_(step)
        values.narrow(dim, 1, step.shape[dim]).sub_(step)
    return values


def _patient(hu: Tensor, labels: Tensor, dice: _Dice) -> Tensor:
    """Vary the contrast agent, each organ's density, the lungs' air, and add lesions."""
    is_organ, smooth = labels > 0, _softened(hu, (1, 2, 3))
    aerated = is_organ & (hu < _AERATED_BELOW_HU)
    not_bone = ((_BONE_HU[1] - smooth) / (_BONE_HU[1] - _BONE_HU[0])).clamp_(0, 1).masked_fill_(is_organ, 1)
    agent = torch.where(dice.happens(0.2), dice.uniform(0, 0.15), dice.log_uniform(0.25, 1.8))
    hu = hu + (agent - 1) * dice.happens(0.6) * (hu - _UNENHANCED_HU).clamp_(min=0) * not_bone
    offsets = torch.randn(len(hu), 256, device=hu.device) * 18
    offsets[:, 0] *= 0.3
    own = offsets.gather(1, labels.flatten(1).clamp(min=0).long() % 256).view_as(hu)
    hu += _softened(own, (1, 2, 3)) * dice.happens(0.4)
    density = (dice.field() * dice.uniform(0, 0.7)).exp_() * dice.log_uniform(0.3, 2.2)
    hu = torch.where(aerated & dice.happens(0.5), ((hu - _AIR_HU) * density + _AIR_HU).clamp_(max=-250), hu)
    inside = _softened((is_organ & (smooth > _FAT_HU[1])).float(), (1, 2, 3)) ** 2
    lesions = ((dice.field(9) - dice.uniform(0.4, 1.1)) * 8).clamp_(0, 1) * inside * dice.happens(0.25)
    return hu + lesions * (dice.uniform(0, 110) - smooth).clamp_(-140, 60)


def _fluid(hu: Tensor, labels: Tensor, dice: _Dice) -> Tensor:
    """Turn some fat into ascites, and one side of what is aerated into an effusion, which is no organ."""
    water = dice.uniform(-5, 25)
    is_fat = (labels == 0) & (hu > _FAT_HU[0]) & (hu < _FAT_HU[1])
    hu = hu + (dice.field(3) * 4).clamp_(0, 1) * is_fat * dice.happens(0.1) * (water - hu)
    angle = dice.uniform(0, 2 * pi)
    depth = dice.place(2) * angle.sin() + dice.place(3) * angle.cos() + 0.05 * dice.field(4)
    is_lung = (labels > 0) & (_softened(hu, (1, 2, 3)) < _FAT_HU[0])
    effusion = is_lung & (depth > dice.uniform(0.05, 0.3)) & dice.happens(0.08)
    labels.masked_fill_(effusion, 0)
    share = torch.maximum(_softened(effusion.float(), (1, 2, 3)), effusion * 0.6)
    return hu + (share * 1.4).clamp_(max=1) * (water - hu).clamp_(min=0)


def _protocol(hu: Tensor, dice: _Dice) -> Tensor:
    """Vary the slices' thickness, the kernel and the dose."""
    hu = _softened(hu, (1,), dice.uniform(0.1, 0.33) * dice.happens(0.25))
    hu = _softened(hu, (2, 3), dice.uniform(-0.15, 0.2) * dice.happens(0.3))
    return hu + torch.randn_like(hu) * dice.log_uniform(5, 70) * dice.happens(0.7)


def _beyond_field_of_view(dice: _Dice) -> Tensor:
    """Return what lies outside a circle whose rim crosses the patch."""
    angle = dice.uniform(0, 2 * pi)
    distance = torch.hypot(dice.place(2) - 0.6 * angle.sin(), dice.place(3) - 0.6 * angle.cos())
    return distance > dice.uniform(0.75, 1.1)
