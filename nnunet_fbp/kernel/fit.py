"""The filter that turns one kernel into another.

The ratio of two noise spectra is the filter times an unknown constant, the ratio of the doses. The
constant follows from the filter's unit gain at zero frequency, where noise cannot be measured. So a
smooth curve with a free level is fitted to the ratio and followed down to zero.
"""

from dataclasses import dataclass, replace
from math import copysign, hypot, sqrt

import numpy as np
from numpy.typing import NDArray

from nnunet_fbp._support.files import Json
from nnunet_fbp.kernel.edge import EDGE_FREQUENCY
from nnunet_fbp.kernel.filtering import FILTER_FREQUENCIES, KernelFilter, gaussian_log_gain
from nnunet_fbp.kernel.measure import Kernel
from nnunet_fbp.kernel.spectrum import FREQUENCIES, Spectrum

Curve = NDArray[np.float64]

# Beyond their standard errors, scans of one kernel differ by a blur of up to this σ in mm.
_SAME_KERNEL_MM = {"air": 0.2, "tissue": 0.3}
# The skin's log contrast differs by this standard deviation between patients, and along one.
_EDGE_SCATTER = 0.17
_EDGE_DEVIATIONS = 2.5  # Chance makes skin and noise disagree by more in one scan of a hundred.
_LEVEL_ERROR = 0.3  # of the log gain at the edge's frequency
# What the standard errors miss: aliased noise at the low end, streaks at the high end.
_MODEL_ERROR = np.hypot(0.015 * np.maximum(1, 0.15 / FREQUENCIES), 0.05 * (FREQUENCIES / 0.4) ** 4)
_GAUSSIAN_WITHIN = 0.02  # RMS difference in gain
_VARIANCES_MM2 = np.linspace(0.01, 3, 300) ** 2
_TAILS = np.linspace(0, 2.5, 26)
# A body's power falls as 1/f³, and each ring holds pixels in proportion to f.
_BODY_WEIGHT = (
    np.where((FILTER_FREQUENCIES >= 0.05) & (FILTER_FREQUENCIES <= 0.6), 1, 0)
    / np.maximum(FILTER_FREQUENCIES, 0.1) ** 2
)


@dataclass(frozen=True)
class Fit:
    """How two kernels differ. A blur of σ up to `tolerance_mm` cannot be told from none."""

    fitted: KernelFilter
    tolerance_mm: float
    flags: tuple[str, ...] = ()

    @property
    def filter(self) -> KernelFilter | None:
        """The filter to apply, or None for kernels that cannot be told apart."""
        return self.fitted if abs(self.fitted.sigma_mm) > self.tolerance_mm else None

    @property
    def sigma_mm(self) -> float:
        """The σ of the filter to apply: negative when it sharpens, and zero when there is none."""
        return self.filter.sigma_mm if self.filter else 0.0

    def as_json(self) -> Json:
        """Return the fit for a record."""
        return {
            "sigma_mm": round(self.sigma_mm, 3),
            "filter": self.filter.shape if self.filter else "none",
            "fitted_sigma_mm": round(self.fitted.sigma_mm, 3),
            "tolerance_mm": round(self.tolerance_mm, 3),
            "flags": list(self.flags),
        }


def fit_filter(source: Kernel, target: Kernel, *, gaussian: bool = False) -> Fit | None:
    """Return the filter from `source` to `target`, or None if they were measured in no common way."""
    edge_gain, edge_tolerance = None, 0.0
    if source.edge and target.edge:
        edge_gain = target.edge.log_contrast - source.edge.log_contrast
        edge_tolerance = _EDGE_DEVIATIONS * hypot(_EDGE_SCATTER, source.edge.error, target.edge.error)
    if not (source.spectrum and source.medium and target.spectrum and target.medium):
        if edge_gain is None:
            return None
        flag = "only the skin's edge shows the kernel, so the fit is coarse"
        return Fit(KernelFilter.gaussian(_edge_sigma_mm(edge_gain)), _edge_sigma_mm(-edge_tolerance), (flag,))

    ratio, error = _log_ratio(source.spectrum, target.spectrum)
    variance, variance_error = _gaussian_fit(ratio, error)
    floor_mm = max(_SAME_KERNEL_MM[source.medium], _SAME_KERNEL_MM[target.medium])
    sign = copysign(1, variance)
    log_gain = gaussian_log_gain(abs(variance), FILTER_FREQUENCIES)
    tolerance_mm = sqrt(hypot(floor_mm**2, 2 * variance_error))
    if abs(variance) > tolerance_mm**2:
        log_gain = _radial_fit(sign * ratio, error)

    flags: tuple[str, ...] = ()
    noise_gain = float(np.interp(EDGE_FREQUENCY, FILTER_FREQUENCIES, log_gain))
    if edge_gain is not None and abs(sign * edge_gain - noise_gain) > edge_tolerance:
        flags = (
            "the noise and the skin's edge disagree, as after iterative reconstruction: the weaker filter is used",
        )
        log_gain = log_gain * np.clip(sign * edge_gain / min(noise_gain, -1e-9), 0, 1)
    elif edge_gain is not None:
        # The level that the noise leaves open grows with the filter, and the edge measures it directly.
        variance = (_LEVEL_ERROR * noise_gain) ** 2
        shift = (sign * edge_gain - noise_gain) * variance / (variance + (edge_tolerance / _EDGE_DEVIATIONS) ** 2)
        log_gain = log_gain + shift * np.minimum(1, log_gain / min(noise_gain, -1e-9))
    smoothing = _simplest(np.exp(log_gain), gaussian)
    return Fit(smoothing if sign > 0 else smoothing.inverse(), tolerance_mm, flags)


