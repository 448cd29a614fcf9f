"""Profiles: the kernels of a set of scans, in a form that sites can exchange."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat

from nnunet_fbp._support.files import Schema, optional, read_stamped, write_stamped
from nnunet_fbp.kernel.edge import Contrast
from nnunet_fbp.kernel.evidence import Curve
from nnunet_fbp.kernel.fit import fit_filter
from nnunet_fbp.kernel.measure import Kernel, NoKernel
from nnunet_fbp.kernel.spectrum import Spectrum

# The mean of GE STANDARD, Philips B and Siemens B40f. The last three values in air lack Philips.
_SOFT_AIR = -0.03, 0.05, 0.06, 0.01, -0.09, -0.22, -0.38, -0.56, -0.76, -0.98, -1.2, -1.43, -1.66
_SOFT_TISSUE = 0.0, 0.03, 0.03, 0.0, -0.05, -0.14, -0.26, -0.42, -0.62, -0.85
SOFT = Kernel(
    medium="air",
    spectrum=Spectrum(log_amplitude=_SOFT_AIR, error=(0.02,) * len(_SOFT_AIR), patches=3000),
    tissue=Spectrum(log_amplitude=_SOFT_TISSUE, error=(0.02,) * len(_SOFT_TISSUE), patches=1347),
    skin=Contrast(log_contrast=(-0.01, -0.08, -0.28, -0.77), error=(0.02, 0.03, 0.05, 0.08)),
    lung=Contrast(log_contrast=(-0.08, -0.31, -0.62, -1.04), error=(0.02, 0.03, 0.05, 0.08)),
    pixel_mm=0.686,
)
# A scan joins a group from which it is not proven to differ, or by little if DICOM names the same kernel.
_JOIN_UNNAMED_MM, _JOIN_NAMED_MM = 0.3, 0.42


@dataclass(frozen=True)
class Measurement:
    """One scan's kernel, or the reason that it has none, with what its header says.

    `spacing_mm` is between slices. `thickness_mm` is the same, unless DICOM tells the slices' own.
    """

    kernel: Kernel | NoKernel
    spacing_mm: float
    thickness_mm: float
    orientation: str
    kernel_name: str | None = None


class Group(Schema):
    """Scans that share a kernel."""

    kernel: Kernel
    scans: int = Field(ge=0)
    name: str | None = Field(default=None, max_length=64)

    def describe(self) -> str:
        """Return the group in plain words."""
        fit = fit_filter(self.kernel, SOFT)
        if fit is None or abs(sigma_mm := fit.fitted.sigma_mm) <= _JOIN_UNNAMED_MM:
            kind = "a typical soft-tissue kernel"
        else:
            kind = f"{'sharper' if sigma_mm > 0 else 'softer'} than a soft-tissue kernel by σ = {abs(sigma_mm):.2f} mm"
        name = f" ({self.name!r})" if self.name else ""
        return f"{_scans(self.scans)}{name}: {kind}, measured in {self.kernel.source}"


class Profile(Schema):
    """The kernels of some scans, largest group first. It holds no image data, file name or patient field."""

    format: Literal["nnunet-fbp-profile"]
    version: Literal[1, 2]
    groups: tuple[Group, ...] = Field(max_length=1000)
    unmeasured: dict[str, int] = {}
    thickness_mm: tuple[PositiveFloat, PositiveFloat] | None = None  # the range of the spacing between slices
    slice_thickness_mm: float | None = optional(gt=0, le=30)  # the median
    orientation: str | None = Field(default=None, pattern="^[LRPASI]{3}$")

    @classmethod
    def of(cls, measurements: Sequence[Measurement]) -> Self:
        """Sort scans into groups, and pool each group's kernel."""
        spacings = [round(m.spacing_mm, 3) for m in measurements]
        orientations = {m.orientation for m in measurements}
        return cls(
            format="nnunet-fbp-profile",
            version=2,
            groups=_groups(measurements),
            unmeasured=Counter(m.kernel.reason for m in measurements if isinstance(m.kernel, NoKernel)),
            thickness_mm=(min(spacings), max(spacings)),
            slice_thickness_mm=round(median(m.thickness_mm for m in measurements), 3),
            orientation=orientations.pop() if len(orientations) == 1 else None,
        )

    @classmethod
    def soft(cls) -> Self:
        """Return the built-in profile of a typical soft-tissue kernel."""
        return cls(format="nnunet-fbp-profile", version=2, groups=(Group(kernel=SOFT, scans=0, name="soft"),))

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read a profile's file."""
        return read_stamped(cls, Path(path))

    def save(self, path: Path | str, stamp: str = "") -> None:
        """Write the profile as JSON. A `stamp` lets the command that wrote the file know it again."""
        write_stamped(self, Path(path), stamp)

    def describe(self) -> list[str]:
        """Return one line of plain words for each group, and for each reason that scans have no kernel."""
        unmeasured = [f"{_scans(count)}: not measured, as {reason}" for reason, count in self.unmeasured.items()]
        return [group.describe() for group in self.groups] + unmeasured

    def pooled(self, measurement: Measurement) -> Kernel | NoKernel:
        """Return the kernel of the scan's group, which is surer than the scan's own."""
        number = _nearest_group(measurement, self.groups)
        return measurement.kernel if number is None else self.groups[number].kernel


