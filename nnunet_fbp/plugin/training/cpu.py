"""Changes to a network that speed its training on a CPU, and leave its weights and their names alone."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn


def compute_in_bf16(network: nn.Module) -> None:
    """Run the network, but not the loss, in bfloat16. nnU-Net uses mixed precision on GPUs only."""
    forward = network.forward

    def forward_in_bf16(patches: Tensor) -> Tensor | list[Tensor]:
        with torch.autocast("cpu", torch.bfloat16):
            output = forward(patches)
        levels = output if isinstance(output, list) else [output]
        levels = [level.to(torch.float32, memory_format=torch.contiguous_format) for level in levels]
        return levels if isinstance(output, list) else levels[0]

    def convolve(layer: nn.Conv3d, features: Tensor) -> Tensor:
        # In bfloat16, oneDNN gives wrong weight gradients, even NaN, for a feature map smaller than the kernel.
        is_small = any(size < side for size, side in zip(features.shape[2:], layer.kernel_size, strict=True))
        with torch.autocast("cpu", enabled=False) if is_small else nullcontext():
            return nn.Conv3d.forward(layer, features.float() if is_small else features)

    vars(network)["forward"] = forward_in_bf16
    for module in network.modules():
        if type(module) is nn.Conv3d:
            vars(module)["forward"] = partial(convolve, module)


def keep_channels_last(network: nn.Module) -> None:
    """Compute a stock network's instance norms as each patch's batch norm, which is equal and six times as fast."""

    def forward(norm: nn.InstanceNorm3d, patches: Tensor) -> Tensor:
        normalise = partial(nn.functional.batch_norm, weight=norm.weight, bias=norm.bias, training=True, eps=norm.eps)
        return torch.cat([normalise(patch, None, None) for patch in patches.split(1)])

    for module in network.modules():
        if isinstance(module, nn.InstanceNorm3d) and not module.track_running_stats:
            vars(module)["forward"] = partial(forward, module)
