"""Deciding which steps take a scan to a target."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import SimpleITK as sitk

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json
from nnunet_fbp.adaptation.calibration import Calibration
from nnunet_fbp.adaptation.measuring import Reference, measured_profile, profile
from nnunet_fbp.adaptation.profile import Measurement, Profile
from nnunet_fbp.adaptation.steps import THICKNESS_SLACK, Filtering, Skipped, Step, matching_steps, wanted_values
from nnunet_fbp.kernel.filtering import KernelFilter
from nnunet_fbp.kernel.fit import Fit, fit_filter
from nnunet_fbp.kernel.measure import Kernel, NoKernel

_MOST_SIGMA_MM = 5.0
_UNPROVEN_MM = 0.42  # Patients with one kernel differ by up to σ = 0.4 mm, so more than that is worth a warning.


@dataclass(frozen=True)
class NoFit:
    """Why a scan is left unfiltered. If it `is_in_range` of the reference, nothing is amiss."""

    reason: str
    is_in_range: bool = False


@dataclass(frozen=True)
class Adaptation:
    """What is done to one scan: the kernel's `fit` with remarks on it in `flags`, and then the `matching` steps."""

    measurement: Measurement
    fit: Fit | NoFit
    flags: tuple[str, ...] = ()
    matching: tuple[Step, ...] = ()

    @property
    def filter(self) -> KernelFilter | None:
        """The filter to apply, if any."""
        return self.fit.filter if isinstance(self.fit, Fit) else None

    @property
    def steps(self) -> list[Step]:
        """All steps, in order."""
        if self.filter:
            return [Filtering(self.filter), *self.matching]
        if isinstance(self.fit, NoFit):
            reason = None if self.fit.is_in_range else self.fit.reason
        else:
            is_far = abs(sigma_mm := self.fit.fitted.sigma_mm) > _UNPROVEN_MM
            reason = f"a filter of σ = {sigma_mm:.2f} mm might do it more harm than good" if is_far else None
        return [*([Skipped(f"not filtered, as {reason}")] if reason else []), *self.matching]

    @property
    def shortfalls(self) -> list[str]:
        """Why the scan could not be made like the target."""
        return [step.reason for step in self.steps if isinstance(step, Skipped)]

    @property
    def warnings(self) -> list[str]:
        """What a user should know of."""
        return [*self.flags, *self.shortfalls]

    def apply(self, scan: sitk.Image) -> sitk.Image:
        """Return the scan after all steps."""
        for step in self.steps:
            scan = step.apply(scan)
        return scan

    def describe(self) -> str:
        """Return what is done, in plain words."""
        reason = self.fit.reason if isinstance(self.fit, NoFit) else "its kernel matches the reference"
        unfiltered = [f"not filtered, as {reason}"] * (len(self.steps) == len(self.matching))
        return "; ".join([*unfiltered, *(step.describe() for step in self.steps), *self.flags])

    def as_json(self) -> Json:
        """Return what was measured and done, for a record."""
        kernel = self.measurement.kernel if isinstance(self.measurement.kernel, Kernel) else None
        return (self.fit.as_json() if isinstance(self.fit, Fit) else {"sigma_mm": 0.0, "filter": "none"}) | {
            "summary": self.describe(),
            "harmonised": not self.shortfalls,
            "flags": list(self.flags),
            "kernel_name": self.measurement.kernel_name,
            "measured_in": kernel and kernel.source,
            "slice_thickness_mm": round(self.measurement.thickness_mm, 3),
            "slice_spacing_mm": round(self.measurement.spacing_mm, 3),
            "kernel": kernel and kernel.model_dump(mode="json"),
        }


@dataclass(frozen=True)
class Target:
    """What scans are to be made like. The filter is `sigma_mm`, else the `calibration`, else a fit to `reference`."""

    reference: Profile | None = None
    calibration: Calibration | None = None
    sigma_mm: float | None = None
    gaussian: bool = False
    matched: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        reference: Reference | None,
        *,
        calibration: Calibration | Path | str | None = None,
        sigma_mm: float | None = None,
        match: Sequence[str] = (),
        gaussian: bool = False,
    ) -> Self:
        """Check a user's options, and measure or load what they name. `adapt` describes them."""
        if calibration is not None and (sigma_mm is not None or gaussian):
            raise FBPError("A calibration is the whole filter, so it takes neither --sigma nor --filter gaussian.")
        if sigma_mm is not None and not abs(sigma_mm) <= _MOST_SIGMA_MM:
            raise FBPError(f"--sigma is in millimetres, from -{_MOST_SIGMA_MM:g} to {_MOST_SIGMA_MM:g}.")
        if calibration is not None or sigma_mm is not None:
            measured = None if reference is None else profile(reference)
        elif reference is None:
            raise FBPError("Give a --reference to aim at, a --calibration or a --sigma.")
        else:
            measured = measured_profile(reference, "The reference")
        loaded = Calibration.load(calibration) if isinstance(calibration, Path | str) else calibration
        matched = wanted_values((match,) if isinstance(match, str) else tuple(match), measured)
        return cls(measured, loaded, sigma_mm, gaussian, matched)

    @property
    def is_fitted(self) -> bool:
        """Whether each scan's filter is fitted to the reference."""
        return self.calibration is None and self.sigma_mm is None

    def fit(self, measurement: Measurement, cohort: Profile | None = None) -> Adaptation:
        """Return the steps for a scan. Its group in a `cohort` stands for its kernel."""
        fit = self._fit_kernel(measurement, cohort)
        flags = fit.flags if isinstance(fit, Fit) else ()
        if self.reference and self.reference.thickness_mm and "thickness" not in self.matched:
            (least, most), own = self.reference.thickness_mm, measurement.spacing_mm
            if not least / THICKNESS_SLACK <= own <= most * THICKNESS_SLACK:
                theirs = " to ".join(dict.fromkeys([f"{least:.3g}", f"{most:.3g}"]))
                flags += (f"its {own:.3g} mm slices are outside the reference's {theirs} mm",)
        return Adaptation(measurement, fit, flags, matching_steps(measurement, self.matched))

    def _fit_kernel(self, measurement: Measurement, cohort: Profile | None) -> Fit | NoFit:
        if self.sigma_mm is not None:
            return Fit(KernelFilter.gaussian(self.sigma_mm), 0) if self.sigma_mm else NoFit("σ is 0", is_in_range=True)
        if self.calibration:
            objection = self.calibration.objection(measurement)
            return NoFit(objection.reason) if objection else Fit(self.calibration.filter, 0)
        kernel = cohort.pooled(measurement) if cohort else measurement.kernel
        if isinstance(kernel, NoKernel):
            return NoFit(kernel.reason)
        groups = self.reference.groups if self.reference else ()
        fits = [fit for group in groups if (fit := fit_filter(kernel, group.kernel, gaussian=self.gaussian))]
        if not fits:
            return NoFit("the reference has no kernel that can be compared with the scan's")
        nearest = min(fits, key=lambda fit: abs(fit.fitted.sigma_mm))
        if nearest.filter and len({fit.fitted.sigma_mm > 0 for fit in fits}) > 1:
            return NoFit("its kernel lies within the reference's range", is_in_range=True)
        return nearest
