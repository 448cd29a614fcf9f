"""nnU-Net's decoder, rearranged to give the same output for less work.

Each stage upsamples, joins the result to a skip and convolves both. Nothing nonlinear lies between, so
the upsampling and its half of the convolution are one transposed convolution of the coarse features.
That takes 16 products for 29, and the two largest feature maps are never stored.
"""

from typing import Any

import torch
from torch import Tensor, nn

_WIDEST = 128  # features. In deeper stages the larger kernel costs more to load than it saves.


class MergedDecoder(nn.Module):
    """Takes the place of a UNetDecoder that has no deep supervision."""

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        self.stages, self.head, self.joins = decoder.stages, decoder.seg_layers[-1], nn.ModuleList()
        for upsample, stage in zip(decoder.transpconvs, decoder.stages, strict=True):
            layers = stage.convs[0].all_modules
            self.joins.append((_MergedJoin if upsample.out_channels <= _WIDEST else _Join)(upsample, layers[0]))
            layers[0] = nn.Identity()

    def forward(self, skips: list[Tensor]) -> Any:
        features = skips[-1]
        for join, stage, skip in zip(self.joins, self.stages, skips[-2::-1], strict=True):
            features = stage(join(features, skip))
        return self.head(features)


class _Join(nn.Module):
    def __init__(self, upsample: Any, convolve: Any) -> None:
        super().__init__()
        self.upsample, self.convolve = upsample, convolve

    def forward(self, coarse: Tensor, skip: Tensor) -> Any:
        return self.convolve(torch.cat([self.upsample(coarse), skip], 1))


class _MergedJoin(nn.Module):
    @torch.no_grad()
    def __init__(self, upsample: Any, convolve: Any) -> None:
        super().__init__()
        spread, (own, of_skip) = upsample.weight, convolve.weight.chunk(2, 1)
        # The convolution's padding hides part of the upsampling's bias at a tile's faces, as it does a channel of ones.
        self.has_bias = upsample.bias is not None
        if self.has_bias:
            spread = torch.cat([spread, upsample.bias.reshape(1, -1, *[1] * (own.ndim - 2)).expand_as(spread[:1])])
        correlate = nn.functional.conv3d if own.ndim == 5 else nn.functional.conv2d
        kernel = correlate(spread, own, padding=[size - 1 for size in convolve.kernel_size])
        self.upsample = type(upsample)(
            *kernel.shape[:2], kernel.shape[2:], upsample.stride, convolve.padding, bias=False
        )
        self.upsample.weight, convolve.weight = nn.Parameter(kernel), nn.Parameter(of_skip.contiguous())
        self.convolve = convolve

    def forward(self, coarse: Tensor, skip: Tensor) -> Any:
        if self.has_bias:
            coarse = torch.cat([coarse, torch.ones_like(coarse[:, :1])], 1)
        return self.upsample(coarse) + self.convolve(skip)
