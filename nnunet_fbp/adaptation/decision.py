"""Deciding which filter takes a scan to a reference's kernel, and applying it."""

import logging
from dataclasses import dataclass
from typing import Any

import SimpleITK as sitk

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.adaptation.measuring import Reference, measure, measured_profile, stack_of
from nnunet_fbp.adaptation.profile import Measurement, Profile
from nnunet_fbp.kernel.filtering import KernelFilter, apply_filter
from nnunet_fbp.kernel.fit import Fit, fit_filter
from nnunet_fbp.kernel.measure import Kernel, NoKernel
from nnunet_fbp.kernel.stack import Stack
from nnunet_fbp.scans.given import GivenScan, as_scan, in_kind_of
from nnunet_fbp.scans.grid import Grid

log = logging.getLogger(__name__)

_THICKNESS_SLACK = 1.2  # Protocols that differ by less, such as 2.5 and 3 mm, look alike to a network.


def compare(a: Reference, b: Reference, *, gaussian: bool = False) -> Fit:
    """Fit the in-plane filter that turns A's reconstruction kernel into B's.

    Filtered back-projection gives the noise power spectrum NPS(f) = level · f · MTF(f)². The filter is
    therefore H(f) = c · √(NPS_B(f) / NPS_A(f)), where c gives H(0) = 1 and so takes out the dose.

    Args:
        a: Scans, a profile or "soft", as `profile` takes them. Its largest group stands for it.
        b: The same, for the kernel to reach.
        gaussian: Forces the paper's form, H(f) = exp(-2π²σ²f²), with f in cycles/mm.

    Returns:
        The fit. Its `sigma_mm` is negative if B is the sharper, and 0 if the two cannot be told apart.

    Raises:
        FBPError: If a side shows no kernel, or the two were measured in no common way.

    Example:
        >>> compare(sharp_scan, soft_scan).sigma_mm > 0.5
        True
    """
    source, target = (measured_profile(side, role).groups[0].kernel for side, role in ((a, "A"), (b, "B")))
    if fit := fit_filter(source, target, gaussian=gaussian):
        return fit
    raise FBPError(f"A shows its kernel in {source.source} and B in {target.source}, which cannot be compared.")


def adapt(scan: GivenScan, reference: Reference, *, gaussian: bool = False) -> Any:
    """Return the scan as the reference's kernel would have reconstructed it (Huang et al. 2021, eq. 15).

    Args:
        scan: A CT in HU, on the grid on which it was reconstructed, in any kind that `Predictor.run` takes.
        reference: Scans, a profile or "soft", as `profile` takes them.
        gaussian: Forces the paper's Gaussian.

    Returns:
        The scan in its own kind and on its own grid, with each slice convolved with the filter of `compare`.
        One that is within the reference's range, or shows no kernel, is returned as it is.

    Raises:
        FBPError: If the scan is not in HU, or the reference shows no kernel.

    Example:
        >>> before, after = map(sitk.GetArrayFromImage, (sharp_scan, adapt(sharp_scan, soft_scan)))
        >>> bool(after[0, 95:105, 95:105].std() < before[0, 95:105, 95:105].std())
        True
    """
    target = measured_profile(reference, "The reference")
    image = as_scan(scan).image
    adaptation = decide(measure(image), target, gaussian=gaussian)
    log.log(logging.WARNING if adaptation.warnings else logging.INFO, "%s", adaptation.describe())
    return in_kind_of(scan, adaptation.apply(image))


def filter_scan(scan: sitk.Image, kernel_filter: KernelFilter) -> sitk.Image:
    """Return the scan filtered in its acquisition plane, on its own grid."""
    grid, stack = Grid.of(scan), stack_of(scan)
    result, voxels = grid.blank(stack.slices.dtype)
    apply_filter(stack, kernel_filter, Stack.of(*grid.in_lps(voxels)).slices)
    return result


@dataclass(frozen=True)
class NoFit:
    """Why a scan is left unfiltered. If it `is_in_range` of the reference, nothing is amiss."""

    reason: str
    is_in_range: bool = False


@dataclass(frozen=True)
class Adaptation:
    """What is done to one scan, with remarks on the fit in `flags`."""

    measurement: Measurement
    fit: Fit | NoFit
    flags: tuple[str, ...]

    @property
    def filter(self) -> KernelFilter | None:
        """The filter to apply, if any."""
        return self.fit.filter if isinstance(self.fit, Fit) else None

    @property
    def warnings(self) -> list[str]:
        """What a user should know of."""
        if isinstance(self.fit, NoFit) and not self.fit.is_in_range:
            return [*self.flags, f"not filtered, as {self.fit.reason}"]
        return list(self.flags)

    def apply(self, scan: sitk.Image) -> sitk.Image:
        """Return the scan, filtered if it needs to be."""
        return filter_scan(scan, self.filter) if self.filter else scan

    def describe(self) -> str:
        """Return what is done, in plain words."""
        if self.filter:
            verb = "smoothed" if self.filter.sigma_mm > 0 else "sharpened"
            action = f"{verb} with a {self.filter.shape} filter, σ = {self.filter.sigma_mm:.2f} mm"
        else:
            reason = self.fit.reason if isinstance(self.fit, NoFit) else "its kernel matches the reference"
            action = f"not filtered, as {reason}"
        return "; ".join([action, *self.flags])


def decide(
    measurement: Measurement, reference: Profile, *, cohort: Profile | None = None, gaussian: bool = False
) -> Adaptation:
    """Fit a scan, or its group in `cohort`, to the nearest edge of the reference's range."""
    fit = _nearest_fit(cohort.pooled(measurement) if cohort else measurement.kernel, reference, gaussian)
    flags = fit.flags if isinstance(fit, Fit) else ()
    if reference.thickness_mm:
        (thinnest, thickest), thickness = reference.thickness_mm, measurement.thickness_mm
        if not thinnest / _THICKNESS_SLACK <= thickness <= thickest * _THICKNESS_SLACK:
            flags += (f"its {thickness:.3g} mm slices are outside the reference's {thinnest:.3g} to {thickest:.3g} mm",)
    return Adaptation(measurement, fit, flags)


def _nearest_fit(kernel: Kernel | NoKernel, reference: Profile, gaussian: bool) -> Fit | NoFit:
    if isinstance(kernel, NoKernel):
        return NoFit(kernel.reason)
    fits = [fit for group in reference.groups if (fit := fit_filter(kernel, group.kernel, gaussian=gaussian))]
    if not fits:
        return NoFit("the reference has no kernel that can be compared with the scan's")
    alike = [fit for fit in fits if fit.filter is None]
    if not alike and len({fit.fitted.sigma_mm > 0 for fit in fits}) > 1:
        return NoFit("its kernel lies within the reference's range", is_in_range=True)
    return min(alike or fits, key=lambda fit: abs(fit.fitted.sigma_mm))
