"""The filter that turns one kernel into another, if the evidence shows that it does more good than harm."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from nnunet_fbp._support.files import Json
from nnunet_fbp.kernel.edge import EDGE_FREQUENCIES, Contrast
from nnunet_fbp.kernel.evidence import Curve, readings_of
from nnunet_fbp.kernel.filtering import FILTER_FREQUENCIES, KernelFilter, gaussian_log_gain
from nnunet_fbp.kernel.measure import Kernel
from nnunet_fbp.kernel.posterior import Posterior, infer
from nnunet_fbp.kernel.spectrum import FREQUENCIES, Spectrum

_LEAST_SIGMA_MM = 0.15  # A weaker blur changes a body by a few HU.
_LEAST_DENOISED_MM = 0.48  # A denoiser also steepens edges, by up to this much.
_MOST_RISK, _LITTLE_RISK = 0.05, 0.003  # that the filter takes a scan further from its target
_STRENGTHS = 1.0, 0.8, 0.6, 0.4
_GAUSSIAN_WITHIN = 0.005  # RMS difference in gain
_SIGMAS_MM = np.linspace(0, 3, 601)
# A body's power falls as 1/f³, and each ring holds pixels in proportion to f.
_BODY_WEIGHT = ((FILTER_FREQUENCIES >= 0.05) & (FILTER_FREQUENCIES <= 0.6)) / np.maximum(FILTER_FREQUENCIES, 0.1) ** 2
_BODY_WEIGHT /= _BODY_WEIGHT.sum()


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


@lru_cache(maxsize=256)
def fit_filter(source: Kernel, target: Kernel, *, gaussian: bool = False) -> Fit | None:
    """Return the filter from `source` to `target`, or None if they were measured in no common way."""
    if not (readings := readings_of(source, target)):
        return None
    posterior, edges = infer(readings, source, target), [reading for reading in readings if not reading.is_noise]
    log_gain = posterior.weights @ posterior.log_gains
    sign, is_denoised = 1 if log_gain @ _BODY_WEIGHT < 0 else -1, posterior.denoised > 0.5
    fitted = np.minimum(sign * log_gain, 0)
    if sign > 0:
        tests = [(posterior, _LITTLE_RISK if is_denoised else _MOST_RISK)]
    else:  # Sharpening must be proven by edges alone too, and would bring back what a denoiser took away.
        tests = [(posterior, _LITTLE_RISK * (bool(edges) and not is_denoised))]
        tests += [(infer(edges, source, target), _MOST_RISK)] if edges else []
    safe = (s for s in _STRENGTHS if all(_risk(own, sign, s * fitted) < most for own, most in tests))
    strength = next(safe, None)
    smoothing = simplest(np.exp((strength or 1) * fitted), gaussian)
    flags = {
        "only edges show the kernel, so the fit is coarse": len(edges) == len(readings),
        "the noise and the edges disagree, as after denoising, so the edges decide": posterior.denoised > 0.9,
        "its noise is the smoother, but only edges could prove that its kernel is": sign < 0 and not edges,
    }
    tolerance_mm = max(_LEAST_DENOISED_MM if is_denoised else _LEAST_SIGMA_MM, 0 if strength else smoothing.sigma_mm)
    return Fit(smoothing if sign > 0 else smoothing.inverse(), tolerance_mm, tuple(filter(flags.get, flags)))


def _risk(posterior: Posterior, sign: int, log_gain: Curve) -> float:
    """Return the probability that a filter takes a body further from its target.

    Both directions are judged as smoothings, which do not magnify what is unsure at the highest frequencies.
    """
    gains = np.exp(np.minimum(sign * posterior.log_gains, 1))
    return float(posterior.weights @ (((gains - np.exp(log_gain)) ** 2 - (gains - 1) ** 2) @ _BODY_WEIGHT >= 0))


def filtered(kernel: Kernel, kernel_filter: KernelFilter) -> Kernel:
    """Return the kernel that scans would show after a filter."""

    def change(frequency: Curve) -> Curve:
        return np.log(np.maximum(np.interp(frequency, FILTER_FREQUENCIES, kernel_filter.gain), 1e-9))

    spectra = {
        medium: Spectrum.of(own.log_amplitude + change(FREQUENCIES[: len(own.error)]), np.array(own.error), own.patches)
        for medium, own in kernel.spectra.items()
    }
    edges = {
        kind: Contrast.of(own.log_contrast + change(EDGE_FREQUENCIES), np.array(own.error))
        for kind, own in kernel.edges.items()
    }
    return Kernel.of(spectra, edges, kernel.pixel_mm)


def simplest(gain: Curve, force_gaussian: bool = False) -> KernelFilter:
    """Return the Gaussian that changes a body most like a smoothing `gain`, or that gain if it is no Gaussian."""
    misfit = np.sqrt(
        (np.exp(gaussian_log_gain(1, FILTER_FREQUENCIES) * _SIGMAS_MM[:, None] ** 2) - gain) ** 2 @ _BODY_WEIGHT
    )
    nearest = KernelFilter.gaussian(float(_SIGMAS_MM[misfit.argmin()]))
    if force_gaussian or misfit.min() < _GAUSSIAN_WITHIN:
        return nearest
    return replace(nearest, shape="radial", gain=gain)
