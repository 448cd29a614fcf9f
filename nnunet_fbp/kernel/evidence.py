"""What two kernels' measurements say of the filter between them, and how each may mislead.

Each measurement is the filter's log gain g(f) at some frequencies, plus errors of known shape. Noise shows g only up
to a constant, the ratio of the doses. The sizes here are those between patients with one kernel, on 19 scanners.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from nnunet_fbp.kernel.aliasing import aliasing
from nnunet_fbp.kernel.edge import EDGE_FREQUENCIES, SLOPING
from nnunet_fbp.kernel.measure import Kernel
from nnunet_fbp.kernel.spectrum import FREQUENCIES, Spectrum

Curve = NDArray[np.float64]

_ANY_LEVEL = 3.0
_BLUNTNESS, _MIDDLE = 0.05, 3
_WINDOW_LOSS = 1.05  # A patch's window blurs the spectra, and so flattens their ratio.
# Besides their slope, the skin's thickness and the ribs change edges.
_EDGE_SCATTER = {"skin": np.array([0.02, 0.05, 0.08, 0.12]), "lung": np.array([0.04, 0.08, 0.12, 0.16])}
# Pairs of a share of the usual scatter and its probability. Air hardly changes on one scanner, but too few views
# spoil it on some. Clothes or breathing now and then spoil an edge.
_AIR = (0.12, 0.3), (0.4, 0.3), (1.0, 0.3), (2.5, 0.1)
_SPOILED_EDGE = 2.5, 0.1
_ONE_ACQUISITION = 0.15, 0.1  # The anatomy and the noise are then the same on both sides.
# The odds that the source, or the target, was denoised more than the other: if its noise is soft, and if it is sharp.
_DENOISED_ODDS = (0.3, 0.05), (0.05, 0.01)
_DENOISER_MM2 = 0.4, 0.45  # the mean and the spread of the variance of the blur that a denoiser gives to noise


@dataclass(frozen=True)
class Reading:
    """One medium's or edge's log gain, with the covariance of its own errors and of the scatter between patients."""

    name: str
    frequency: Curve
    log_gain: Curve
    error: Curve
    scatter: Curve
    is_noise: bool

    @cached_property
    def bluntness(self) -> Curve:
        """The covariance of the errors that grow with the filter, from clipping, windows and aliasing."""
        size = self.log_gain - self.is_noise * self.log_gain[_MIDDLE]
        return _smooth(self.frequency, _BLUNTNESS * np.abs(size), 0.1, own_share=0.05) + _along(_BLUNTNESS * size)


@dataclass(frozen=True)
class Scenario:
    """One account of how all readings err: by this `bias` and `covariance`."""

    log_odds: float
    bias: Curve
    covariance: Curve
    is_denoised: bool = False


def readings_of(source: Kernel, target: Kernel) -> list[Reading]:
    """Return what two kernels can be compared in."""
    ours, theirs = source.spectra, target.spectra
    pairs = {str(medium): (ours[medium], theirs[medium]) for medium in ours if medium in theirs}
    if not pairs and source.spectrum and target.spectrum:
        pairs = {"air against tissue": (source.spectrum, target.spectrum)}
    readings = [_noise_reading(name, a, b, source, target) for name, (a, b) in pairs.items()]
    f = EDGE_FREQUENCIES
    for name in sorted(source.edges.keys() & target.edges.keys()):
        first, second = source.edges[name], target.edges[name]
        error = _smooth(f, np.hypot(first.error, second.error), 0.15, own_share=0.2)
        scatter = _smooth(f, _EDGE_SCATTER[name], 0.15, own_share=0.05) + _along(SLOPING)
        readings.append(Reading(name, f, np.subtract(second.log_contrast, first.log_contrast), error, scatter, False))
    return readings


def scenarios(readings: list[Reading], source: Kernel, target: Kernel) -> Iterator[Scenario]:
    """Yield each way in which the readings may err."""
    level = block_diag(*(_along(np.full(len(r.frequency), _ANY_LEVEL * r.is_noise)) for r in readings))
    # A denoiser blurs noise, in air and in tissue a little differently, until little of it is left.
    blurs = [r.is_noise * 2 * np.tanh(np.pi**2 * r.frequency**2 / 4) * 4 for r in readings]
    blur = np.concatenate(blurs)
    own = (_smooth(r.frequency, 0.06 * shape, 0.2) for r, shape in zip(readings, blurs, strict=True))
    denoising = _along(_DENOISER_MM2[1] * blur) + block_diag(*own)
    # Thick slices and a sloping body soften both kinds of edge.
    sloping = _along(np.concatenate([0 * r.frequency if r.is_noise else 0.5 * SLOPING for r in readings]))
    room = _room_for_denoising(target)
    # Unless its own edges give it away, a soft target is seldom a sharp kernel that was denoised.
    odds = _denoised_odds(target if room > 0.8 else source, *_DENOISED_ODDS[1])
    sides = (_denoised_odds(source, *_DENOISED_ODDS[0]), 1.0), (odds, -room)
    for blocks, share, chance in _covariances(readings):
        covariance = level + share**2 * sloping + block_diag(*blocks)
        yield Scenario(np.log(chance), 0 * blur, covariance)
        for odds, size in sides if blur.any() else ():
            yield Scenario(
                np.log(chance * odds), size * _DENOISER_MM2[0] * blur, covariance + size**2 * denoising, True
            )


def _covariances(readings: list[Reading]) -> Iterator[tuple[list[Curve], float, float]]:
    """Yield each reading's covariance for scans that are more or less alike, with the anatomy's share and the odds."""
    share, chance = _ONE_ACQUISITION
    yield [r.bluntness + share**2 * r.scatter + share * r.error for r in readings], share, chance
    for (share, chance), spoiled in product(_AIR, [None, *(r for r in readings if not r.is_noise)]):
        shares = (share if r.name == "air" else _SPOILED_EDGE[0] if r is spoiled else 1 for r in readings)
        blocks = [r.bluntness + r.error + own**2 * r.scatter for r, own in zip(readings, shares, strict=True)]
        yield blocks, 1, chance * (_SPOILED_EDGE[1] if spoiled else 1)


def _denoised_odds(kernel: Kernel, if_soft: float, if_sharp: float) -> float:
    """Return the odds by the noise's rise from 0.15 to 0.45 cycles/mm, which is -0.6 for a soft kernel."""
    values = kernel.spectrum.log_amplitude[1:8] if kernel.spectrum else (0,)
    return float(np.exp(np.interp(values[-1] - values[0], [-0.2, 0.2], np.log([if_soft, if_sharp]))))


