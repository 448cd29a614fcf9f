"""A parallel-beam scanner: projection, photon noise and filtered back-projection."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import fft, sparse

from nnunet_fbp._support.floats import Floats
from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.kernel.windows import WINDOWS

_WATER_PER_MM = 0.019
_PIXELS_PER_TASK = 512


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
    """Line integrals of attenuation, as (view, detector, slice)."""

    values: Floats
    pixel_mm: float


def _directions(size: int) -> Floats:
    """Return the (sine, cosine) of each view."""
    angles = np.linspace(0, np.pi, size * 3 // 2, endpoint=False)
    return np.column_stack([np.sin(angles), np.cos(angles)]).astype(np.float32)


def _inside(size: int) -> NDArray[np.bool_]:
    y, x = np.ogrid[:size, :size]
    return np.asarray(np.hypot(y - size // 2, x - size // 2) <= size // 2)


def _framed(lines: Floats) -> Floats:
    """Return (line, sample, slice) values with the zeros that `_sums` reads beyond each line's ends."""
    return np.ascontiguousarray(np.pad(lines, ((0, 0), (1, 2), (0, 0))))


def _sums(framed: Floats, positions: Floats) -> Floats:
    """Return, for each row of `positions`, the sum of every line's value at its position from the centre.

    The geometry is one sparse matrix that serves all slices, which is far faster than turning each image.
    """
    count, length, _ = framed.shape
    at = (positions + ((length - 3) // 2 + 1)).clip(0, length - 2)
    index = at.astype(np.int32)
    share = (at - index).astype(np.float32)
    index += np.arange(count, dtype=np.int32) * length
    rows = np.arange(len(at) + 1, dtype=np.int32) * 2 * count
    parts = np.stack([1 - share, share], -1).ravel(), np.stack([index, index + 1], -1).ravel(), rows
    return np.asarray(sparse.csr_array(parts, (len(at), count * length)) @ framed.reshape(count * length, -1))


def project(hu_zyx: NDArray[np.floating], pixel_mm: float) -> Sinograms:
    """Return the noiseless projections of square slices (Joseph 1982). What is outside the field of view is dropped."""
    size = hu_zyx.shape[-1]
    attenuation = (_inside(size) * np.maximum(hu_zyx / 1000 + 1, 0) * _WATER_PER_MM * pixel_mm).astype(np.float32)
    rows, columns = _framed(attenuation.transpose(1, 2, 0)), _framed(attenuation.transpose(2, 1, 0))
    offsets = np.arange(size, dtype=np.float32) - size // 2

    def view(direction: Floats) -> Floats:
        lines, (across, along) = (rows, direction) if abs(direction[1]) > direction[0] else (columns, direction[::-1])
        return np.asarray(_sums(lines, (offsets[:, None] - offsets * across) / along) / abs(along))

    return Sinograms(np.array(thread_map(view, _directions(size))), pixel_mm)


def _ramp(length: int) -> NDArray[np.float64]:
    """Return the ramp of a band-limited detector. Sampling |f| itself would shift every HU."""
    distance = np.minimum(np.arange(length), np.arange(length, 0, -1))
    return np.asarray(fft.rfft(np.where(distance, -(distance % 2) / (np.pi * distance.clip(1)) ** 2, 0.25)).real)


def reconstruct(sinograms: Sinograms, protocol: Protocol, seed: int) -> NDArray[np.int16]:
    """Return a scan in whole HU. Two kernels with one seed and dose share their acquisition."""
    views, size, slices = sinograms.values.shape
    counts = np.random.default_rng(seed).poisson(protocol.photons * np.exp(-sinograms.values))
    noisy = np.log(protocol.photons / np.maximum(counts, 1)).astype(np.float32)
    share = fft.rfftfreq(2 * size, sinograms.pixel_mm) / (protocol.cutoff_per_mm or 0.5 / sinograms.pixel_mm)
    kernel = (_ramp(2 * size) * np.where(share <= 1, WINDOWS[protocol.kernel](share), 0)).astype(np.float32)
    lines = _framed(fft.irfft(fft.rfft(noisy, 2 * size, axis=1) * kernel[:, None], axis=1)[:, :size])
    pixels, directions = (np.argwhere(_inside(size)) - size // 2).astype(np.float32), _directions(size).T
    tasks = np.split(pixels, range(_PIXELS_PER_TASK, len(pixels), _PIXELS_PER_TASK))
    sums = np.concatenate(thread_map(lambda part: _sums(lines, part @ directions), tasks))
    hu = (sums * (np.pi / views / (_WATER_PER_MM * sinograms.pixel_mm)) - 1) * 1000
    scan = np.full((slices, size, size), protocol.padding_hu, np.int16)
    scan[:, _inside(size)] = np.rint(hu.T).clip(protocol.floor_hu, 3071)
    return scan
