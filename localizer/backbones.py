"""3-D AlexNet, VGG-16 and ResNet-34, each pooling only until it reaches the design's stride."""

from math import log2

import torch
from torch import nn

from localizer.design import Design


class _Layers(nn.Sequential):
    """A stack that knows how many channels it has reached."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.width = design.input_shape[0]

    def convolve(self, width: int, kernel: int = 3, stride: int = 1) -> None:
        self.extend([*_normed(self.width, width, kernel, stride), nn.ReLU(inplace=True)])
        self.width = width


def _normed(before: int, after: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv3d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm3d(after))


class _Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(_normed(before, after, 3, stride), nn.ReLU(inplace=True), _normed(after, after, 3))
        self.shortcut = nn.Identity() if (before, stride) == (after, 1) else _normed(before, after, 1, stride)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.path(features) + self.shortcut(features))


def build_backbone(design: Design) -> tuple[nn.Module, int]:
    """Return the backbone and the number of its output channels."""
    layers, halvings = _Layers(design), round(log2(design.stride))
    match design.backbone:
        case "alexnet":
            first = design.stride // 4
            for width, kernel, stride in ((96, 2 * first + 3, first), (256, 5, 1)):
                layers.convolve(design.channels(width), kernel, stride)
                layers.append(nn.MaxPool3d(3, 2, 1))
            for width in (384, 384, 256):
                layers.convolve(design.channels(width))
        case "vgg16":
            for block, (width, count) in enumerate(((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))):
                for _ in range(count):
                    layers.convolve(design.channels(width))
                if block < halvings:
                    layers.append(nn.MaxPool3d(2))
        case "resnet34":
            layers.convolve(design.channels(64), 7, 2)
            layers.append(nn.MaxPool3d(3, 2, 1))
            for stage, (width, count) in enumerate(((64, 3), (128, 4), (256, 6), (512, 3))):
                for block in range(count):
                    stride = 2 if block == 0 and 1 <= stage <= halvings - 2 else 1
                    layers.append(_Residual(layers.width, design.channels(width), stride))
                    layers.width = design.channels(width)
    return layers, layers.width
