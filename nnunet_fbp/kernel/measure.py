"""Measuring one scan's kernel, or saying why it does not show."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import model_validator
from scipy import fft, ndimage

from nnunet_fbp._support.files import Schema, optional
from nnunet_fbp.kernel.edge import Contrast, Edge, measure_edges
from nnunet_fbp.kernel.patches import Medium, Patches, find_patches, patch_side
from nnunet_fbp.kernel.spectrum import LEAST_POINTS, Spectrum, measure_spectrum
from nnunet_fbp.kernel.stack import Stack

COARSEST_PIXEL_MM = 1.4  # A 700 mm field of view, the widest made, has pixels of 1.37 mm.
_LEAST_PATCHES, _MOST_PATCHES = 12, 1000  # Fewer give no usable spectrum, and more only take longer.
_STEEPEST_FALL = 1.0  # of the log amplitude from 0.1 to 0.3 cycles/mm; twice the softest kernel seen
# Interpolation leaves a ripple this far above the median frequency's, and this deep. Anatomy does not.
_RIPPLE_PROMINENCE, _RIPPLE_DEPTH = 12.0, 0.035


class Kernel(Schema):
    """What scans show of their kernel.

    Attributes:
        spectrum: The noise in `medium`, which is air if there is any.
        tissue: The noise in flat tissue, if that is not the `medium`.
        skin: The sharpness of the skin. Version 1 has `edge` in its place, and nothing else below.
        lung: The sharpness of the edges of lung and gas.
        pixel_mm: The pixels' size, which sets how noise is aliased.
        noise_hu: The standard deviation in the flattest tissue, which the dose sets as much as the kernel.
    """

    medium: Medium | None = None
    spectrum: Spectrum | None = None
    edge: Edge | None = None
    tissue: Spectrum | None = optional()
    skin: Contrast | None = optional()
    lung: Contrast | None = optional()
    pixel_mm: float | None = optional(ge=0.05, le=COARSEST_PIXEL_MM)
    noise_hu: float | None = optional(ge=0, le=2000)

    @model_validator(mode="after")
    def _check_evidence(self) -> Self:
        if (self.medium is None) != (self.spectrum is None) or not (
            self.spectrum or self.edge or self.skin or self.lung
        ):
            raise ValueError("a kernel needs a spectrum with its medium, or an edge")
        return self

    @property
    def source(self) -> str:
        """Where the kernel was measured, in words."""
        return self.medium or "edges"

    @property
    def spectra(self) -> dict[Medium, Spectrum]:
        """The noise in each medium that shows it."""
        first = {self.medium: self.spectrum} if self.medium and self.spectrum else {}
        return first | ({"tissue": self.tissue} if self.tissue else {})

    @property
    def edges(self) -> dict[str, Contrast]:
        """The sharpness of each kind of edge that is in view."""
        found = {"skin": self.skin or (self.edge and self.edge.contrast), "lung": self.lung}
        return {kind: contrast for kind, contrast in found.items() if contrast}

    @classmethod
    def of(
        cls,
        spectra: Mapping[Medium, Spectrum],
        edges: Mapping[str, Contrast],
        pixel_mm: float | None,
        noise_hu: float | None = None,
    ) -> Self:
        """Return the kernel that has these `spectra` and `edges`."""
        medium = min(spectra, default=None)
        tissue = spectra.get("tissue") if medium == "air" else None
        spectrum, size = medium and spectra[medium], pixel_mm and round(pixel_mm, 3)
        return cls(
            medium=medium,
            spectrum=spectrum,
            tissue=tissue,
            skin=edges.get("skin"),
            lung=edges.get("lung"),
            pixel_mm=size,
            noise_hu=noise_hu and round(noise_hu, 1),
        )


@dataclass(frozen=True)
class NoKernel:
    """Why a scan does not show its kernel."""

    reason: str


def measure_kernel(stack: Stack, *, air_voxels: int | None = None) -> Kernel | NoKernel:
    """Return the kernel from the noise in air and flat tissue and from edges, or the reason that none shows.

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
    # A patch is the difference between two slices.
    most_patches = _MOST_PATCHES if air_voxels is None else air_voxels // (2 * patch_side(stack) ** 2)
    media: tuple[Medium, ...] = "air", "tissue"
    patches = {medium: own for medium in media if (own := noise_patches(stack, medium, most_patches))}
    spectra = {medium: found for medium in patches if (found := measure_spectrum(patches[medium], stack.pixel_mm[0]))}
    edges = {kind: found for kind, found in zip(("skin", "lung"), measure_edges(stack), strict=True) if found}
    if not (spectra or edges):
        return NoKernel("the scan shows no noisy air, no flat tissue and no bare skin")
    kernel = Kernel.of(spectra, edges, stack.pixel_mm[0], patches["tissue"].noise_hu if "tissue" in patches else None)
    noise = kernel.spectrum.log_amplitude if kernel.spectrum else None
    if noise and noise[0] - noise[LEAST_POINTS - 1] > _STEEPEST_FALL:
        return NoKernel("the scan is smoother than any kernel makes it, so it was resampled or blurred")
    return kernel


def noise_patches(stack: Stack, medium: Medium, most_patches: int = _MOST_PATCHES) -> Patches | None:
    """Return a medium's patches of noise, if it has enough."""
    for subtract in (True, False):  # Copied slices cancel, and leave only the plain patches.
        patches = find_patches(stack, medium, most=most_patches, subtract=subtract)
        if len(patches.noise) >= np.clip(most_patches, 2, _LEAST_PATCHES):
            return patches
    return None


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
