"""A filter that is fitted on one acquisition under two kernels, and then serves every scan with the first of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self, cast

import numpy as np
import SimpleITK as sitk
from pydantic import Field
from scipy import ndimage

from nnunet_fbp._support.errors import FBPError, naming
from nnunet_fbp._support.files import Schema, read_stamped, write_stamped
from nnunet_fbp.adaptation.measuring import measure_scan, stack_of
from nnunet_fbp.adaptation.profile import Group, Measurement, pool
from nnunet_fbp.kernel.filtering import FILTER_FREQUENCIES, KernelFilter
from nnunet_fbp.kernel.fit import fit_filter
from nnunet_fbp.kernel.measure import Kernel, NoKernel
from nnunet_fbp.kernel.paired import KNOTS, Pair, fit_pairs
from nnunet_fbp.kernel.stack import PADDING_BELOW_HU, Stack, padding
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.given import GivenScan, as_scan, is_one_scan
from nnunet_fbp.scans.grid import Grid

_SLICES, _LEAST_PIXELS = 10, 2000  # of each pair
_LEAST_CORRELATION = 0.6  # Real pairs have over 0.9, and two acquisitions of one phantom under 0.3.
_SAME_PLANE = 0.1  # of the spacing between slices
_OTHER_KERNEL_MM, _PROVEN_OTHER_MM = (0.2, 0.42), 0.3  # Patients with one kernel differ by up to σ = 0.4 mm.
_NOT_ONE = "the two scans are not one acquisition"


class Calibration(Schema):
    """The filter's `gain` at `kernel.paired.KNOTS`, and the kernels at its ends. It holds no image data."""

    format: Literal["nnunet-fbp-calibration"]
    version: Literal[1]
    source: Group
    target_name: str | None = Field(max_length=64)
    gain: tuple[float, ...] = Field(min_length=len(KNOTS), max_length=len(KNOTS))
    offset_hu: float = Field(ge=-200, le=200)
    sigma_mm: float = Field(ge=-3, le=3)
    rmse_hu: tuple[float, float]  # between the pairs, before and after

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read a calibration's file."""
        return read_stamped(cls, Path(path))

    def save(self, path: Path | str, stamp: str = "") -> None:
        """Write the calibration as JSON. A `stamp` lets the command that wrote the file know it again."""
        write_stamped(self, Path(path), stamp)

    @property
    def filter(self) -> KernelFilter:
        """The filter, which is in millimetres and so holds at any pixel size."""
        return KernelFilter("radial", self.sigma_mm, np.interp(FILTER_FREQUENCIES, KNOTS, self.gain), self.offset_hu)

    def describe(self) -> str:
        """Return what it does, in plain words."""
        verb, (before, after) = "smooths" if self.sigma_mm > 0 else "sharpens", self.rmse_hu
        return f"The filter {verb} by σ = {abs(self.sigma_mm):.2f} mm, and takes the RMSE from {before} to {after} HU."

    def objection(self, measurement: Measurement) -> NoKernel | None:
        """Return why a scan does not have the source kernel, or None if it has."""
        if isinstance(measurement.kernel, NoKernel):
            return measurement.kernel
        ours, theirs = self.source.name, measurement.kernel_name
        if ours and theirs and ours != theirs:
            return NoKernel(f"its kernel is {theirs}, and the calibration is for {ours}")
        if not (fit := fit_filter(measurement.kernel, self.source.kernel)):
            return NoKernel("its kernel cannot be compared with the calibration's")
        sigma_mm, is_named = fit.fitted.sigma_mm, bool(ours and theirs)
        is_proven = not is_named and abs(fit.sigma_mm) > _PROVEN_OTHER_MM
        if is_proven or abs(sigma_mm) > np.clip(0.55 * abs(self.sigma_mm), *_OTHER_KERNEL_MM):
            how = "sharper" if sigma_mm > 0 else "softer"
            return NoKernel(f"its kernel is {how} than the calibration's source, by σ = {abs(sigma_mm):.2f} mm")
        return None


