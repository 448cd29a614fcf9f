"""Textbook kernels as windows on the ramp, and their Gaussian stand-ins (Huang et al. 2021, eq. 7 to 10)."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

from nnunet_fbp.kernel.filtering import gaussian_log_gain

# Each takes frequency as a share of the cut-off.
WINDOWS: dict[str, Callable[[NDArray[np.float64]], NDArray[np.float64]]] = {
    "ram-lak": np.ones_like,
    "shepp-logan": lambda u: np.sinc(u / 2),
    "hamming": lambda u: 0.54 + 0.46 * np.cos(np.pi * u),
    "edge-enhancing": lambda u: (1 + 6 * u**2) * (0.65 + 0.35 * np.cos(np.pi * u)),
}


def gaussian_approximation(window: str, cutoff_per_mm: float) -> float:
    """Return the σ in mm for which a ramp times a Gaussian is nearest to a ramp times a textbook window W.

    It minimises Σ f² (exp(-2π²σ²f²) - W(f))² up to the cut-off. The paper's factor 1/√(2π) is left out, as it
    would rescale HU.

    Args:
        window: A key of `WINDOWS`.
        cutoff_per_mm: The highest frequency that the kernel passes, in cycles/mm.

    Raises:
        KeyError: If there is no such window.

    Example:
        >>> round(gaussian_approximation("hamming", 0.5), 2)
        0.73
    """
    frequency = np.linspace(0, cutoff_per_mm, 512)
    target = WINDOWS[window](frequency / cutoff_per_mm)

    def misfit(sigma_mm: float) -> float:
        return float(np.sum((frequency * (np.exp(gaussian_log_gain(sigma_mm**2, frequency)) - target)) ** 2))

    return float(minimize_scalar(misfit, bounds=(0, 1 / cutoff_per_mm), method="bounded").x)
