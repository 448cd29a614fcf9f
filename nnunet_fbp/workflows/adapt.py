"""Adapting a file or a folder of scans."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import SimpleITK as sitk

from nnunet_fbp._support.batch import Failures
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.adaptation.decision import Adaptation, decide
from nnunet_fbp.adaptation.measuring import measure, measure_cases, measured_profile, names_profile
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.outputs import Output, check_outputs, output_paths, stamp_of
from nnunet_fbp.scans.volumes import write_volume


def adapt_files(
    scans: Path,
    reference: Path | str,
    output: Path,
    failures: Failures,
    *,
    gaussian: bool = False,
    series: Sequence[str] = (),
    air_voxels: int | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Adapt a file or folder into `output`, pooling the fit within each group. Return a line for each."""
    cases = find_cases(scans, series=series, exclude=output)
    references = [] if names_profile(reference) else find_cases(reference, exclude=output)
    paths, unread = output_paths(cases, output), Failures()
    stamps = {case: stamp_of("adapt", case.place) for case in cases}
    outputs = [Output.volume(paths[case], stamps[case], is_ct=True) for case in cases]
    check_outputs(outputs, (path for case in cases + references for path in case.paths), overwrite=overwrite)
    measured = list(measure_cases(references, unread, air_voxels).values())
    unread.check()
    target = measured_profile(Profile.of(measured) if measured else reference, "The reference")
    # One scan is its own group, and need not be read twice.
    measurements = measure_cases(cases, failures, air_voxels) if len(cases) > 1 else {}
    cohort = Profile.of(list(measurements.values())) if measurements else None

    def adapt_case(case: Case) -> Adaptation:
        [scan] = case.read()
        measurement = measurements.get(case) or measure(scan.image, air_voxels)
        decision = decide(measurement, target, cohort=cohort, gaussian=gaussian)
        write_volume(decision.apply(scan.image), paths[case], scan.nifti_header, stamps[case])
        return decision

    done = failures.each([case for case in cases if case.name not in failures], "Adapting", adapt_case)
    return [f"{case.sources[0]} -> {paths[case]}: {decision.describe()}" for case, decision in done.items()]


def example_scan(scans: Path | str, measured: Profile, series: Sequence[str] = ()) -> sitk.Image | None:
    """Return a scan of the largest group among `scans`, or None if they are a profile."""
    for case in [] if names_profile(scans) else find_cases(scans, series=series):
        with suppress(FBPError):
            scan = case.read()[0].image
            if measured.pooled(measure(scan)) == measured.groups[0].kernel:
                return scan
    return None
