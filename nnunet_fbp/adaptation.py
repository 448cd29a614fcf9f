"""Profile, compare and adapt: the kernel methods on images."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import SimpleITK as sitk

from nnunet_fbp.batch import Failures
from nnunet_fbp.errors import FBPError, naming
from nnunet_fbp.files import Json
from nnunet_fbp.kernel.filtering import KernelFilter, apply_filter
from nnunet_fbp.kernel.fit import Fit, fit_filter
from nnunet_fbp.kernel.measure import Kernel, measure_kernel
from nnunet_fbp.kernel.profile import IN_RANGE, Measurement, Profile
from nnunet_fbp.kernel.stack import Stack
from nnunet_fbp.scans.cases import Case, check_channel, find_cases
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.scan import KERNEL_NAME_TAG

log = logging.getLogger(__name__)

Scans = sitk.Image | Path | str | Sequence[sitk.Image | Path | str]
Reference = Scans | Profile
_THICKNESS_SLACK = 1.2


def stack_of(scan: sitk.Image) -> Stack:
    """Return a view of the scan's slices, valid while the scan lives."""
    return Stack.of(*Grid.of(scan).in_lps(sitk.GetArrayViewFromImage(scan)))


def measure(scan: sitk.Image, air_voxels: int | None = None) -> Measurement:
    """Measure the kernel of one checked scan."""
    stack = stack_of(scan)
    name = scan.GetMetaData(KERNEL_NAME_TAG).strip()[:64] if scan.HasMetaDataKey(KERNEL_NAME_TAG) else ""
    kernel = measure_kernel(stack, air_voxels=air_voxels)
    return Measurement(kernel, stack.thickness_mm, Grid.of(scan).orientation, name or None)


def measure_cases(cases: Sequence[Case], failures: Failures, air_voxels: int | None = None) -> dict[Case, Measurement]:
    """Measure each case that can be read."""
    return failures.each(cases, "Measuring kernels", lambda case: measure(case.read()[0].image, air_voxels))


def profile(scans: Reference, failures: Failures | None = None, *, series: Sequence[str] = ()) -> Profile:
    """Return the kernels of images, scan files or folders, in groups. A profile, its file or "soft" is loaded.

    A file that cannot be read is an error, unless there is `failures` to note it in.

    >>> profile("soft").groups[0].name
    'soft'
    """
    if isinstance(scans, Profile):
        return scans
    if isinstance(scans, str | Path) and names_profile(scans):
        return Profile.soft() if scans == "soft" else Profile.load(scans)
    noted = Failures() if failures is None else failures
    measurements: list[Measurement] = []
    for item in [scans] if isinstance(scans, sitk.Image | Path | str) else scans:
        if isinstance(item, sitk.Image):
            measurements.append(measure(_checked(item)))
        else:
            measurements += measure_cases(find_cases(item, series=series), noted).values()
    if failures is None or not measurements:
        noted.check()
    if not measurements:
        raise FBPError("No scans were given.")
    return Profile.of(measurements)


def names_profile(reference: Path | str) -> bool:
    """Tell a profile's file, or "soft", from scans."""
    return reference == "soft" or Path(reference).suffix.lower() == ".json"


def measured_profile(scans: Reference, role: str) -> Profile:
    """Return `profile(scans)`, refusing one without a kernel."""
    result = profile(scans)
    if not result.groups:
        raise FBPError(f"{role} shows no kernel. {'. '.join(result.describe())}.")
    return result


def compare(a: Reference, b: Reference, *, gaussian: bool = False) -> Fit:
    """Return the filter that turns A's kernel into B's. Of several groups, the largest stands for each side."""
    source, target = (measured_profile(side, role).groups[0].kernel for side, role in ((a, "A"), (b, "B")))
    if fit := fit_filter(source, target, gaussian=gaussian):
        return fit
    raise FBPError(f"A shows its kernel in {source.source} and B in {target.source}, which cannot be compared.")


