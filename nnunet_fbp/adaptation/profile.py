"""Profiles: the kernels of a set of scans, in a form that sites can exchange."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat

from nnunet_fbp._support.files import Schema, read_json, validate, write_json
from nnunet_fbp.kernel.edge import Edge
from nnunet_fbp.kernel.fit import fit_filter
from nnunet_fbp.kernel.measure import Kernel, NoKernel
from nnunet_fbp.kernel.spectrum import Spectrum

# The mean of GE STANDARD, Philips B and Siemens B40f, in air. The last three values lack Philips.
_SOFT_LOG_AMPLITUDE = -0.03, 0.05, 0.06, 0.01, -0.09, -0.22, -0.38, -0.56, -0.76, -0.98, -1.2, -1.43, -1.66
SOFT = Kernel(
    medium="air",
    spectrum=Spectrum(log_amplitude=_SOFT_LOG_AMPLITUDE, error=(0.02,) * len(_SOFT_LOG_AMPLITUDE), patches=3000),
    edge=Edge(log_contrast=0.03, error=0.08),
)
# A scan joins a group within this many tolerances of it; DICOM naming the same kernel allows more.
_JOIN_UNNAMED, _JOIN_NAMED = 1.4, 2.0


@dataclass(frozen=True)
class Measurement:
    """One scan's kernel, or the reason that it has none, with what its header says."""

    kernel: Kernel | NoKernel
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
        if fit is None or fit.filter is None:
            kind = "a typical soft-tissue kernel"
        else:
            sigma_mm = fit.filter.sigma_mm
            kind = f"{'sharper' if sigma_mm > 0 else 'softer'} than a soft-tissue kernel by σ = {abs(sigma_mm):.2f} mm"
        name = f" ({self.name!r})" if self.name else ""
        return f"{_scans(self.scans)}{name}: {kind}, measured in {self.kernel.source}"


class Profile(Schema):
    """The kernels of some scans, largest group first. It holds no image data, file name or patient field."""

    format: Literal["nnunet-fbp-profile"]
    version: Literal[1]
    groups: tuple[Group, ...] = Field(max_length=1000)
    unmeasured: dict[str, int] = {}
    thickness_mm: tuple[PositiveFloat, PositiveFloat] | None = None
    orientation: str | None = Field(default=None, pattern="^[LRPASI]{3}$")

    @classmethod
    def of(cls, measurements: Sequence[Measurement]) -> Self:
        """Sort scans into groups, and pool each group's kernel."""
        thicknesses = [round(m.thickness_mm, 3) for m in measurements]
        orientations = {m.orientation for m in measurements}
        return cls(
            format="nnunet-fbp-profile",
            version=1,
            groups=_groups(measurements),
            unmeasured=Counter(m.kernel.reason for m in measurements if isinstance(m.kernel, NoKernel)),
            thickness_mm=(min(thicknesses), max(thicknesses)),
            orientation=orientations.pop() if len(orientations) == 1 else None,
        )

    @classmethod
    def soft(cls) -> Self:
        """Return the built-in profile of a typical soft-tissue kernel."""
        return cls(format="nnunet-fbp-profile", version=1, groups=(Group(kernel=SOFT, scans=0, name="soft"),))

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read a profile's file."""
        return validate(cls, {key: value for key, value in read_json(Path(path)).items() if key != "stamp"}, path)

    def save(self, path: Path | str, stamp: str = "") -> None:
        """Write the profile as JSON. A `stamp` lets the command that wrote the file know it again."""
        write_json(self.model_dump(mode="json") | ({"stamp": stamp} if stamp else {}), Path(path))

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
            limit_mm = fit.tolerance_mm * (_JOIN_NAMED if named else _JOIN_UNNAMED)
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
            groups[number] = Group(kernel=_pool(members[number]), scans=len(members[number]), name=name)
    return tuple(sorted(groups, key=lambda group: -group.scans))


def _rank(kernel: Kernel) -> tuple[int, int]:
    return ("air", "tissue", None).index(kernel.medium), -kernel.spectrum.patches if kernel.spectrum else 0


def _pool(kernels: Sequence[Kernel]) -> Kernel:
    """Return the mean kernel, from the medium of the first, which is the best."""
    medium, spectrum, edge = kernels[0].medium, None, None
    if spectra := [k.spectrum for k in kernels if k.spectrum and k.medium == medium]:
        count = min(len(s.error) for s in spectra)
        mean, error = _mean([s.log_amplitude[:count] for s in spectra], [s.error[:count] for s in spectra])
        spectrum = Spectrum.of(np.array(mean), np.array(error), sum(s.patches for s in spectra))
    if edges := [k.edge for k in kernels if k.edge]:
        mean, error = _mean([[e.log_contrast] for e in edges], [[e.error] for e in edges])
        edge = Edge(log_contrast=round(mean[0], 3), error=round(error[0], 3))
    return Kernel(medium=medium, spectrum=spectrum, edge=edge)


def _mean(values: Sequence[Sequence[float]], errors: Sequence[Sequence[float]]) -> tuple[list[float], list[float]]:
    """Return the mean and its standard error, from the scans' own errors and their scatter."""
    variance = np.mean(np.square(errors), 0) + np.var(values, 0)
    return np.mean(values, 0).tolist(), np.sqrt(variance / len(values)).tolist()
