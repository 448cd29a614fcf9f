"""Measuring the kernels of images, files and folders."""

from collections.abc import Sequence
from pathlib import Path

import SimpleITK as sitk

from nnunet_fbp._support.batch import Failures
from nnunet_fbp._support.errors import FBPError, naming
from nnunet_fbp.adaptation.profile import Measurement, Profile
from nnunet_fbp.kernel.measure import measure_kernel
from nnunet_fbp.kernel.stack import Stack
from nnunet_fbp.scans.cases import Case, check_channel, find_cases
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.scan import KERNEL_NAME_TAG

Scans = sitk.Image | Path | str | Sequence[sitk.Image | Path | str]
Reference = Scans | Profile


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
    """Measure the reconstruction kernels of some scans, and sort the scans into groups that share one.

    Args:
        scans: Images in HU, scan files or folders. A `Profile`, its JSON file or "soft" is loaded as it is.
        failures: Collects the files that cannot be read, which are otherwise an error.
        series: Keeps only DICOM series with one of these numbers, UIDs, descriptions or kernel names.

    Returns:
        The groups, largest first. `Profile.save` writes them to a file that holds no image data.

    Raises:
        FBPError: If there is no scan, or one cannot be read or is not in HU.

    Example:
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
            measurements.append(measure(checked(item)))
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


def checked(scan: sitk.Image) -> sitk.Image:
    """Return a scan that was given as an image, once it is known to be a CT in HU."""
    with naming("The scan"):
        check_channel(scan, scan, is_ct=True)
    return scan
