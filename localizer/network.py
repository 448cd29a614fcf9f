"""The triple-branch FCN: one presence curve for each organ along each axis."""

from math import log2

import numpy as np
import torch
from torch import nn

from localizer.backbones import build_backbone
from localizer.design import Design

_BRANCH_WIDTHS = 256, 128, 64, 32
_RARE_LOGIT = -4.0  # Most places hold no given organ.


def _along(axis: int, own: int, others: list[int]) -> tuple[int, int, int]:
    z, y, x = (own if i == axis else other for i, other in enumerate(others))
    return z, y, x


def _branch(design: Design, axis: int, width: int, organs: int) -> nn.Sequential:
    """Return layers that restore their own axis to the input's length.

    The paper's also shrink the two other axes to one voxel. Its two logits under a softmax are one here,
    their difference under a sigmoid.
    """
    layers = nn.Sequential()
    if design.collapse == "convolution":
        stages = round(log2(design.stride))
        # The cells to lose are shared out between the stages: 31 gives kernels of 9, 9, 9 and 8.
        losses = [
            [len(part) for part in np.array_split(range(n // design.stride - 1), stages)] for n in design.shape_zyx
        ]
        for stage, published in enumerate(_BRANCH_WIDTHS[-stages:]):
            after, double = design.channels(published), _along(axis, 2, [1] * 3)
            layers.extend(
                [nn.ConvTranspose3d(width, after, double, double), nn.BatchNorm3d(after), nn.ReLU(inplace=True)]
            )
            kernel = _along(axis, 1, [loss[stage] + 1 for loss in losses])
            layers.extend([nn.Conv3d(after, after, kernel), nn.BatchNorm3d(after), nn.ReLU(inplace=True)])
            width = after
        last: nn.Conv3d | nn.ConvTranspose3d = nn.Conv3d(width, organs, 1)
    else:
        spread = _along(axis, design.stride, [1] * 3)
        layers.extend([nn.Conv3d(width, 2 * width, 1, bias=False), nn.BatchNorm3d(2 * width), nn.ReLU(inplace=True)])
        last = nn.ConvTranspose3d(2 * width, organs, spread, spread)
    assert last.bias is not None
    nn.init.constant_(last.bias, _RARE_LOGIT)
    return layers.append(last)


class TripleBranch(nn.Module):
    """Takes (batch, channel, z, y, x) to logits of (batch, organ, z + y + x): the three curves end to end."""

    def __init__(self, design: Design, organs: int) -> None:
        super().__init__()
        built = [build_backbone(design) for _ in range(1 if design.shared else 3)]
        self.backbones = nn.ModuleList(backbone for backbone, _ in built)
        self.branches = nn.ModuleList(_branch(design, axis, built[0][1], organs) for axis in range(3))

    def maps(self, batch: torch.Tensor) -> list[torch.Tensor]:
        """Return each branch's logits, before the maximum over what is left of the two other axes."""
        features = [backbone(batch) for backbone in self.backbones]
        return [branch(features[axis % len(features)]) for axis, branch in enumerate(self.branches)]

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.cat(curves(self.maps(batch)), -1)


def curves(maps: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return each branch's logits along its own axis."""
    return [logits.amax([2 + other for other in range(3) if other != axis]) for axis, logits in enumerate(maps)]
