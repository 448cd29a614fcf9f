"""The best radial filter between two reconstructions of one acquisition, by least squares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_fbp.kernel.filtering import FILTER_FREQUENCIES, KernelFilter, apply_filter
from nnunet_fbp.kernel.fit import simplest
from nnunet_fbp.kernel.stack import Stack, padding

KNOTS = np.r_[0:0.1:0.025, 0.1:0.91:0.05, 1.5]  # cycles/mm
_MARGIN_MM = 6.0  # from padding, the slice's border and metal, where the two images are no filter apart
_METAL_HU, _TISSUE_HU = 2800, -500
_STIFFNESS_HU = 3.0  # Where the images have no power to tell the gain, it stays level.


@dataclass(frozen=True)
class Pair:
    """Some slices of both reconstructions, on one grid."""

    source: Stack
    target: NDArray[np.float32]

    @property
    def body(self) -> NDArray[np.bool_]:
        """The pixels that count."""
        side = 2 * round(_MARGIN_MM / self.source.pixel_mm[0]) + 1
        masks = []
        for ours, theirs in zip(self.source.slices, self.target, strict=True):
            unsound = padding(ours) | padding(theirs) | (np.maximum(ours, theirs) > _METAL_HU)
            body = ndimage.binary_fill_holes(ndimage.grey_opening(theirs > _TISSUE_HU, side // 2))
            masks.append(body & ~ndimage.maximum_filter(unsound, side, mode="constant", cval=1))
        return np.array(masks)

    def filtered(self, kernel_filter: KernelFilter) -> NDArray[np.float32]:
        """Return the source under a filter."""
        apply_filter(self.source, kernel_filter, out := np.empty_like(self.target))
        return out

    def noise_correlation(self, filtered: NDArray[np.float32], body: NDArray[np.bool_]) -> float:
        """Return how alike the finest detail is where the body is flattest. One acquisition has one noise."""
        slope = ndimage.gaussian_gradient_magnitude(self.target, 3 / self.source.pixel_mm[0], axes=(1, 2))
        flat = body & (slope <= np.quantile(slope[body], 0.25))
        a, b = (ndimage.laplace(image, axes=(1, 2))[flat].astype(float) for image in (filtered, self.target))
        return float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-9))


def fit_pairs(pairs: Sequence[Pair], bodies: Sequence[NDArray[np.bool_]]) -> KernelFilter:
    """Return the filter H and offset c that minimise Σ (H * source + c - target)² over the bodies."""
    products, count = np.zeros((len(KNOTS) + 2,) * 2), sum(int(body.sum()) for body in bodies)
    roughness = sum(
        np.diff(p.target)[b[..., 1:]].var() - np.diff(p.source.slices)[b[..., 1:]].var()
        for p, b in zip(pairs, bodies, strict=True)
    )
    sign = 1 if roughness <= 0 else -1  # Smoothing restores clipped pixels first.
    for pair, body in zip(pairs, bodies, strict=True):
        bands = (KernelFilter("radial", sign, np.interp(FILTER_FREQUENCIES, KNOTS, row)) for row in np.eye(len(KNOTS)))
        columns = np.array([*(pair.filtered(band)[body] for band in bands), body[body], pair.target[body]], float)
        products += columns @ columns.T / count
    steps = np.diff(np.eye(len(KNOTS) + 1)[:-1], axis=0) * _STIFFNESS_HU * np.maximum(KNOTS[1:, None], 0.3)
    *gains, offset_hu = np.linalg.solve(products[:-1, :-1] + steps.T @ steps, products[:-1, -1])
    gain = np.interp(FILTER_FREQUENCIES, KNOTS, np.maximum(gains, 0))
    sigma_mm = simplest(gain if sign > 0 else 1 / np.maximum(gain, 1)).sigma_mm
    return KernelFilter("radial", sign * max(sigma_mm, 0.001), gain, float(offset_hu))
