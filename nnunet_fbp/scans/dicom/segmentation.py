"""Labels as a DICOM Segmentation that refers to the source images."""

import warnings
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.sr.codedict import codes

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import replacing
from nnunet_fbp.scans.dicom.series import Series
from nnunet_fbp.scans.grid import Grid

_PRODUCT = "nnunet-fbp"
_MAY_BE_EMPTY = "PatientID PatientName PatientBirthDate PatientSex AccessionNumber StudyID StudyDate StudyTime".split()
_REFERENCES = "SOPClassUID SOPInstanceUID SeriesInstanceUID StudyInstanceUID FrameOfReferenceUID".split()


def write_dicom_seg(labels: sitk.Image, names: Mapping[str, int], series: object, path: Path) -> None:
    """Write one segment for each label, with frames in the planes of the source slices, however they were tilted."""
    assert isinstance(series, Series)
    # The libraries' warnings and errors may quote patient fields.
    with warnings.catch_warnings(action="ignore"):
        sources = [pydicom.dcmread(file, stop_before_pixels=True, force=True) for file in series.paths]
        for source in sources:
            if missing := [tag for tag in _REFERENCES if not source.get(tag)]:
                raise FBPError(f"a DICOM-SEG cannot refer to images whose {missing[0]} was removed.")
            for tag in _MAY_BE_EMPTY:
                source.setdefault(tag, None)
        number_of = np.zeros(max(names.values()) + 1, np.uint8 if len(names) < 256 else np.uint16)
        number_of[list(names.values())] = range(1, len(names) + 1)
        planes, file_order = [], {file: number for number, file in enumerate(series.paths)}
        for item in sorted(series.slices, key=lambda item: (file_order[item.path], item.frame)):
            grid = Grid((1, *item.shape), (*item.pixel_mm[::-1], 1.0), item.position_mm, tuple(item.axes.ravel()))
            plane = sitk.Resample(
                labels, grid.image(np.zeros(grid.shape_zyx, np.uint8)), sitk.Transform(), sitk.sitkNearestNeighbor
            )
            planes.append(number_of[sitk.GetArrayViewFromImage(plane)[0]])
        try:
            segmentation = hd.seg.Segmentation(
                source_images=sources,
                pixel_array=np.array(planes),
                segmentation_type=hd.seg.SegmentationTypeValues.BINARY,
                segment_descriptions=[_description(number, name) for number, name in enumerate(names, start=1)],
                series_instance_uid=hd.UID(),
                series_number=1000,
                sop_instance_uid=hd.UID(),
                instance_number=1,
                manufacturer=_PRODUCT,
                manufacturer_model_name=_PRODUCT,
                software_versions=version(_PRODUCT),
                device_serial_number="none",
            )
        except (ValueError, AttributeError, TypeError) as error:
            raise FBPError(f"the series' headers do not allow a DICOM-SEG ({type(error).__name__}).") from None
        with replacing(path) as partial:
            segmentation.save_as(partial)


def _description(number: int, name: str) -> hd.seg.SegmentDescription:
    return hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=name[:64],
        segmented_property_category=codes.SCT.AnatomicalStructure,
        segmented_property_type=codes.SCT.Tissue,
        algorithm_type=hd.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            _PRODUCT, codes.DCM.ArtificialIntelligence, version(_PRODUCT)
        ),
    )
