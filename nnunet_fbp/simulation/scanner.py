"""A parallel-beam scanner: projection, photon noise and filtered back-projection."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from skimage.transform import iradon, radon

from nnunet_fbp.kernel.windows import WINDOWS
from nnunet_fbp.threads import thread_map

_WATER_PER_MM = 0.019


@dataclass(frozen=True)
class Protocol:
    """How a site scans. `photons` is the count in each unattenuated ray, so the dose."""

    kernel: str
    photons: float = 1e5
    cutoff_per_mm: float | None = None  # by default the pixels' Nyquist frequency
    floor_hu: int = -1024
    padding_hu: int = -1024


@dataclass(frozen=True)
class Sinograms:
    """Line integrals of attenuation, as (slice, detector, view)."""

    values: NDArray[np.float32]
    pixel_mm: float


def _angles(size: int) -> NDArray[np.float64]:
    return np.linspace(0, 180, size * 3 // 2, endpoint=False)


def _outside(size: int) -> NDArray[np.bool_]:
    y, x = np.ogrid[:size, :size]
    return np.asarray(np.hypot(y - size // 2, x - size // 2) > size // 2)


def project(hu_zyx: NDArray[np.floating], pixel_mm: float) -> Sinograms:
    """Return the noiseless projections of square slices. What lies outside the field of view is dropped."""
    size = hu_zyx.shape[-1]
    attenuation = np.where(_outside(size), 0, np.maximum(hu_zyx / 1000 + 1, 0) * _WATER_PER_MM * pixel_mm)
    views = thread_map(lambda image: radon(image.astype(np.float32), _angles(size)), attenuation)
    return Sinograms(np.array(views, np.float32), pixel_mm)


def reconstruct(sinograms: Sinograms, protocol: Protocol, seed: int) -> NDArray[np.int16]:
    """Return a scan in whole HU. Two kernels with one seed and dose share their acquisition."""
    size = sinograms.values.shape[1]
    counts = np.random.default_rng(seed).poisson(protocol.photons * np.exp(-sinograms.values))
    noisy = np.log(protocol.photons / np.maximum(counts, 1)).astype(np.float32)
    share = fft.rfftfreq(2 * size, sinograms.pixel_mm) / (protocol.cutoff_per_mm or 0.5 / sinograms.pixel_mm)
    window = np.where(share <= 1, WINDOWS[protocol.kernel](share), 0).astype(np.float32)[:, None]

    def back_project(views: NDArray[np.float32]) -> NDArray[np.float32]:
        windowed = fft.irfft(fft.rfft(views, 2 * size, axis=0) * window, axis=0)[:size]
        return np.asarray(iradon(windowed, _angles(size), filter_name="ramp"))

    hu = (np.array(thread_map(back_project, noisy)) / (_WATER_PER_MM * sinograms.pixel_mm) - 1) * 1000
    return np.where(_outside(size), protocol.padding_hu, np.rint(hu).clip(protocol.floor_hu, 3071)).astype(np.int16)
