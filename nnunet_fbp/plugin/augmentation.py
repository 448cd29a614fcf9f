"""Kernel augmentation: each patch as a random other kernel would have shown it."""

from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import ImageOnlyTransform

from nnunet_fbp.files import Json
from nnunet_fbp.kernel.filtering import KernelFilter
from nnunet_fbp.plugin.treatment import AUGMENTED_SIGMA_MM

_SHARE = 0.5
_MOST_NOISE_HU = 40.0


class KernelTransform(ImageOnlyTransform):
    """Smooths or sharpens the CT channels of a (channel, z, y, x) patch in the axial plane.

    A sharp kernel's noise lies above the network's Nyquist frequency, and resampling folds it down as
    white noise. No filter of the resampled patch can bring that back, so it is added.
    """

    def __init__(self, pixel_mm: tuple[float, float], hu_per_unit: dict[int, float]) -> None:
        super().__init__()
        self.pixel_mm, self.hu_per_unit = pixel_mm, hu_per_unit

    def get_parameters(self, **data: Any) -> Json:
        """Draw the filter's σ, or zero."""
        return {"sigma_mm": np.random.uniform(*AUGMENTED_SIGMA_MM) * (np.random.random() < _SHARE)}

    def _apply_to_image(self, img: torch.Tensor, **params: Any) -> torch.Tensor:
        if sigma_mm := params["sigma_mm"]:
            size = tuple(img.shape[-2:])
            gain = torch.from_numpy(KernelFilter.gaussian(sigma_mm).on_grid(size, self.pixel_mm))
            noise_hu = _MOST_NOISE_HU * max(0, sigma_mm / AUGMENTED_SIGMA_MM[0]) * np.random.uniform(0.5, 1.5)
            for channel, hu_per_unit in self.hu_per_unit.items():
                img[channel] = torch.fft.irfft2(torch.fft.rfft2(img[channel]) * gain, size)
                img[channel] += torch.randn_like(img[channel]) * noise_hu / hu_per_unit
        return img
