"""The shape of the noise power spectrum, which the kernel sets and the dose does not.

Filtered back-projection gives NPS(f) = level · f · MTF(f)². Dose and slice thickness change only the level.
"""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy import fft, special

from nnunet_fbp._support.files import Schema
from nnunet_fbp.kernel.patches import Patches

# In cycles/mm. Lower ones hold aliased noise, streaks and shading as much as they hold the kernel.
FREQUENCIES = np.linspace(0.1, 0.9, 17)
_STEP = 0.05
_BATCHES = 8  # of patches, whose scatter gives the standard errors
_SECTORS, _STREAK_RATIO = 6, 3.0  # Noise seldom has this many times its direction's power. A streak does.
_HERMITE_TERMS = 24
_MOST_CORRECTION = 0.2  # The least share of the power seen that is taken to be real.
_CLIPPING_ERROR = 0.5  # of the correction for clipping
_NEGLIGIBLE_CLIPPING = 0.01
LEAST_POINTS = 5


class Spectrum(Schema):
    """Log noise amplitude at the first few of `FREQUENCIES`, up to a constant, with standard errors."""

    log_amplitude: tuple[float, ...] = Field(min_length=LEAST_POINTS, max_length=len(FREQUENCIES))
    error: tuple[float, ...]
    patches: int = Field(ge=1)

    @model_validator(mode="after")
    def _check_errors(self) -> Self:
        if len(self.error) != len(self.log_amplitude) or min(self.error) < 0:
            raise ValueError("error needs one value, not negative, for each of log_amplitude")
        return self

    @classmethod
    def of(cls, log_amplitude: NDArray[np.float64], error: NDArray[np.float64], patches: int) -> Self:
        """Round a measurement for storage, and drop its level."""
        level = log_amplitude[:LEAST_POINTS].mean()
        return cls(
            log_amplitude=np.round(log_amplitude - level, 3).tolist(),
            error=np.round(error, 3).tolist(),
            patches=patches,
        )


def measure_spectrum(patches: Patches, pixel_mm: float) -> Spectrum | None:
    """Return the radial spectrum of the patches, or None where it sinks into rounding noise too early."""
    side = patches.noise.shape[-1]
    taper = np.hanning(side + 2)[1:-1].astype(np.float32)
    window = np.outer(taper, taper)
    windowed = (patches.noise - np.average(patches.noise, (1, 2), window)[:, None, None]) * window
    energy = np.square(windowed).sum((1, 2))
    power = np.abs(fft.rfft2(windowed, (2 * side, 2 * side))) ** 2 / energy[:, None, None]
    rounding = patches.rounding_variance * np.square(window).sum() / energy

    rings = _rings(2 * side, pixel_mm)
    as_seen = rings @ power.mean(0).ravel()
    power = _unclipped(power, window, patches.clipped_share)
    correction = 0.5 * np.log(np.maximum(rings @ power.mean(0).ravel() / as_seen, _MOST_CORRECTION))
    power = _without_streaks(power, rings, pixel_mm)
    batches = np.array_split(power, min(_BATCHES, len(power)))
    spectra = np.array([rings @ batch.mean(0).ravel() for batch in batches])
    spectra = np.maximum(spectra, _MOST_CORRECTION * as_seen) - rounding.mean()
    mean = spectra.mean(0)
    count = int(np.logical_and.accumulate(mean > rounding.mean()).sum())
    if count < LEAST_POINTS:
        return None
    shapes = 0.5 * np.log(np.maximum(spectra[:, :count], 0.1 * mean[:count]))
    shapes -= np.median(shapes[:, :LEAST_POINTS], 1, keepdims=True)
    clipping_error = _CLIPPING_ERROR * (correction - correction[LEAST_POINTS - 1])[:count]
    error = np.hypot(shapes.std(0, ddof=1) / np.sqrt(len(batches)), clipping_error)
    return Spectrum.of(0.5 * np.log(mean[:count]), error, len(power))


