"""Adapting a file or a folder of scans."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from nnunet_fbp._support.batch import Failures
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import write_json
from nnunet_fbp.adaptation.decision import Adaptation, Target
from nnunet_fbp.adaptation.measuring import measure_cases, measure_scan, names_profile
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.scans.archives import on_disk
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.outputs import Output, check_outputs, output_paths, record_path, stamp_of
from nnunet_fbp.scans.scan import Scan
from nnunet_fbp.scans.volumes import ending_of, stem_of, write_volume

_SLICE_FILES = f"{'[0-9]' * 5}.dcm"


def adapt_files(
    scans: Path,
    reference: Path | str | None,
    output: Path,
    failures: Failures,
    *,
    series: Sequence[str] = (),
    air_voxels: int | None = None,
    dicom: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> list[str]:
    """Adapt a file or folder into `output`, pooling the fit within each group. Return a line for each.

    With `dicom`, a DICOM series gives a folder with a derived one. `options` are those of `Target.of`.
    """
    cases = find_cases(scans, series=series, exclude=output)
    references = [] if reference is None or names_profile(reference) else find_cases(reference, exclude=output)
    if dicom and ending_of(output):
        raise FBPError(f"With --dicom, {output} must be a folder.")
    results = {case: _Result(case, path, dicom and case.is_dicom) for case, path in output_paths(cases, output).items()}
    outputs = (output for result in results.values() for output in result.outputs())
    check_outputs(outputs, (path for case in cases + references for path in case.paths), overwrite=overwrite)
    measured = list(measure_cases(references, unread := Failures(), air_voxels).values())
    unread.check()
    target = Target.of(Profile.of(measured) if measured else reference, **options)
    # One scan is its own group, and need not be read twice.
    measurements = measure_cases(cases, failures, air_voxels) if len(cases) > 1 and target.is_fitted else {}
    cohort = Profile.of(list(measurements.values())) if measurements else None

    def adapt_case(case: Case) -> Adaptation:
        [scan] = case.read()
        adaptation = target.fit(measurements.get(case) or measure_scan(scan.image, air_voxels), cohort)
        results[case].write(scan, adaptation, target)
        return adaptation

    done = failures.each([case for case in cases if case.name not in failures], "Adapting", adapt_case)
    return [f"{case.sources[0]} -> {results[case].place}: {found.describe()}" for case, found in done.items()]


@dataclass(frozen=True)
class _Result:
    """A case's adapted `volume` or, if it `is_series`, the folder of the same name, with a record beside it."""

    case: Case
    volume: Path
    is_series: bool

    @property
    def record(self) -> Path:
        return record_path(self.volume.parent, stem_of(self.volume))

    @property
    def place(self) -> Path:
        return self.record.with_suffix("") if self.is_series else self.volume

    @property
    def stamp(self) -> str:
        return stamp_of("adapt", self.case.place)

    def outputs(self) -> Iterator[Output]:
        if self.is_series:
            yield from (Output.stamped(path, self.stamp) for path in self.place.glob(_SLICE_FILES))
        else:
            yield Output.volume(self.volume, self.stamp, is_ct=True)
        yield Output.stamped(self.record, self.stamp)

    def write(self, scan: Scan, adaptation: Adaptation, target: Target) -> None:
        image = adaptation.apply(scan.image)
        self.record.unlink(missing_ok=True)
        if self.is_series:
            from nnunet_fbp.scans.dicom.derived import write_derived_series

            for stale in self.place.glob(_SLICE_FILES):
                stale.unlink()
            with on_disk(self.case.sources[0]) as series:
                write_derived_series(image, series, adaptation.describe(), self.stamp, self.place)
        else:
            write_volume(image, self.volume, scan.nifti_header, self.stamp)
        applied = adaptation.filter
        record = {"format": "nnunet-fbp-adaptation", "version": 1, "stamp": self.stamp, "case": self.case.name}
        record |= {"source": [source.manifest() for source in self.case.sources], "adaptation": adaptation.as_json()}
        record |= {"gain": applied and applied.gain[::5].round(4).tolist(), "offset_hu": applied and applied.offset_hu}
        for name, value in (("reference", target.reference), ("calibration", target.calibration)):
            record[name] = value and value.model_dump(mode="json")
        write_json(record, self.record)


def example_scan(scans: Path | str, measured: Profile, series: Sequence[str] = ()) -> sitk.Image | None:
    """Return a scan of the largest group among `scans`, or None if they are a profile."""
    for case in [] if names_profile(scans) else find_cases(scans, series=series):
        with suppress(FBPError):
            scan = case.read()[0].image
            if measured.pooled(measure_scan(scan)) == measured.groups[0].kernel:
                return scan
    return None
