"""What a DICOM object that refers to a series needs of it: its headers, and labels in the planes of its slices."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.scans.dicom.headers import Slice
from nnunet_fbp.scans.dicom.series import Series
from nnunet_fbp.scans.grid import Grid

PRODUCT = "nnunet-fbp"
MAY_BE_EMPTY = (
    "PatientID PatientName PatientBirthDate PatientSex AccessionNumber StudyID StudyDate StudyTime "
    "ReferringPhysicianName PositionReferenceIndicator"
).split()
_REFERENCES = "SOPClassUID SOPInstanceUID SeriesInstanceUID StudyInstanceUID FrameOfReferenceUID".split()


def dataset_of(**values: object) -> pydicom.Dataset:
    """Return a dataset with some tags, by their keywords."""
    dataset = pydicom.Dataset()
    dataset.update(values)  # type: ignore[arg-type]
    return dataset


def source_headers(series: Series) -> dict[Path, pydicom.Dataset]:
    """Return each file's header, with the tags that an anonymiser may have dropped put back empty."""
    headers = {file: pydicom.dcmread(file, stop_before_pixels=True, force=True) for file in series.paths}
    for header in headers.values():
        if missing := [tag for tag in _REFERENCES if not header.get(tag)]:
            raise FBPError(f"it cannot refer to images whose {missing[0]} was removed.")
        for tag in MAY_BE_EMPTY:
            header.setdefault(tag, None)
    return dict(headers)


def source_planes(labels: sitk.Image, series: Series) -> Iterator[tuple[Slice, NDArray[np.integer]]]:
    """Yield each slice, in the order of the files and their frames, with the labels on it, however it was tilted."""
    order = {file: number for number, file in enumerate(series.paths)}
    for item in sorted(series.slices, key=lambda item: (order[item.path], item.frame)):
        grid = Grid((1, *item.shape), (*item.pixel_mm[::-1], 1.0), item.position_mm, tuple(item.axes.ravel()))
        plane = sitk.Resample(labels, grid.blank(np.uint8)[0], sitk.Transform(), sitk.sitkNearestNeighbor)
        yield item, sitk.GetArrayFromImage(plane)[0]


def patient_of(path: Path) -> str:
    """Return a file's patient ID, which is only to be compared, and never shown."""
    return str(pydicom.dcmread(path, force=True, specific_tags=["PatientID"]).get("PatientID") or "")
