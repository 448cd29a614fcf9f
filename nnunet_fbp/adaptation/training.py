"""The adaptation of training scans, as the plans store it."""

from collections import Counter
from typing import Literal, Self

import numpy as np
import SimpleITK as sitk

from nnunet_fbp._support.files import Schema, optional
from nnunet_fbp.adaptation.decision import Target
from nnunet_fbp.adaptation.measuring import stack_of
from nnunet_fbp.adaptation.profile import Group, Measurement, Profile
from nnunet_fbp.adaptation.steps import Match, filter_scan, matching_steps
from nnunet_fbp.kernel.filtering import KernelFilter
from nnunet_fbp.kernel.fit import filtered, fit_filter
from nnunet_fbp.kernel.histogram import match_histogram, quantiles
from nnunet_fbp.kernel.measure import Kernel
from nnunet_fbp.scans.grid import Grid

Method = Literal["fbp", "gaussian", "common", "augment", "none", "histogram", "blur"]
AUGMENTED_SIGMA_MM = -0.6, 0.8  # the range of filters that kernel augmentation draws from


class TrainingAdaptation(Schema):
    """A method of adaptation with all that it needs. It names no case and no path."""

    method: Method
    training: Profile
    target: Profile | None = None
    blur_sigma_mm: float | None = None
    target_quantiles: tuple[float, ...] | None = None
    matched: dict[Match, float] | None = optional()  # the target's thickness or noise, if the user asked for them

    @property
    def _blur(self) -> KernelFilter | None:
        return KernelFilter.gaussian(self.blur_sigma_mm) if self.blur_sigma_mm else None

    def toward(self, target: Profile) -> Self:
        """Return the adaptation that aims at a profile's largest group."""
        return self.model_copy(update={"target": target.model_copy(update={"groups": target.groups[:1]})})

    def filter_for(self, measurement: Measurement) -> KernelFilter | None:
        """Return a training scan's filter. Only smoothing is faithful, so a softer scan is left alone."""
        if self.target is None:
            return self._blur
        found = Target(self.target, gaussian=self.method == "gaussian").fit(measurement, self.training).filter
        return found if found and found.sigma_mm > 0 else None

    def apply(
        self, scan: sitk.Image, kernel_filter: KernelFilter | None, whole: sitk.Image | None = None
    ) -> sitk.Image:
        """Return a training scan, or some slices of the scan `whole`, as the network will see it."""
        if self.target_quantiles:
            own, target = quantiles(stack_of(scan if whole is None else whole)), np.array(self.target_quantiles)
            return Grid.of(scan).image(match_histogram(sitk.GetArrayViewFromImage(scan), own, target))
        return filter_scan(scan, kernel_filter) if kernel_filter else scan

    def match(self, scan: sitk.Image, measurement: Measurement) -> sitk.Image:
        """Return a filtered training scan with the thickness and the noise that are `matched`."""
        for step in matching_steps(measurement, {str(name): value for name, value in (self.matched or {}).items()}):
            scan = step.apply(scan)
        return scan

    def trained_profile(self) -> Profile:
        """Return the range of kernels that the network will have seen."""
        counts: Counter[Kernel] = Counter()
        for group in self.training.groups:
            for kernel in self._after(group.kernel):
                counts[kernel] += group.scans
        groups = tuple(Group(kernel=kernel, scans=scans) for kernel, scans in counts.most_common())
        return self.training.model_copy(update={"groups": groups, "orientation": None})

    def _after(self, kernel: Kernel) -> list[Kernel]:
        if self.blur_sigma_mm:
            return [filtered(kernel, KernelFilter.gaussian(self.blur_sigma_mm))]
        if self.method == "augment":
            return [kernel, *(filtered(kernel, KernelFilter.gaussian(mm)) for mm in AUGMENTED_SIGMA_MM)]
        fit = fit_filter(kernel, self.target.groups[0].kernel) if self.target else None
        return [
            self.target.groups[0].kernel if self.target and fit and fit.filter and fit.filter.sigma_mm > 0 else kernel
        ]