def calibrate(
    sharp: GivenScan | Sequence[GivenScan], soft: GivenScan | Sequence[GivenScan], *, series: Sequence[str] = ()
) -> Calibration:
    """Fit the filter between two kernels from scans that were reconstructed with both.

    The radial gain H(f) and an offset c minimise Σ (H * sharp + c - soft)² within the body.

    Args:
        sharp: One or more scans of patients or a phantom, or their folder, with the kernel to start from.
        soft: The same acquisitions, in the same order or under the same names, with the kernel to reach.
        series: The number, UID, description or kernel name of each side's DICOM series.

    Returns:
        The calibration, which `adapt`, `measure` and `Predictor` take, and whose `save` writes it.

    Raises:
        FBPError: If two scans are not one acquisition or are the same, or `sharp` shows no kernel or several.

    Example:
        >>> before, after = calibrate(sharp_scan, same_scan_but_soft).rmse_hu
        >>> after < 0.1 * before
        True
    """
    if len(series) not in (0, 2):
        raise FBPError("--series takes two values here: the sharp scan's series, and then the soft one's.")
    sources, targets = _listed(sharp, series[:1]), _listed(soft, series[1:])
    if len(sources) != len(targets) or not sources:
        raise FBPError(f"There are {len(sources)} sharp scans and {len(targets)} soft ones, but each needs its pair.")
    pairs, kernels, names = [], [], set()
    for number, given in enumerate(zip(sources, targets, strict=True), 1):
        source, target = (own.read()[0].image if isinstance(own, Case) else as_scan(own).image for own in given)
        with naming(f"Pair {number}"):
            pairs.append(_paired(source, target))
            if isinstance((measured := measure_scan(source)).kernel, NoKernel):
                raise FBPError(f"the sharp scan's kernel could not be known again, as {measured.kernel.reason}.")
            kernels.append(measured.kernel)
            names.add((measured.kernel_name, measure_scan(target).kernel_name))
    if len(names) > 1:
        raise FBPError("The pairs do not all have the same two kernels. Calibrate each kind on its own.")
    return _fitted(pairs, pool(kernels), *names.pop())


def _fitted(pairs: list[Pair], kernel: Kernel, name: str | None, target_name: str | None) -> Calibration:
    bodies = [pair.body for pair in pairs]
    if min(body.sum() for body in bodies) < _LEAST_PIXELS:
        raise FBPError(f"Too little of the body is in both scans of a pair, so {_NOT_ONE}.")
    found, errors = fit_pairs(pairs, bodies), []
    for number, (pair, body) in enumerate(zip(pairs, bodies, strict=True), 1):
        filtered = pair.filtered(found)
        if (correlation := pair.noise_correlation(filtered, body)) < _LEAST_CORRELATION:
            raise FBPError(f"Pair {number}: {_NOT_ONE}, as their noise has a correlation of only {correlation:.2f}.")
        errors.append([np.mean((image - pair.target)[body] ** 2) for image in (pair.source.slices, filtered)])
    before, after = np.sqrt(np.mean(errors, 0, dtype=float)).round(1).tolist()
    if before < 1:
        raise FBPError("The two scans are the same, so there is nothing to calibrate.")
    return Calibration(
        format="nnunet-fbp-calibration",
        version=1,
        source=Group(kernel=kernel, scans=len(pairs), name=name),
        target_name=target_name,
        gain=np.array(np.interp(KNOTS, FILTER_FREQUENCIES, found.gain)).round(5).tolist(),
        offset_hu=round(found.offset_hu, 2),
        sigma_mm=round(found.sigma_mm, 3),
        rmse_hu=(before, after),
    )


def _listed(scans: GivenScan | Sequence[GivenScan], series: Sequence[str]) -> Sequence[Case | GivenScan]:
    if isinstance(scans, Path | str):
        return find_cases(scans, series=series)
    return cast(Sequence[GivenScan], [scans] if is_one_scan(scans) else scans)


def _paired(source: sitk.Image, target: sitk.Image) -> Pair:
    """Return slices that both scans have. The target may have another field of view, and is then interpolated."""
    source, target = (sitk.DICOMOrient(scan, "LPS") for scan in (source, target))
    stack, theirs = stack_of(source), sitk.GetArrayViewFromImage(target)
    to_target = np.linalg.solve(Grid.of(target).affine, Grid.of(source).affine)
    heights = to_target[2, 2] * np.arange(source.GetDepth()) + to_target[2, 3]
    shared = np.flatnonzero(
        (abs(heights - heights.round()) < _SAME_PLANE) & (abs(heights - (len(theirs) - 1) / 2) < len(theirs) / 2)
    )
    is_askew = np.abs(to_target[2, :2]) @ source.GetSize()[:2] > _SAME_PLANE
    if is_askew or not len(shared) or stack.slices.shape != source.GetSize()[::-1]:
        raise FBPError(f"{_NOT_ONE}, as they have no axial slices in the same place.")
    chosen, planes = shared[np.unique(np.linspace(0, len(shared) - 1, _SLICES + 2)[1:-1].round().astype(int))], []
    for number in chosen:
        plane = theirs[round(heights[number])]
        place = to_target[1::-1, 1::-1], to_target[1::-1, 2:] @ [number, 1], stack.slices.shape[1:], np.float32
        is_seen = ndimage.affine_transform(~padding(plane), *place, order=0, mode="grid-constant") > 0
        values = ndimage.affine_transform(plane.clip(-1100), *place, order=5, mode="nearest")
        planes.append(np.where(is_seen, values, 2 * PADDING_BELOW_HU))
    return Pair(Stack(stack.slices[chosen].astype(np.float32), stack.pixel_mm, stack.spacing_mm), np.array(planes))
