"""Measuring one scan's kernel, or saying why it does not show."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import model_validator
from scipy import fft, ndimage

from nnunet_fbp._support.files import Schema
from nnunet_fbp.kernel.edge import Edge, measure_edge
from nnunet_fbp.kernel.patches import Medium, find_patches, patch_side
from nnunet_fbp.kernel.spectrum import FREQUENCIES, LEAST_POINTS, Spectrum, measure_spectrum
from nnunet_fbp.kernel.stack import Stack

COARSEST_PIXEL_MM = 1.4  # A 700 mm field of view, the widest made, has pixels of 1.37 mm.
_LEAST_PATCHES, _MOST_PATCHES = 12, 1000  # Fewer give no usable spectrum, and more only take longer.
_MUCH_CLIPPING = 0.05  # of the air's pixels. From here on, tissue must steady the spectrum's low end.
_TISSUE_TEXTURE = 0.01  # Over frequency, the log amplitude that anatomy may add to the flattest tissue.
_STEEPEST_FALL = 1.0  # of the log amplitude from 0.1 to 0.3 cycles/mm; twice the softest kernel seen
# Interpolation leaves a ripple this far above the median frequency's, and this deep. Anatomy does not.
_RIPPLE_PROMINENCE, _RIPPLE_DEPTH = 12.0, 0.035


class Kernel(Schema):
    """What scans show of their kernel: the noise in one medium, the skin's edge, or both."""

    medium: Medium | None = None
    spectrum: Spectrum | None = None
    edge: Edge | None = None

    @model_validator(mode="after")
    def _check_evidence(self) -> Self:
        if (self.medium is None) != (self.spectrum is None) or not (self.spectrum or self.edge):
            raise ValueError("a kernel needs a spectrum with its medium, or an edge")
        return self

    @property
    def source(self) -> str:
        """Where the kernel was measured, in words."""
        return self.medium or "the skin's edge"


@dataclass(frozen=True)
class NoKernel:
    """Why a scan does not show its kernel."""

    reason: str


def measure_kernel(stack: Stack, *, air_voxels: int | None = None) -> Kernel | NoKernel:
    """Return the kernel from air, else from flat tissue, else from the skin; or the reason that none shows.

    `air_voxels` limits how much noise is looked at.
    """
    if not stack.has_square_pixels:
        return NoKernel("no plane has square pixels, so the scan was resampled or reformatted")
    if stack.pixel_mm[0] > COARSEST_PIXEL_MM:
        return NoKernel(f"pixels coarser than {COARSEST_PIXEL_MM} mm cannot show a kernel")
    if min(stack.slices.shape[1:]) < 32:
        return NoKernel("the slices are too small to show a kernel")
    if _was_interpolated(stack):
        return NoKernel("the scan was resampled after reconstruction, which hides its kernel")
    edge = measure_edge(stack)
    # A patch is the difference between two slices.
    most_patches = _MOST_PATCHES if air_voxels is None else air_voxels // (2 * patch_side(stack) ** 2)
    medium: Medium = "air"
    spectrum, clipped_share = _spectrum_of(stack, "air", most_patches)
    if spectrum is None or clipped_share > _MUCH_CLIPPING:
        tissue, _ = _spectrum_of(stack, "tissue", most_patches)
        if spectrum is None:
            medium, spectrum = "tissue", tissue
        elif tissue:
            spectrum = _mended(spectrum, tissue)
    if spectrum is None:
        return Kernel(edge=edge) if edge else NoKernel("the scan shows no noisy air, no flat tissue and no bare skin")
    if spectrum.log_amplitude[0] - spectrum.log_amplitude[LEAST_POINTS - 1] > _STEEPEST_FALL:
        return NoKernel("the scan is smoother than any kernel makes it, so it was resampled or blurred")
    return Kernel(medium=medium, spectrum=spectrum, edge=edge)


def _spectrum_of(stack: Stack, medium: Medium, most_patches: int) -> tuple[Spectrum | None, float]:
    """Return a medium's spectrum and the share of its pixels that were clipped."""
    for subtract in (True, False):  # Copied slices cancel, and leave only the plain patches.
        patches = find_patches(stack, medium, most=most_patches, subtract=subtract)
        if len(patches.noise) >= np.clip(most_patches, 2, _LEAST_PATCHES):
            return measure_spectrum(patches, stack.pixel_mm[0]), float(patches.clipped_share.mean())
    return None, 0.0


def _mended(air: Spectrum, tissue: Spectrum) -> Spectrum:
    """Return the air's spectrum with its low end, which clipping makes unsure, averaged with the tissue's.

    Air is clipped when the noise is strong, and that is when it stands out most from the anatomy.
    """
    low = slice(LEAST_POINTS)
    values, error = np.array(air.log_amplitude), np.array(air.error)
    difference = tissue.log_amplitude[low] - values[low]
    tissue_variance = np.square(tissue.error[low]) + (_TISSUE_TEXTURE / FREQUENCIES[low]) ** 2
    weight = error[low] ** 2 / (error[low] ** 2 + tissue_variance)
    values[low] += weight * (difference - difference[-1])
    error[low] *= np.sqrt(1 - weight)
    return Spectrum.of(values, error, air.patches)


def _was_interpolated(stack: Stack) -> bool:
    """Tell whether the roughness ripples along the rows and columns.

    An interpolated pixel is the smoother the nearer it falls to the middle between two old ones, and
    that distance repeats.
    """
    images = stack.slices[stack.spread(6)].astype(np.float32)
    for view in (images, images.swapaxes(1, 2)):
        roughness = np.abs(np.diff(view, 2))
        along = (roughness / (ndimage.uniform_filter1d(roughness, 9) + 0.5)).mean((0, 1))
        ripple = along - ndimage.uniform_filter1d(along, 15)
        amplitude = np.abs(fft.rfft(ripple * np.hanning(len(ripple)), 4 * len(ripple))) * 4 / len(ripple)
        if amplitude.max() <= max(_RIPPLE_PROMINENCE * np.median(amplitude), _RIPPLE_DEPTH * along.mean()):
            return False
    return True