def adapt(scan: sitk.Image, reference: Reference, *, gaussian: bool = False) -> sitk.Image:
    """Return the scan as the reference's kernel would have reconstructed it (Huang et al. 2021, eq. 15).

    A scan that is within the reference's range, or shows no kernel, is returned as it is.
    """
    target = measured_profile(reference, "The reference")
    decision = decide(measure(_checked(scan)), target, gaussian=gaussian)
    log.log(logging.WARNING if decision.doubts else logging.INFO, "%s", decision.describe())
    return decision.apply(scan)


def filter_scan(scan: sitk.Image, kernel_filter: KernelFilter) -> sitk.Image:
    """Return the scan filtered in its acquisition plane, on its own grid."""
    grid, stack = Grid.of(scan), stack_of(scan)
    result, voxels = grid.blank(stack.slices.dtype)
    apply_filter(stack, kernel_filter, Stack.of(*grid.in_lps(voxels)).slices)
    return result


@dataclass(frozen=True)
class Decision:
    """What is done to one scan: a fit, or the reason that there is none."""

    measurement: Measurement
    fit: Fit | str
    flags: tuple[str, ...]

    @property
    def filter(self) -> KernelFilter | None:
        """The filter to apply, if any."""
        return self.fit.filter if isinstance(self.fit, Fit) else None

    @property
    def doubts(self) -> list[str]:
        """What a user should look into."""
        is_unknown = isinstance(self.fit, str) and self.fit != IN_RANGE
        return [*self.flags, *[f"not filtered, as {self.fit}"] * is_unknown]

    def apply(self, scan: sitk.Image) -> sitk.Image:
        """Return the scan, filtered if it needs to be."""
        return filter_scan(scan, self.filter) if self.filter else scan

    def describe(self) -> str:
        """Return the decision in plain words."""
        if self.filter:
            verb = "smoothed" if self.filter.sigma_mm > 0 else "sharpened"
            action = f"{verb} with a {self.filter.shape} filter, σ = {self.filter.sigma_mm:.2f} mm"
        else:
            action = f"not filtered, as {self.fit if isinstance(self.fit, str) else 'its kernel matches the reference'}"
        return "; ".join([action, *self.flags])

    def as_json(self) -> Json:
        """Return the decision for a record."""
        kernel = self.measurement.kernel
        fit = self.fit.as_json() if isinstance(self.fit, Fit) else {"sigma_mm": 0.0, "filter": "none"}
        return fit | {
            "summary": self.describe(),
            "flags": list(self.flags),
            "kernel_name": self.measurement.kernel_name,
            "measured_in": kernel.source if isinstance(kernel, Kernel) else None,
            "slice_thickness_mm": round(self.measurement.thickness_mm, 3),
            "kernel": kernel.model_dump(mode="json") if isinstance(kernel, Kernel) else None,
        }


def decide(
    measurement: Measurement, reference: Profile, *, cohort: Profile | None = None, gaussian: bool = False
) -> Decision:
    """Fit a scan, or its group in `cohort`, to the nearest edge of the reference's range."""
    kernel = cohort.pooled(measurement) if cohort else measurement.kernel
    fit = kernel if isinstance(kernel, str) else reference.fit_from(kernel, gaussian=gaussian)
    flags = fit.flags if isinstance(fit, Fit) else ()
    if reference.thickness_mm:
        (thinnest, thickest), thickness = reference.thickness_mm, measurement.thickness_mm
        if not thinnest / _THICKNESS_SLACK <= thickness <= thickest * _THICKNESS_SLACK:
            flags += (f"its {thickness:.3g} mm slices are outside the reference's {thinnest:.3g} to {thickest:.3g} mm",)
    return Decision(measurement, fit, flags)


def _checked(scan: sitk.Image) -> sitk.Image:
    with naming("The scan"):
        check_channel(scan, scan, is_ct=True)
    return scan
