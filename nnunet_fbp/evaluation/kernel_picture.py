"""The picture of a comparison: both spectra, the filter, and a crop before and after."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_fbp.adaptation import stack_of
from nnunet_fbp.evaluation.pictures import save_figure
from nnunet_fbp.kernel.filtering import FILTER_FREQUENCIES, KernelFilter, apply_filter
from nnunet_fbp.kernel.fit import Fit
from nnunet_fbp.kernel.profile import Profile
from nnunet_fbp.kernel.spectrum import FREQUENCIES
from nnunet_fbp.kernel.stack import Stack

_CROP_MM = 110
_FREQUENCY = "cycles/mm"


def draw_comparison(
    a: Profile, b: Profile, fit: Fit, scans: tuple[sitk.Image | None, sitk.Image | None], path: Path
) -> None:
    """Draw a fit from A to B. `scans` holds an example of each side that has one."""
    applied = fit.filter or KernelFilter.gaussian(0)
    wanted = ("A", scans[0], None), ("A, filtered", scans[0], applied), ("B", scans[1], None)
    crops = {title: _crop(scan, kernel_filter) for title, scan, kernel_filter in wanted if scan is not None}
    figure = Figure((11, 8 if crops else 4), layout="constrained")
    rows = figure.subfigures(1 + bool(crops), 1, squeeze=False)[:, 0]
    spectra, gains = rows[0].subplots(1, 2)
    for name, side in (("A", a), ("B", b)):
        kernel = side.groups[0].kernel
        if kernel.spectrum:
            amplitude, error = np.exp(kernel.spectrum.log_amplitude), np.array(kernel.spectrum.error)
            spectra.errorbar(
                FREQUENCIES[: len(error)],
                amplitude,
                2 * error * amplitude,
                label=f"{name}, in {kernel.source}",
            )
    spectra.set(
        title="Noise spectrum, without its level",
        xlabel=_FREQUENCY,
        ylabel="relative amplitude",
        xlim=(0, 0.9),
        ylim=0,
    )
    if spectra.containers:
        spectra.legend()
    gains.plot(
        FILTER_FREQUENCIES,
        applied.gain,
        "C2",
        label=f"{applied.shape} filter" if fit.filter else "no filter needed",
    )
    if applied.shape == "radial":
        gains.plot(FILTER_FREQUENCIES, KernelFilter.gaussian(applied.sigma_mm).gain, "k:", label="nearest Gaussian")
    gains.set(
        title=f"Filter from A to B: σ = {applied.sigma_mm:.2f} mm",
        xlabel=_FREQUENCY,
        ylabel="gain",
        xlim=(0, 0.9),
        ylim=0,
    )
    gains.legend()
    for axes, (title, crop) in zip(
        rows[-1].subplots(1, len(crops), squeeze=False)[0] if crops else [], crops.items(), strict=True
    ):
        axes.imshow(crop, cmap="gray", vmin=-200, vmax=300, interpolation="nearest")
        axes.set(title=title, xticks=[], yticks=[])
    save_figure(figure, path)


def _crop(scan: sitk.Image, kernel_filter: KernelFilter | None) -> NDArray[np.float32]:
    """Return the middle of the body in the middle slice."""
    stack = stack_of(scan)
    image = stack.slices[len(stack.slices) // 2].astype(np.float32)
    half = round(_CROP_MM / 2 / stack.pixel_mm[0])
    box = tuple(
        slice(max(0, round(c) - half), round(c) + half) for c in ndimage.center_of_mass(image >= min(-500, image.max()))
    )
    if kernel_filter:
        apply_filter(Stack(image[None].copy(), stack.pixel_mm, stack.thickness_mm), kernel_filter, image[None])
    return np.asarray(image[box])
