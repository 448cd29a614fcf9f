"""Measuring the organs of scans, in label maps from any tool."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import SimpleITK as sitk

from nnunet_fbp._support.batch import Failures
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json
from nnunet_fbp.adaptation.calibration import Calibration
from nnunet_fbp.adaptation.decision import Target
from nnunet_fbp.adaptation.measuring import Reference, measure_scan
from nnunet_fbp.adaptation.steps import Match
from nnunet_fbp.evaluation.runs import Run, description_of
from nnunet_fbp.model.labels import Labels, Organs
from nnunet_fbp.model.parts import dataset_of
from nnunet_fbp.predict.measurements import Densities, measure_organs, table_rows
from nnunet_fbp.scans.cases import Case, as_labels, read_labels
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.given import GivenScan, as_scan
from nnunet_fbp.scans.grid import Grid

ReadImage = Callable[[], sitk.Image]


@dataclass(frozen=True)
class _Subject:
    """A scan with its label map, or else with a mask for each organ."""

    name: str
    scan: ReadImage
    labels: ReadImage | None
    masks: tuple[Case, ...] = ()


def measure(
    scans: GivenScan,
    labels: GivenScan,
    *,
    reference: Reference | None = None,
    calibration: Calibration | Path | str | None = None,
    sigma_mm: float | None = None,
    match: Sequence[Match] = (),
    gaussian: bool = False,
    model: Path | str | None = None,
    series: Sequence[str] = (),
    failures: Failures | None = None,
) -> list[Json]:
    """Measure each organ's volume and density, as they would be under another kernel if one is given.

    LAA-950 is the share of an organ's voxels below -950 HU, and Perc15 their 15th percentile. Padding is left out.

    Args:
        scans: One scan in any kind that `Predictor.run` takes, or a folder of scans.
        labels: Its label map, or a folder with a label map, or a folder of organ masks, under each scan's name.
        reference: The kernel to harmonise to. It, `calibration`, `sigma_mm`, `match` and `gaussian` are as in `adapt`.
        model: Names the labels, in place of a dataset.json beside them.
        series: Keeps only DICOM series that match one of these.
        failures: Collects the scans that cannot be measured, which are otherwise an error.

    Returns:
        A row for each case and organ, with the keys that docs/measuring.md lists.

    Raises:
        FBPError: If a scan is not in HU, has no label map, or has one on another grid.

    Example:
        >>> row = measure("scans", "labels")[0]
        >>> row["case"], row["organ"], row["mean_hu"] < -600
        ('phantom', 'lung_left', True)
    """
    options = reference, calibration, sigma_mm, match or None, gaussian or None
    is_harmonised = any(option is not None for option in options)
    target = (
        Target.of(reference, calibration=calibration, sigma_mm=sigma_mm, match=match, gaussian=gaussian)
        if is_harmonised
        else None
    )
    run = Run(Path(labels)) if isinstance(labels, Path | str) else None
    description = dataset_of(model) if model else description_of(run) if run else {}
    organs = Labels.from_dataset(description).organs if "labels" in description else None
    if isinstance(scans, Path | str):
        cases = find_cases(scans, series=series, exclude=run.path if run and run.path.is_dir() else None)
        readers = {case.name: partial(_read_ct, case) for case in cases if not (run and case.place == run.path)}
    else:
        readers = {"scan": partial(_given, scans)}
    if len(readers) > 1 and not (run and run.path.is_dir()):
        raise FBPError(f"There are {len(readers)} scans, so the labels must be a folder.")
    subjects = [_subject(name, read, run or labels, is_only=len(readers) == 1) for name, read in readers.items()]
    noted = Failures() if failures is None else failures
    measured = noted.each(subjects, "Measuring", partial(_measure, organs=organs, target=target, run=run))
    if failures is None:
        noted.check()
    return table_rows({subject.name: found for subject, found in measured.items()})


def _read_ct(case: Case) -> sitk.Image:
    return case.read()[0].image


def _given(scan: GivenScan) -> sitk.Image:
    return as_scan(scan).image


def _subject(name: str, scan: ReadImage, labels: Run | GivenScan, *, is_only: bool) -> _Subject:
    if not isinstance(labels, Run):
        return _Subject(name, scan, lambda: as_labels(as_scan(labels, is_ct=False).image))
    maps = list(labels.cases.values())
    if name in labels.cases or (is_only and len(maps) == 1):
        return _Subject(name, scan, partial(labels.labels, name if name in labels.cases else maps[0].name))
    masks = [case for case in maps if case.place.parent == labels.path / name]
    return _Subject(
        name, scan, None, tuple(masks or (case for case in maps * is_only if case.place.parent == labels.path))
    )


def _measure(subject: _Subject, organs: Organs | None, target: Target | None, run: Run | None) -> dict[str, Json]:
    if not (subject.labels or subject.masks):
        raise FBPError(f"{run and run.path} holds no label map of this name.")
    with ThreadPoolExecutor(1) as beside:
        labels = beside.submit(subject.labels) if subject.labels else None
        scan = subject.scan()
        densities = Densities.of(scan, target.fit(measure_scan(scan)) if target else None)
    if labels:
        return measure_organs(_on_grid(labels.result(), scan), organs, densities)
    found: dict[str, Json] = {}
    for case in subject.masks:
        mask = _on_grid(read_labels(case.sources[0]).image, scan)
        if sitk.GetArrayViewFromImage(mask).max() > 1:
            raise FBPError(f"no label map has this name, and {case.place.name} is not the mask of one organ.")
        found |= measure_organs(mask, {case.place.name.split(".")[0]: (1,)}, densities)
    return found


def _on_grid(labels: sitk.Image, scan: sitk.Image) -> sitk.Image:
    """Return a label map in its scan's orientation, since some tools write their own."""
    grid = Grid.of(scan)
    labels = labels if Grid.of(labels).orientation == grid.orientation else sitk.DICOMOrient(labels, grid.orientation)
    if not grid.matches(Grid.of(labels)):
        raise FBPError("its labels are on another grid: their shapes, spacings, origins or directions differ.")
    return grid.placed(labels)