def _rings(size: int, pixel_mm: float) -> NDArray[np.float64]:
    """Return the weights that average a half spectrum over rings, up to the Nyquist frequency."""
    radius = np.hypot(fft.fftfreq(size, pixel_mm)[:, None], fft.rfftfreq(size, pixel_mm))
    centres = FREQUENCIES[0.5 / pixel_mm + 1e-6 >= FREQUENCIES]
    weights = np.maximum(0, 1 - np.abs(radius - centres[:, None, None]) / _STEP)
    weights[..., 1:-1] *= 2  # These columns also stand for the half left out.
    weights = weights.reshape(len(centres), -1)
    return np.asarray(weights / weights.sum(1, keepdims=True))


def _without_streaks(power: NDArray[np.float32], rings: NDArray[np.float64], pixel_mm: float) -> NDArray[np.float32]:
    """Return the patches' spectra with the peaks of streaks cut down.

    Noise is stronger in some directions, but has one shape in all. Too few views, or a detector's
    pattern, add power at one frequency in one direction.
    """
    size = power.shape[1]
    fy, fx = fft.fftfreq(size, pixel_mm)[:, None], fft.rfftfreq(size, pixel_mm)
    radius, angle = np.hypot(fy, fx).ravel(), np.arctan2(fy, fx).ravel()
    sectors = np.maximum(0, 1 - np.abs((angle * _SECTORS / np.pi - np.arange(_SECTORS)[:, None] + 1) % _SECTORS - 1))
    flat = power.reshape(len(power), -1)
    low = sectors * rings[:LEAST_POINTS].sum(0)
    low = (low / low.sum(1, keepdims=True)).astype(np.float32)
    level = (flat @ low.T) @ sectors.astype(np.float32)
    level = (level + level.mean(1, keepdims=True)) / 2
    kept = flat
    for _ in range(3):
        shape = np.interp(radius, FREQUENCIES[: len(rings)], rings @ (kept.mean(0) / level.mean(0)))
        kept = np.minimum(flat, _STREAK_RATIO * level * shape.astype(np.float32))
    return kept.reshape(power.shape)


def _unclipped(
    power: NDArray[np.float32], window: NDArray[np.float32], clipped_share: NDArray[np.float64]
) -> NDArray[np.float32]:
    """Return the spectra that Gaussian noise had before the scanner clipped it.

    Clipping at c standard deviations turns each correlation ρ into Σ bₖ² ρᵏ / k! (Mehler's formula),
    with b₁ = 1 - Φ(c) and bₖ = Heₖ₋₂(c) φ(c). That is monotonic, so it can be undone lag by lag. It is
    done for each patch, since each has its own direction of streaks.
    """
    size = (power.shape[1], power.shape[1])
    clipped = np.flatnonzero(clipped_share > _NEGLIGIBLE_CLIPPING)
    cut = special.ndtri(clipped_share[clipped])[:, None]
    k = np.arange(1, _HERMITE_TERMS)
    density = np.exp(-(cut**2) / 2) / np.sqrt(2 * np.pi)
    terms = np.hstack([special.ndtr(-cut), special.eval_hermitenorm(k[1:] - 2, cut) * density]) ** 2
    terms /= special.factorial(k)
    terms /= terms.sum(1, keepdims=True)
    true = np.linspace(-1, 1, 81)

    overlap = fft.irfft2(np.abs(fft.rfft2(window, size)) ** 2, size) / np.square(window).sum()
    near = overlap > 0.2  # Farther lags are mostly the estimate's own scatter.
    covariance = fft.irfft2(power[clipped], size)
    for lags, series, curve in zip(covariance, terms, terms @ true ** k[:, None], strict=True):
        corrected = np.interp(lags[near] / overlap[near], curve, true) * overlap[near]
        lags /= series[0]
        lags[near] = corrected
    power[clipped] = fft.rfft2(covariance).real
    return power
