"""Noise that a sharp kernel passes beyond the pixels' Nyquist frequency, and that folds back into the spectrum."""

import numpy as np
from numpy.typing import NDArray

from nnunet_fbp.kernel.spectrum import FREQUENCIES, Spectrum

_ROLL_OFF = 6.0  # The log amplitude of real sharp kernels bends down by 4 to 12 times the square of the frequency.
_ANGLES = np.linspace(0, np.pi / 4, 7)[1::2]  # One octant stands for the ring.
_NEIGHBOURS = np.array([-1, 1, -1j, 1j, -1 - 1j, -1 + 1j, 1 - 1j])
_ROUNDS = 4


def aliasing(spectrum: Spectrum, pixel_mm: float | None) -> NDArray[np.float64]:
    """Return how much of each log amplitude is aliased.

    Pixels of size p show the power P(f) + Σ P(|f + k/p|) over the neighbouring copies k. P is continued beyond the last
    frequency with its own slope and a typical roll-off, and is then corrected until it folds to what was measured.
    """
    seen = np.array(spectrum.log_amplitude)
    f = FREQUENCIES[: len(seen)]
    sampling = 1 / pixel_mm if pixel_mm else 2 * f[-1] + 0.05  # Profiles of version 1 tell it only by their length.
    copies = np.abs((f[:, None] * np.exp(1j * _ANGLES))[..., None] + sampling * _NEIGHBOURS)
    beyond, true = np.maximum(copies - f[-1], 0), seen
    for _ in range(_ROUNDS):
        slope = min(0, (true[-1] - true[-3]) / (f[-1] - f[-3]))
        folded = np.exp(2 * (np.interp(copies, f, true) + slope * beyond - _ROLL_OFF * beyond**2)).sum(2).mean(1)
        true = seen - 0.5 * np.log1p(folded / np.exp(2 * true))
    return np.asarray(seen - true)
