"""The steps of adaptation. Each is fitted to a scan's measurement and a reference, and then changes the scan."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.adaptation.measuring import stack_of
from nnunet_fbp.adaptation.profile import Measurement, Profile
from nnunet_fbp.kernel.filtering import KernelFilter, apply_filter
from nnunet_fbp.kernel.measure import Kernel
from nnunet_fbp.kernel.noise import match_noise
from nnunet_fbp.kernel.stack import Stack
from nnunet_fbp.kernel.thickness import slice_weights, thicken
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.scan import THICKNESS_TAG

Match = Literal["thickness", "noise"]
THICKNESS_SLACK = 1.2  # Protocols that differ by less, such as 2.5 and 3 mm, look alike.


class Step(Protocol):
    """A change to one scan."""

    def apply(self, scan: sitk.Image) -> sitk.Image: ...
    def describe(self) -> str: ...


@dataclass(frozen=True)
class Skipped:
    """A step that could not be taken, and so leaves the scan unlike the reference."""

    reason: str

    def apply(self, scan: sitk.Image) -> sitk.Image:
        """Return the scan."""
        return scan

    def describe(self) -> str:
        """Return why."""
        return self.reason


@dataclass(frozen=True)
class Filtering:
    """Another in-plane kernel."""

    filter: KernelFilter

    def apply(self, scan: sitk.Image) -> sitk.Image:
        """Return the scan filtered in its acquisition plane."""
        return filter_scan(scan, self.filter)

    def describe(self) -> str:
        """Return the change in plain words."""
        verb = "smoothed" if self.filter.sigma_mm > 0 else "sharpened"
        return f"{verb} with a {self.filter.shape} filter, σ = {self.filter.sigma_mm:.2f} mm"


@dataclass(frozen=True)
class Thickening:
    """Thicker slices, on the scan's own grid."""

    from_mm: float
    to_mm: float

    def apply(self, scan: sitk.Image) -> sitk.Image:
        """Return the scan with each slice averaged with its neighbours."""
        result = _changed(scan, lambda s, out: thicken(s, slice_weights(self.from_mm, s.spacing_mm, self.to_mm), out))
        result.SetMetaData(THICKNESS_TAG, f"{self.to_mm:g}")
        return result

    def describe(self) -> str:
        """Return the change in plain words."""
        return f"slices thickened from {self.from_mm:.3g} to {self.to_mm:.3g} mm"


@dataclass(frozen=True)
class NoiseMatching:
    """Another level of noise. It comes last, as the other steps change that level too."""

    noise_hu: float

    def apply(self, scan: sitk.Image) -> sitk.Image:
        """Return the scan with noise added, or blurred away."""
        return _changed(scan, lambda stack, out: match_noise(stack, self.noise_hu, out))

    def describe(self) -> str:
        """Return the change in plain words."""
        return f"noise matched to {self.noise_hu:.3g} HU"


def _fit_thickness(measurement: Measurement, wanted_mm: float) -> Step | None:
    own_mm = measurement.thickness_mm
    if own_mm > wanted_mm * THICKNESS_SLACK:
        return Skipped(f"its {own_mm:.3g} mm slices cannot be thinned to {wanted_mm:.3g} mm")
    if own_mm > wanted_mm / THICKNESS_SLACK:
        return None
    if measurement.spacing_mm > wanted_mm / THICKNESS_SLACK:
        return Skipped(f"its {own_mm:.3g} mm slices lie too far apart to be thickened")
    return Thickening(own_mm, wanted_mm)


def _fit_noise(measurement: Measurement, wanted_hu: float) -> Step:
    if isinstance(measurement.kernel, Kernel) and "tissue" in measurement.kernel.spectra:
        return NoiseMatching(wanted_hu)
    return Skipped("its noise was not matched, as it shows none in flat tissue")


# What can be matched, in order -> the reference's value, and the step to it
_MATCHES: dict[str, tuple[Callable[[Profile], float | None], Callable[[Measurement, float], Step | None]]] = {
    "thickness": (lambda reference: reference.slice_thickness_mm, _fit_thickness),
    "noise": (lambda reference: next((group.kernel.noise_hu for group in reference.groups), None), _fit_noise),
}


def wanted_values(match: tuple[str, ...], reference: Profile | None) -> dict[str, float]:
    """Return the reference's value of each thing to match, or refuse one that it does not know."""
    if unknown := set(match) - _MATCHES.keys():
        raise FBPError(f"Only {' and '.join(_MATCHES)} can be matched, not {', '.join(sorted(unknown))}.")
    values = {name: reference and read(reference) for name, (read, _) in _MATCHES.items() if name in match}
    if missing := [name for name, value in values.items() if not value]:
        raise FBPError(
            f"To match the {missing[0]}, the reference must be scans that show it, or a profile made from them by "
            "version 0.2 or later."
        )
    return {name: value for name, value in values.items() if value}


def matching_steps(measurement: Measurement, wanted: dict[str, float]) -> tuple[Step, ...]:
    """Return the steps that take a scan to some `wanted_values`."""
    return tuple(filter(None, (_MATCHES[name][1](measurement, value) for name, value in wanted.items())))


def filter_scan(scan: sitk.Image, kernel_filter: KernelFilter) -> sitk.Image:
    """Return the scan filtered in its acquisition plane, on its own grid."""
    return _changed(scan, lambda stack, out: apply_filter(stack, kernel_filter, out))


def _changed(scan: sitk.Image, change: Callable[[Stack, NDArray[Any]], None]) -> sitk.Image:
    """Return a scan on the same grid, whose slices `change` has filled."""
    grid, stack = Grid.of(scan), stack_of(scan)
    result, voxels = grid.blank(stack.slices.dtype)
    change(stack, Stack.of(*grid.in_lps(voxels)).slices)
    if stack.thickness_mm:
        result.SetMetaData(THICKNESS_TAG, f"{stack.thickness_mm:g}")
    return result