def _room_for_denoising(kernel: Kernel) -> float:
    """Return how strongly a scan may be denoised, up to 1, by how much sharper its edges are than its noise.

    At 0.4 cycles/mm they are so by -0.5 to 0.5 in plain scans, and by about 1 after a strong denoiser.
    """
    if not (kernel.spectrum and len(noise := kernel.spectrum.log_amplitude) > 6 and (kernel.skin or kernel.lung)):
        return 0.25
    excess = np.mean([own.log_contrast[-1] for own in kernel.edges.values()]) - noise[6] + noise[1]
    return float(np.interp(excess + 0.5 * np.log(FREQUENCIES[6] / FREQUENCIES[1]), [0, 1], [0.18, 1]))


def _noise_reading(name: str, a: Spectrum, b: Spectrum, source: Kernel, target: Kernel) -> Reading:
    count = min(len(a.error), len(b.error))
    f, log_gain = FREQUENCIES[:count], np.subtract(b.log_amplitude[:count], a.log_amplitude[:count])
    aliased = aliasing(b, target.pixel_mm)[:count] - aliasing(a, source.pixel_mm)[:count]
    error = _smooth(f, np.hypot(np.hypot(a.error[:count], b.error[:count]), 0.01), 0.1, own_share=0.3)
    scatter = _smooth(f, 0.02 + 0.2 * f**2, 0.12)
    if "air" in name:
        # Far from the centre, the gantry's turn blurs the noise, and too few views add streaks of high frequency.
        scatter += _along(0.8 * f**2) + _smooth(f, 1.5 * f**3, 0.15) + _along(0.06 * (0.1 / f) ** 2)
    if "tissue" in name:
        # Even the flattest tissue has anatomy at the low end.
        scatter += _along(0.5 * f**2) + _along(0.15 * (0.1 / f) ** 3) + _along(0.4 * (0.1 / f) ** 1.5)
    return Reading(name, f, _WINDOW_LOSS * log_gain - aliased, error + _along(0.5 * aliased), scatter, True)


def _along(shape: Curve) -> Curve:
    """Return the covariance of an error that has this shape, and a standard normal size."""
    return np.outer(shape, shape)


def _smooth(frequency: Curve, deviation: Curve, length: float, own_share: float = 0.0) -> Curve:
    """Return the covariance of errors that are alike within `length` cycles/mm, but for a share of each."""
    correlation = np.exp(-0.5 * (np.subtract.outer(frequency, frequency) / length) ** 2)
    return np.asarray(_along(deviation) * ((1 - own_share) * correlation + own_share * np.eye(len(frequency))))
