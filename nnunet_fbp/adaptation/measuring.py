"""Measuring the kernels of images, files and folders."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import SimpleITK as sitk

from nnunet_fbp._support.batch import Failures
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import read_json, validate
from nnunet_fbp.adaptation.profile import Measurement, Profile
from nnunet_fbp.kernel.measure import measure_kernel
from nnunet_fbp.kernel.stack import Stack
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.given import GivenScan, as_scan, is_one_scan
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.scan import KERNEL_NAME_TAG, THICKNESS_TAG

Reference = GivenScan | Sequence[GivenScan] | Profile

STARTER = Path(__file__).parents[1] / "starter"


def stack_of(scan: sitk.Image) -> Stack:
    """Return a view of the scan's slices, valid while the scan lives."""
    stated = re.fullmatch(r"[12]?\d(\.\d*)?", _tag(scan, THICKNESS_TAG))
    return Stack.of(*Grid.of(scan).in_lps(sitk.GetArrayViewFromImage(scan)), float(stated[0]) if stated else 0)


def _tag(scan: sitk.Image, tag: str) -> str:
    return str(scan.GetMetaData(tag)).strip()[:64] if scan.HasMetaDataKey(tag) else ""


def measure_scan(scan: sitk.Image, air_voxels: int | None = None) -> Measurement:
    """Measure the kernel of one checked scan."""
    stack = stack_of(scan)
    name, thickness_mm = _tag(scan, KERNEL_NAME_TAG), stack.thickness_mm or stack.spacing_mm
    kernel = measure_kernel(stack, air_voxels=air_voxels)
    return Measurement(kernel, stack.spacing_mm, thickness_mm, Grid.of(scan).orientation, name or None)


def measure_cases(cases: Sequence[Case], failures: Failures, air_voxels: int | None = None) -> dict[Case, Measurement]:
    """Measure each case that can be read."""
    return failures.each(cases, "Measuring kernels", lambda case: measure_scan(case.read()[0].image, air_voxels))


def profile(scans: Reference, failures: Failures | None = None, *, series: Sequence[str] = ()) -> Profile:
    """Measure the reconstruction kernels of some scans, and sort the scans into groups that share one.

    Args:
        scans: Images in HU, scan files or folders. A `Profile`, its file, a model or "soft" is loaded as it is.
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
        return Profile.soft() if scans == "soft" else _stored_profile(STARTER if scans == "starter" else Path(scans))
    noted = Failures() if failures is None else failures
    measurements: list[Measurement] = []
    for item in cast(Sequence[GivenScan], [scans] if is_one_scan(scans) else scans):
        if isinstance(item, Path | str):
            measurements += measure_cases(find_cases(item, series=series), noted).values()
        else:
            measurements.append(measure_scan(as_scan(item).image))
    if failures is None or not measurements:
        noted.check()
    if not measurements:
        raise FBPError("No scans were given.")
    return Profile.of(measurements)


def names_profile(reference: Path | str) -> bool:
    """Tell a profile's file, a model or "soft" from scans."""
    path = Path(reference)
    is_model = (path / "plans.json").is_file() and any(path.glob("fold_*"))
    return reference in ("soft", "starter") or path.suffix.lower() == ".json" or is_model


def _stored_profile(path: Path) -> Profile:
    """Return the profile in a file, or a model's without its orientation, which says nothing of another model's."""
    if not path.is_dir():
        return Profile.load(path)
    if (exported := path / "kernel_profile.json").exists():
        found = Profile.load(exported)
    elif section := read_json(path / "plans.json").get("fbp"):
        found = validate(Profile, section.get("profile"), path)
    else:
        raise FBPError(f"The model {path} does not record its kernel. Give its training scans, their profile, or soft.")
    return found.model_copy(update={"orientation": None})


def measured_profile(scans: Reference, role: str) -> Profile:
    """Return `profile(scans)`, refusing one without a kernel."""
    result = profile(scans)
    if not result.groups:
        raise FBPError(f"{role} shows no kernel. {'. '.join(result.describe())}.")
    return result
