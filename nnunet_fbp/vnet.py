"""V-Net (Milletari et al. 2016), built from nnU-Net's plans. Batch norm is added after each convolution."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

Sizes = Sequence[int]


def _normed(convolution: nn.Conv3d | nn.ConvTranspose3d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm3d(convolution.out_channels), nn.PReLU(convolution.out_channels))


def _convolutions(inputs: int, outputs: int, kernel: Sizes, count: int) -> nn.Sequential:
    z, y, x = kernel
    padding = z // 2, y // 2, x // 2
    layers = (nn.Conv3d(outputs if i else inputs, outputs, (z, y, x), 1, padding, bias=False) for i in range(count))
    return nn.Sequential(*map(_normed, layers))


def _resizing(kind: type[nn.Conv3d | nn.ConvTranspose3d], inputs: int, outputs: int, stride: Sizes) -> nn.Sequential:
    z, y, x = stride
    return _normed(kind(inputs, outputs, (z, y, x), (z, y, x), bias=False))


class _Decoder(nn.Module):
    """nnU-Net's trainer expects this part, its switch and its heads under these names."""

    def __init__(
        self, features: Sizes, kernels: Sequence[Sizes], strides: Sequence[Sizes], depths: Sizes, classes: int
    ) -> None:
        super().__init__()
        levels = range(len(features) - 2, -1, -1)
        self.deep_supervision = False
        self.ups = nn.ModuleList(
            _resizing(nn.ConvTranspose3d, features[i + 1], features[i], strides[i + 1]) for i in levels
        )
        self.stages = nn.ModuleList(_convolutions(2 * features[i], features[i], kernels[i], depths[i]) for i in levels)
        self.seg_layers = nn.ModuleList(nn.Conv3d(features[i], classes, 1) for i in levels)

    def forward(self, skips: list[Tensor]) -> Tensor | list[Tensor]:
        values, levels = skips[-1], []
        for up, stage, skip in zip(self.ups, self.stages, skips[-2::-1], strict=True):
            values = up(values)
            values = values + stage(torch.cat([values, skip], 1))
            levels.append(values)
        if self.deep_supervision:
            return [head(level) for head, level in zip(self.seg_layers, levels, strict=True)][::-1]
        logits: Tensor = self.seg_layers[-1](values)
        return logits


class VNet(nn.Module):
    """Residual stages of large kernels with PReLU, joined by strided convolutions."""

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        *,
        features_per_stage: Sizes,
        kernel_sizes: Sequence[Sizes],
        strides: Sequence[Sizes],
        n_conv_per_stage: Sizes,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        features = features_per_stage
        self.stages = nn.ModuleList(
            _convolutions(width if i else input_channels, width, kernel, depth)
            for i, (width, kernel, depth) in enumerate(zip(features, kernel_sizes, n_conv_per_stage, strict=True))
        )
        self.downs = nn.ModuleList(
            _resizing(nn.Conv3d, *sizes) for sizes in zip(features, features[1:], strides[1:], strict=False)
        )
        self.decoder = _Decoder(features, kernel_sizes, strides, n_conv_per_stage, num_classes)
        self.decoder.deep_supervision = deep_supervision

    def forward(self, patches: Tensor) -> Tensor | list[Tensor]:
        """Return the logits, or with deep supervision those of each level, finest first."""
        skips = [self.stages[0](patches) + patches[:, :1]]
        for down, stage in zip(self.downs, list(self.stages)[1:], strict=True):
            values = down(skips[-1])
            skips.append(values + stage(values))
        logits: Tensor | list[Tensor] = self.decoder(skips)
        return logits