def _scans(count: int) -> str:
    return f"{count} scan{'' if count == 1 else 's'}"


def _nearest_group(measurement: Measurement, groups: Sequence[Group]) -> int | None:
    if isinstance(measurement.kernel, NoKernel):
        return None
    distances = {}
    for number, group in enumerate(groups):
        named = bool(group.name and measurement.kernel_name)
        fit = fit_filter(measurement.kernel, group.kernel)
        if fit and not (named and group.name != measurement.kernel_name):
            limit_mm = _JOIN_NAMED_MM if named else 0 if fit.filter else _JOIN_UNNAMED_MM
            if abs(fit.fitted.sigma_mm) <= limit_mm:
                distances[number] = abs(fit.fitted.sigma_mm)
    return min(distances, key=distances.__getitem__, default=None)


def _groups(measurements: Sequence[Measurement]) -> tuple[Group, ...]:
    measured = [(m.kernel, m) for m in measurements if isinstance(m.kernel, Kernel)]
    # The best measurements found the groups, whatever the files are called.
    measured.sort(key=lambda pair: (_rank(pair[0]), pair[0].model_dump_json()))
    groups: list[Group] = []
    members: list[list[Kernel]] = []
    for kernel, measurement in measured:
        number = _nearest_group(measurement, groups)
        if number is None:
            groups.append(Group(kernel=kernel, scans=1, name=measurement.kernel_name))
            members.append([kernel])
        else:
            members[number].append(kernel)
            name = groups[number].name or measurement.kernel_name
            groups[number] = Group(kernel=pool(members[number]), scans=len(members[number]), name=name)
    return tuple(sorted(groups, key=lambda group: -group.scans))


def _rank(kernel: Kernel) -> tuple[int, int]:
    return ("air", "tissue", None).index(kernel.medium), -kernel.spectrum.patches if kernel.spectrum else 0


def pool(kernels: Sequence[Kernel]) -> Kernel:
    """Return the mean of some scans' kernels, in each medium and edge that any of them shows."""
    spectra, edges = {}, {}
    for medium in {medium for kernel in kernels for medium in kernel.spectra}:
        own = [kernel.spectra[medium] for kernel in kernels if medium in kernel.spectra]
        count = min(len(s.error) for s in own)
        mean, error = _mean([s.log_amplitude[:count] for s in own], [s.error[:count] for s in own])
        spectra[medium] = Spectrum.of(mean, error, sum(s.patches for s in own))
    for kind in {kind for kernel in kernels for kind in kernel.edges}:
        found = [kernel.edges[kind] for kernel in kernels if kind in kernel.edges]
        edges[kind] = Contrast.of(*_mean([e.log_contrast for e in found], [e.error for e in found]))
    sizes, levels = (
        [value for kernel in kernels if (value := getattr(kernel, key))] for key in ("pixel_mm", "noise_hu")
    )
    return Kernel.of(spectra, edges, *(median(values) if values else None for values in (sizes, levels)))


def _mean(values: Sequence[Sequence[float]], errors: Sequence[Sequence[float]]) -> tuple[Curve, Curve]:
    """Return the mean and its standard error, from the scans' own errors and their scatter."""
    variance = np.mean(np.square(errors), 0) + np.var(values, 0)
    return np.mean(values, 0), np.sqrt(variance / len(values))
