"""What this computer offers to torch."""

import torch

from nnunet_fbp._support.errors import FBPError


def choose_device(name: str | None = None) -> torch.device:
    """Return the named device, or by default a CUDA GPU if there is one and else the CPU."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cpu" and not torch.get_device_module(device).is_available():
        raise FBPError(f"There is no {device.type} device here. Leave -device out to use the CPU.")
    return device


def has_bf16(device: torch.device) -> bool:
    """Tell whether the device computes in bfloat16 itself. Emulating it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # oneDNN's own answer includes emulation, but also heeds a limit set by ONEDNN_MAX_CPU_ISA.
    is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return bool(is_native and torch.ops.mkldnn._is_mkldnn_bf16_supported())
