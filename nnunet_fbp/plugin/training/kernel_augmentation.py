"""Kernel augmentation: each patch as a random other kernel would have shown it."""

from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform, ImageOnlyTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform

from nnunet_fbp._support.files import Json
from nnunet_fbp.adaptation.training import AUGMENTED_SIGMA_MM
from nnunet_fbp.kernel.filtering import KernelFilter
from nnunet_fbp.model.configuration import Configuration

_SHARE = 0.5  # of the patches, so that the network still sees its own site's kernel
_MOST_NOISE_HU = 40.0  # at the sharpest filter


class KernelTransform(ImageOnlyTransform):
    """Smooths or sharpens the CT channels of a 3-D patch in the axial plane.

    A sharp kernel's noise lies above the network's Nyquist frequency, and resampling folds it down as
    white noise. No filter of the resampled patch can bring that back, so it is added.
    """

    def __init__(self, configuration: Configuration) -> None:
        super().__init__()
        self.axis = configuration.slice_axis
        self.pixel_mm = tuple(np.delete(configuration.spacing_mm, self.axis))
        self.hu_per_unit = {n: configuration.channels[n].statistics["std"] for n in configuration.ct_channels}

    def get_parameters(self, **data: Any) -> Json:
        """Draw the filter's σ, or zero."""
        return {"sigma_mm": np.random.uniform(*AUGMENTED_SIGMA_MM) * (np.random.random() < _SHARE)}

    def _apply_to_image(self, img: torch.Tensor, **params: Any) -> torch.Tensor:
        if sigma_mm := params["sigma_mm"]:
            slices = img.movedim(self.axis + 1, 1)
            size = tuple(slices.shape[-2:])
            gain = torch.from_numpy(KernelFilter.gaussian(sigma_mm).on_grid(size, self.pixel_mm)).to(img.device)
            noise_hu = _MOST_NOISE_HU * max(0, sigma_mm / AUGMENTED_SIGMA_MM[0]) * np.random.uniform(0.5, 1.5)
            for channel, hu_per_unit in self.hu_per_unit.items():
                slices[channel] = torch.fft.irfft2(torch.fft.rfft2(slices[channel]) * gain, size)
                slices[channel] += torch.randn_like(slices[channel]) * noise_hu / hu_per_unit
        return img


def with_kernel_transform(stock: list[BasicTransform], configuration: Configuration) -> list[BasicTransform]:
    """Add `KernelTransform` once the patch is cut and 3-D again: dummy 2-D augmentation makes channels of slices."""
    last = max(
        i for i, transform in enumerate(stock) if isinstance(transform, SpatialTransform | Convert2DTo3DTransform)
    )
    return [*stock[: last + 1], KernelTransform(configuration), *stock[last + 1 :]]
