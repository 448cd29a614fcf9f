"""All filters that could lie between two kernels, each with its probability given the evidence."""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from nnunet_fbp.kernel.evidence import Curve, Reading, scenarios
from nnunet_fbp.kernel.filtering import FILTER_FREQUENCIES
from nnunet_fbp.kernel.measure import Kernel

_SIGMAS_MM = np.geomspace(0.12, 2.0, 13)
_SAME_KERNEL = 0.2  # the probability, before any evidence
_BEND = 0.15  # A real filter differs from the nearest curve by about this share of its log gain.
_BEND_CENTRES, _BEND_WIDTH = np.array([0.05, 0.17, 0.3, 0.45, 0.6, 0.8]), 0.1  # cycles/mm
_NEGLIGIBLE = 1e-5


@dataclass(frozen=True)
class Posterior:
    """Candidates' `log_gains` at `FILTER_FREQUENCIES` and their `weights`, which sum to one."""

    log_gains: Curve
    weights: Curve
    denoised: float  # the probability that the noise does not show the kernel


def infer(readings: list[Reading], source: Kernel, target: Kernel) -> Posterior:
    """Weigh every curve under every scenario. Its bends are Gaussian, and so are integrated out in closed form."""
    (curves, bends, log_prior), cases = _candidates(), list(scenarios(readings, source, target))
    at = np.abs(np.concatenate([r.frequency for r in readings])[:, None] - FILTER_FREQUENCIES).argmin(1)
    observed = np.concatenate([r.log_gain for r in readings])
    log_weights, sizes = [], []
    for case in cases:
        whiten = np.linalg.inv(np.linalg.cholesky(case.covariance)).T
        residual = (observed - case.bias - curves[:, at]) @ whiten
        design = (bends[:, :, at].reshape(-1, len(at)) @ whiten).reshape(*bends.shape[:2], -1)
        precision = design @ design.swapaxes(1, 2) + np.eye(len(_BEND_CENTRES))
        pull = design @ residual[..., None]
        sizes.append(size := np.linalg.solve(precision, pull))
        misfit = np.square(residual).sum(1) - (pull * size).sum((1, 2)) + np.linalg.slogdet(precision)[1]
        log_weights.append(log_prior + case.log_odds + np.log(whiten.diagonal()).sum() - misfit / 2)
    weights = np.exp(log_weights - np.max(log_weights))
    weights /= weights.sum()
    scenario, curve = np.nonzero(weights > _NEGLIGIBLE)
    log_gains = curves[curve] + (np.array(sizes)[scenario, curve] * bends[curve]).sum(1)
    kept = weights[scenario, curve]
    return Posterior(log_gains, kept / kept.sum(), float(weights[[case.is_denoised for case in cases]].sum()))


@cache
def _candidates() -> tuple[Curve, Curve, Curve]:
    """Return the curves, the ways in which each may bend, and their log probabilities before any evidence.

    A curve is a + (1 - a)(1 + t·x)^(-1/t) with x = 2π²σ²f², or its inverse. That is the paper's Gaussian at t = 0, and
    undoes a lung kernel's boost at t = 1. A mixture of kernels has a > 0, and two sharp ones differ only as f⁴.
    """
    f, blurs = FILTER_FREQUENCIES, []
    for sigma_mm, (tail, left, power) in product(
        _SIGMAS_MM, [(1e-6, 0, 2), (0.5, 0, 2), (1, 0, 2), (1.5, 0, 2), (1, 0.35, 2), (1, 0.7, 2), (0.5, 0, 4)]
    ):
        x = 2 * (np.pi * sigma_mm * f) ** 2 * (f / 0.3) ** (power - 2)
        blurs.append(np.log(left + (1 - left) * np.exp(-np.log1p(tail * x) / tail) + 1e-9))
    curves = np.concatenate([np.zeros((1, len(f))), blurs, np.negative(blurs)])
    bumps = np.exp(-0.5 * ((np.minimum(f, _BEND_CENTRES[-1]) - _BEND_CENTRES[:, None]) / _BEND_WIDTH) ** 2)
    log_prior = np.log(np.r_[_SAME_KERNEL, np.full(len(curves) - 1, (1 - _SAME_KERNEL) / (len(curves) - 1))])
    return curves, _BEND * curves[:, None] * bumps, log_prior
