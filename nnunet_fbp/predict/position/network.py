"""The small network that tells how a trunk lies. scripts/build_position.py trains it."""

from itertools import pairwise

from torch import nn

_WIDTHS = 16, 32, 48, 64


def position_network(inputs: int, outputs: int) -> nn.Sequential:
    """Return an untrained network from windows to one row of outputs for each."""

    def block(before: int, after: int, kernel: int, stride: int) -> list[nn.Module]:
        return [nn.Conv3d(before, after, kernel, stride, 1, bias=False), nn.BatchNorm3d(after), nn.ReLU()]

    layers = block(inputs, _WIDTHS[0], 4, 2)
    for before, after in pairwise(_WIDTHS):
        layers += block(before, after, 3, 2 if after < _WIDTHS[-1] else 1) + block(after, after, 3, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(_WIDTHS[-1], outputs))
