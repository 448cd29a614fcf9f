"""Pictures of kernels: a comparison of two, and a cohort against a model."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from nnunet_fbp.adaptation.measuring import stack_of
from nnunet_fbp.adaptation.profile import Measurement, Profile
from nnunet_fbp.evaluation.pictures import data_uri, save_figure
from nnunet_fbp.kernel.filtering import FILTER_FREQUENCIES, KernelFilter, apply_filter
from nnunet_fbp.kernel.fit import Fit
from nnunet_fbp.kernel.measure import Kernel, NoKernel
from nnunet_fbp.kernel.spectrum import FREQUENCIES
from nnunet_fbp.kernel.stack import Stack

_CROP_MM = 110
_FREQUENCY = "cycles/mm"


def draw_comparison(
    a: Profile, b: Profile, fit: Fit, scans: tuple[sitk.Image | None, sitk.Image | None], path: Path, stamp: str = ""
) -> None:
    """Draw a fit from A to B. `scans` holds an example of each side that has one."""
    applied = fit.filter or KernelFilter.gaussian(0)
    wanted = ("A", scans[0], None), ("A, filtered", scans[0], applied), ("B", scans[1], None)
    crops = {title: middle_crop(scan, kernel_filter) for title, scan, kernel_filter in wanted if scan is not None}
    figure = Figure((11, 8 if crops else 4), layout="constrained")
    rows = figure.subfigures(1 + bool(crops), 1, squeeze=False)[:, 0]
    spectra, gains = rows[0].subplots(1, 2)
    for name, side in (("A", a), ("B", b)):
        kernel = side.groups[0].kernel
        if kernel.spectrum:
            amplitude, error = np.exp(kernel.spectrum.log_amplitude), np.array(kernel.spectrum.error)
            spectra.errorbar(
                FREQUENCIES[: len(error)], amplitude, 2 * error * amplitude, label=f"{name}, in {kernel.source}"
            )
    _label_spectra(spectra)
    if spectra.containers:
        spectra.legend()
    gains.plot(
        FILTER_FREQUENCIES, applied.gain, "C2", label=f"{applied.shape} filter" if fit.filter else "no filter needed"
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
    save_figure(figure, path, stamp)


def cohort_picture(cohort: Sequence[Measurement], model: Profile | None, sigmas_mm: Sequence[float]) -> str | None:
    """Return, for a page, each scan's spectrum with the model's, and the filters that would take them there."""

    def curves(kernels: Sequence[Kernel | NoKernel]) -> list[NDArray[np.float64]]:
        spectra = [kernel.spectrum for kernel in kernels if isinstance(kernel, Kernel) and kernel.spectrum]
        return [np.column_stack([FREQUENCIES[: len(s.error)], np.exp(s.log_amplitude)]) for s in spectra]

    if not (scans := curves([measurement.kernel for measurement in cohort])):
        return None
    figure = Figure((10, 3.2), dpi=150, layout="constrained")
    spectra, sizes = figure.subplots(1, 2)
    spectra.add_collection(LineCollection(scans, color="C0", alpha=max(0.08, len(scans) ** -0.3), label="each scan"))
    if own := curves([group.kernel for group in model.groups] if model else []):
        spectra.add_collection(LineCollection(own, color="black", linewidth=2.5, label="the model"))
    spectra.autoscale()
    _label_spectra(spectra)
    spectra.legend()
    reach = 0.1 * np.ceil(10 * np.abs([1, *sigmas_mm]).max()) + 0.15
    sizes.hist(sigmas_mm, np.arange(-reach, reach + 0.05, 0.1))
    sizes.axvline(0, color="black", linewidth=2.5)
    sizes.set(title="Distance from the model's kernel", xlabel="← softer      σ (mm)      sharper →", ylabel="scans")
    sizes.yaxis.set_major_locator(MaxNLocator(integer=True))
    sizes.set_visible(bool(sigmas_mm))
    figure.savefig(buffer := io.BytesIO(), format="png")
    return data_uri(Image.open(buffer), "png")


def _label_spectra(axes: Axes) -> None:
    axes.set(title="Noise spectrum, without its level", xlabel=_FREQUENCY, ylabel="relative amplitude")
    axes.set(xlim=(0, 0.9), ylim=0)


def middle_crop(scan: sitk.Image, kernel_filter: KernelFilter | None) -> NDArray[np.float32]:
    """Return the middle of the body in the middle slice."""
    stack = stack_of(scan)
    image = stack.slices[len(stack.slices) // 2].astype(np.float32)
    half = round(_CROP_MM / 2 / stack.pixel_mm[0])
    box = tuple(
        slice(max(0, round(c) - half), round(c) + half) for c in ndimage.center_of_mass(image >= min(-500, image.max()))
    )
    if kernel_filter:
        apply_filter(Stack(image[None].copy(), stack.pixel_mm, stack.spacing_mm), kernel_filter, image[None])
    return np.asarray(image[box])
