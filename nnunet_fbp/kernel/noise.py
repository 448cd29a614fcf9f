"""Taking a scan's noise to another level."""

from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.kernel.filtering import KernelFilter, apply_filter, gaussian_log_gain
from nnunet_fbp.kernel.measure import noise_patches
from nnunet_fbp.kernel.spectrum import FREQUENCIES, measure_spectrum
from nnunet_fbp.kernel.stack import Stack, padding, store_slice

_SIGMAS_MM = np.linspace(0, 1.5, 31)  # A wider blur would cost more than noise does.


def match_noise(stack: Stack, wanted_hu: float, out: NDArray[Any]) -> None:
    """Put the slices into `out` with this standard deviation in flat tissue, as far as it shows there.

    A quiet scan gets noise with its own spectrum, seeded by each slice. A noisy one gets a Gaussian blur.
    """
    patches = noise_patches(stack, "tissue")
    if not (patches and (spectrum := measure_spectrum(patches, stack.pixel_mm[0]))):
        out[:] = stack.slices
        return
    shape = stack.slices.shape[1:]
    f = np.hypot(fft.fftfreq(shape[0], stack.pixel_mm[0])[:, None], fft.rfftfreq(shape[1], stack.pixel_mm[1]))
    known = FREQUENCIES[: len(spectrum.error)]
    # Below the first ring the ramp alone shapes noise, and beyond the last the kernel ends.
    amplitude = np.exp(np.interp(f, known, spectrum.log_amplitude) - 8 * np.maximum(f - known[-1], 0))
    amplitude *= np.sqrt(np.minimum(f / known[0], 1))
    amplitude /= np.sqrt(np.mean(amplitude**2))
    if patches.noise_hu > wanted_hu:
        left = [np.mean(amplitude[::4] ** 2 * np.exp(2 * gaussian_log_gain(mm**2, f[::4]))) for mm in _SIGMAS_MM]
        sigma_mm = np.interp(-wanted_hu, -patches.noise_hu * np.sqrt(left), _SIGMAS_MM)
        apply_filter(stack, KernelFilter.gaussian(float(sigma_mm)), out)
        return
    gain = (amplitude * np.sqrt(wanted_hu**2 - patches.noise_hu**2)).astype(np.float32)

    def add(number: int) -> None:
        source = np.ascontiguousarray(stack.slices[number])
        white = np.random.default_rng([number, crc32(source.astype(np.float32).data)]).standard_normal(
            shape, np.float32
        )
        store_slice(source + fft.irfft2(fft.rfft2(white) * gain, shape), out[number], source, padding(source))

    thread_map(add, range(len(out)))
