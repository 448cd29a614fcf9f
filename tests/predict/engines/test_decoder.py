import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from torch import nn

from nnunet_fbp.predict.engines.decoder import MergedDecoder


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("kernels", "strides"),
    [
        ([[3, 3, 3]] * 3, [[1, 1, 1], [2, 2, 2], [2, 2, 2]]),
        ([[1, 3, 3], [3, 5, 3], [3, 3, 3]], [[1, 1, 1], [1, 2, 2], [2, 2, 1]]),
        ([[3, 3]] * 3, [[1, 1], [2, 2], [2, 2]]),
    ],
)
def test_the_merged_decoder_gives_the_same_logits_up_to_the_faces(kernels, strides, bias):
    torch.manual_seed(0)
    size = len(kernels[0])
    convolution = getattr(nn, f"Conv{size}d")
    network = PlainConvUNet(2, 3, [4, 130, 6], convolution, kernels, strides, 2, 3, 2, bias, nonlin=nn.LeakyReLU)
    tile = torch.randn(1, 2, *[8, 12, 16][:size])
    expected = network(tile)
    network.decoder = MergedDecoder(network.decoder)
    torch.testing.assert_close(network(tile), expected, atol=1e-5, rtol=0)
