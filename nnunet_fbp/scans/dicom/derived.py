"""A changed scan as a new CT series in its source's study."""

from copy import deepcopy
from datetime import datetime
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from numpy.typing import ArrayLike
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid
from pydicom.valuerep import format_number_as_ds

from nnunet_fbp._support.files import replacing
from nnunet_fbp.scans.dicom.headers import Slice
from nnunet_fbp.scans.dicom.series import Series
from nnunet_fbp.scans.dicom.sources import MAY_BE_EMPTY, dataset_of
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.scan import THICKNESS_TAG

# What was true only of the source's own pixels or frames
_DROPPED = (
    "PixelPaddingValue PixelPaddingRangeLimit SmallestImagePixelValue LargestImagePixelValue IconImageSequence "
    "SmallestPixelValueInSeries LargestPixelValueInSeries SliceLocation NumberOfFrames RealWorldValueMappingSequence "
    "SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence DimensionOrganizationSequence "
    "DimensionIndexSequence PresentationLUTShape ModalityLUTSequence SpacingBetweenSlices"
).split()
_MAY_BE_EMPTY = *MAY_BE_EMPTY, "Manufacturer", "PatientPosition", "KVP", "AcquisitionNumber"
_SERIES_NUMBERS_ABOVE = 1000


def slice_paths(folder: Path, count: int) -> list[Path]:
    """Return the files of a series."""
    return [folder / f"{number:05}.dcm" for number in range(1, count + 1)]


def write_derived_series(scan: sitk.Image, series: object, derivation: str, stamp: str, folder: Path) -> None:
    """Write each slice with the header of the nearest one in `series`, new UIDs, and the `derivation` in words."""
    assert isinstance(series, Series)
    grid, voxels, now = Grid.of(scan), sitk.GetArrayViewFromImage(scan), datetime.now()
    shared = {
        "SOPClassUID": CTImageStorage,
        "SeriesInstanceUID": generate_uid(),
        "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
        "DerivationDescription": f"{derivation.replace('σ', 'sigma')[:900]} ({stamp})".encode(
            "ascii", "replace"
        ).decode(),
        "ConvolutionKernel": "HARMONISED",
        "SeriesDescription": f"{series.description[:52]} harmonised".strip(),
        "ImageOrientationPatient": _decimals(np.reshape(grid.direction, (3, 3)).T[:2].ravel()),
        "PixelSpacing": _decimals(grid.spacing_mm[1::-1]),
        "SliceThickness": scan.GetMetaData(THICKNESS_TAG) if scan.HasMetaDataKey(THICKNESS_TAG) else None,
        "RescaleSlope": 1,
        "RescaleIntercept": 0,
        "RescaleType": "HU",
    }
    shared |= {f"{what}Date": f"{now:%Y%m%d}" for what in ("Series", "InstanceCreation")}
    shared |= {f"{what}Time": f"{now:%H%M%S}" for what in ("Series", "InstanceCreation")}
    made_up = {"StudyInstanceUID": generate_uid(), "FrameOfReferenceUID": generate_uid()}
    heights, source, header = np.array([item.height_mm for item in series.slices]), None, Dataset()
    for number, path in enumerate(slice_paths(folder, len(voxels))):
        position = scan.TransformIndexToPhysicalPoint((0, 0, number))
        nearest = series.slices[int(np.abs(heights - series.slices[0].normal @ position).argmin())]
        if nearest.path != source:
            source, header = nearest.path, _inherited(nearest.path)
        file = deepcopy(header)
        file.update(dataset_of(**{tag: uid for tag, uid in made_up.items() if not header.get(tag)}))
        file.update(dataset_of(**shared, InstanceNumber=number + 1, ImagePositionPatient=_decimals(position)))
        file.SeriesNumber = (int(header.get("SeriesNumber") or 0) + _SERIES_NUMBERS_ABOVE) % 2**31
        if nearest.uid:
            file.SourceImageSequence = [_reference(header, nearest, is_frame=len(series.paths) < len(series.slices))]
        file.file_meta = FileMetaDataset()
        file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        file.set_pixel_data(np.rint(voxels[number]).clip(-(2**15), 2**15 - 1).astype(np.int16), "MONOCHROME2", 16)
        with replacing(path) as partial:
            pydicom.dcmwrite(partial, file, enforce_file_format=True)


def _inherited(path: Path) -> Dataset:
    """Return the public tags of a source file that still hold."""
    source, header = pydicom.dcmread(path, stop_before_pixels=True, force=True), Dataset()
    header.update(
        {element.tag: element for element in source if element.tag.element and element.keyword not in _DROPPED}
    )
    header.remove_private_tags()
    for tag in _MAY_BE_EMPTY:
        header.setdefault(tag, None)
    return header


def _reference(header: Dataset, item: Slice, *, is_frame: bool) -> Dataset:
    reference = Dataset()
    reference.ReferencedSOPClassUID = header.get("SOPClassUID", CTImageStorage)
    reference.ReferencedSOPInstanceUID = item.uid
    if is_frame:
        reference.ReferencedFrameNumber = item.frame + 1
    reference.PurposeOfReferenceCodeSequence = [
        dataset_of(
            CodeValue="121322", CodingSchemeDesignator="DCM", CodeMeaning="Source image for image processing operation"
        )
    ]
    return reference


def _decimals(values: ArrayLike) -> list[str]:
    return [format_number_as_ds(round(value, 7)) for value in np.ravel(values).tolist()]