def filtered(kernel: Kernel, sigma_mm: float) -> Kernel:
    """Return the kernel that scans would show after a Gaussian filter."""
    log_gain = np.log(np.maximum(KernelFilter.gaussian(sigma_mm).gain, 1e-9))
    spectrum, edge = kernel.spectrum, kernel.edge
    if spectrum:
        change = np.interp(FREQUENCIES[: len(spectrum.error)], FILTER_FREQUENCIES, log_gain)
        spectrum = Spectrum.of(spectrum.log_amplitude + change, np.array(spectrum.error), spectrum.patches)
    if edge:
        contrast = edge.log_contrast + np.interp(EDGE_FREQUENCY, FILTER_FREQUENCIES, log_gain)
        edge = edge.model_copy(update={"log_contrast": round(float(contrast), 3)})
    return Kernel(medium=kernel.medium, spectrum=spectrum, edge=edge)


def _edge_sigma_mm(log_gain: float) -> float:
    return copysign(sqrt(abs(log_gain) / 2) / (np.pi * EDGE_FREQUENCY), -log_gain)


def _log_ratio(source: Spectrum, target: Spectrum) -> tuple[Curve, Curve]:
    count = min(len(source.error), len(target.error))
    ratio = np.subtract(target.log_amplitude[:count], source.log_amplitude[:count])
    return ratio, np.hypot(source.error[:count], target.error[:count])


def _weights(error: Curve) -> Curve:
    return np.asarray(1 / (error**2 + _MODEL_ERROR[: len(error)] ** 2))


def _gaussian_fit(ratio: Curve, error: Curve) -> tuple[float, float]:
    """Return the variance in mm² of the Gaussian that fits best with a free level, and its standard error."""
    basis, weights = gaussian_log_gain(1, FREQUENCIES[: len(ratio)]), _weights(error)
    basis -= np.average(basis, weights=weights)
    estimator = weights * basis / (weights @ basis**2)
    # Neighbouring rings overlap and err together, so their errors are added and not averaged.
    return float(estimator @ ratio), float(np.abs(estimator) @ error)


def _family(variance_mm2: Curve, tail: Curve, frequency: Curve) -> Curve:
    """Return log (1 + t · 2π²σ²f²)^(-1/t): a Gaussian at t = 0, a Lorentzian at t = 1.

    These are mixtures of Gaussians, flat at zero frequency like every real kernel. The Lorentzian undoes
    an edge-enhancing boost of 1 + a·f².
    """
    tail = np.maximum(tail, 1e-6)
    return np.asarray(-np.log1p(tail * 2 * np.pi**2 * variance_mm2 * frequency**2) / tail)


def _radial_fit(ratio: Curve, error: Curve) -> Curve:
    """Return the log gain of a smoothing filter: the family's best, bent to the ratio where that is sure."""
    frequency, weights = FREQUENCIES[: len(ratio)], _weights(error)
    residuals = ratio - _family(_VARIANCES_MM2[:, None, None], _TAILS[:, None], frequency)
    residuals -= (residuals @ weights / weights.sum())[..., None]
    misfit = residuals**2 @ weights + (_TAILS / 1.0) ** 2  # Weak evidence leaves the paper's Gaussian.
    i, j = np.unravel_index(misfit.argmin(), misfit.shape)
    trust = 1 / (1 + (error / 0.05) ** 2)
    bend = np.interp(FILTER_FREQUENCIES, [0, *frequency[1:]], [0, *(trust * residuals[i, j])[1:]])
    log_gain = _family(_VARIANCES_MM2[i], _TAILS[j], FILTER_FREQUENCIES) + bend
    # A streak in the softer scan must not turn into a pass band.
    return np.minimum.accumulate(log_gain)


def _simplest(gain: Curve, force_gaussian: bool) -> KernelFilter:
    """Return the Gaussian that changes a body most like `gain`, or `gain` if that is clearly no Gaussian."""
    sigmas = np.linspace(0, 3, 1501)
    gaussians = np.exp(gaussian_log_gain(1, FILTER_FREQUENCIES) * sigmas[:, None] ** 2)
    misfit = np.sqrt((gaussians - gain) ** 2 @ _BODY_WEIGHT / _BODY_WEIGHT.sum())
    nearest = KernelFilter.gaussian(float(sigmas[misfit.argmin()]))
    if force_gaussian or misfit.min() < _GAUSSIAN_WITHIN:
        return nearest
    return replace(nearest, shape="radial", gain=gain)
