"""Radial filters in the acquisition plane, in millimetres."""

from dataclasses import dataclass
from math import ceil
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.kernel.stack import Stack, padding, padding_with_rim, store_slice
from nnunet_fbp.kernel.undershoot.restoring import restore_undershoot

FILTER_FREQUENCIES = np.linspace(0, 1.5, 151)  # cycles/mm
_REGULARISATION = 0.005  # Sharpening then raises no frequency more than 7.6 times.
_MARGIN_MM = 6.0
_SLICES_PER_TASK = 16

Shape = Literal["gaussian", "radial"]


def gaussian_log_gain(variance_mm2: float, frequency: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the log of a Gaussian blur's gain at frequencies in cycles/mm."""
    return -2 * np.pi**2 * variance_mm2 * frequency**2


@dataclass(frozen=True, eq=False)
class KernelFilter:
    """The gain at each of `FILTER_FREQUENCIES`, and the nearest Gaussian's σ, negative when sharpening."""

    shape: Shape
    sigma_mm: float
    gain: NDArray[np.float64]
    offset_hu: float = 0.0  # Only a calibration has one, or a gain other than 1 at zero frequency.

    @classmethod
    def gaussian(cls, sigma_mm: float) -> Self:
        """Return the paper's blur (Huang et al. 2021, eq. 15), or for a negative σ its inverse."""
        blur = cls("gaussian", abs(sigma_mm), np.exp(gaussian_log_gain(sigma_mm**2, FILTER_FREQUENCIES)))
        return blur if sigma_mm >= 0 else blur.inverse()

    def inverse(self) -> Self:
        """Return (H + λ) / (H² + λ): 1 / H where the filter left signal, and 1 where it left none."""
        return type(self)(self.shape, -self.sigma_mm, (self.gain + _REGULARISATION) / (self.gain**2 + _REGULARISATION))

    def on_grid(self, shape: tuple[int, ...], pixel_mm: tuple[float, float]) -> NDArray[np.float32]:
        """Return the gain for the `rfft2` of an image."""
        radius = np.hypot(fft.fftfreq(shape[0], pixel_mm[0])[:, None], fft.rfftfreq(shape[1], pixel_mm[1]))
        return np.asarray(np.interp(radius, FILTER_FREQUENCIES, self.gain).astype(np.float32))


def apply_filter(stack: Stack, kernel_filter: KernelFilter, out: NDArray[Any]) -> None:
    """Filter each slice into `out`, rounding for an integer type. Padding is neither changed nor mixed in."""
    size = stack.slices.shape[1:]
    margins = [ceil(max(_MARGIN_MM, 4 * abs(kernel_filter.sigma_mm)) / mm) for mm in stack.pixel_mm]
    padded = tuple(fft.next_fast_len(n + 2 * m, real=True) for n, m in zip(size, margins, strict=True))
    widths = [(m, total - n - m) for n, m, total in zip(size, margins, padded, strict=True)]
    inner = tuple(slice(m, m + n) for n, m in zip(size, margins, strict=True))
    gain = kernel_filter.on_grid(padded, stack.pixel_mm)
    # Most scans have one field of view, so the costly search for the nearest real pixel is done once.
    fills: dict[bytes, NDArray[np.intp]] = {}

    def filter_slices(first: int) -> None:
        for number in range(first, min(first + _SLICES_PER_TASK, len(out))):
            source = np.ascontiguousarray(stack.slices[number])
            image, outside = source.astype(np.float32), padding(source)
            if outside.any() and not (avoided := padding_with_rim(source, outside)).all():
                key = np.packbits(avoided).tobytes()
                if (nearest := fills.get(key)) is None:
                    fills.clear()
                    nearest = fills[key] = _nearest_inside(avoided)
                image[outside] = image.take(nearest[outside])
            if kernel_filter.sigma_mm > 0:
                restore_undershoot(image, outside, stack.pixel_mm[0])
            spectrum = fft.rfft2(np.pad(image, widths, "symmetric"))
            spectrum *= gain
            image = fft.irfft2(spectrum, padded, overwrite_x=True)[inner]
            store_slice(image + np.float32(kernel_filter.offset_hu), out[number], source, outside)

    thread_map(filter_slices, range(0, len(out), _SLICES_PER_TASK))


def _nearest_inside(outside: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the flat index of the real pixel nearest to each pixel."""
    nearest = ndimage.distance_transform_edt(outside, return_distances=False, return_indices=True)
    return np.asarray(np.ravel_multi_index(tuple(nearest), outside.shape))
