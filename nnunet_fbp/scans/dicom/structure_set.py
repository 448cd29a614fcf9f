"""Labels as an RT Structure Set on the source series."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage, generate_uid
from scipy import ndimage

from nnunet_fbp._support.files import replacing
from nnunet_fbp.scans.dicom.contours import Polygon, polygons
from nnunet_fbp.scans.dicom.headers import Slice
from nnunet_fbp.scans.dicom.series import Series
from nnunet_fbp.scans.dicom.sources import MAY_BE_EMPTY, PRODUCT, dataset_of, source_headers, source_planes
from nnunet_fbp.scans.segments import Code, Segment

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # which planning systems expect of a referenced study


def write_structure_set(labels: sitk.Image, segments: Sequence[Segment], series: object, path: Path) -> None:
    """Write a structure for each organ that was found, with contours in the planes of the source slices."""
    assert isinstance(series, Series)
    with warnings.catch_warnings(action="ignore"):  # pydicom's warnings may quote patient fields.
        headers, contours = source_headers(series), defaultdict(list)
        for item, plane in source_planes(labels, series):
            boxes = dict(enumerate(ndimage.find_objects(plane), 1))
            image = _reference(headers[item.path])
            if len(series.paths) < len(series.slices):
                image.ReferencedFrameNumber = item.frame + 1
            for segment in (own for own in segments if any(map(boxes.get, own.members))):
                rows, columns = boxes[segment.members[0]] if len(segment.members) == 1 else (slice(0, None),) * 2
                outlines = polygons(np.isin(plane[rows, columns], segment.members))
                contours[segment].append([_contour(own + [columns.start, rows.start], item, image) for own in outlines])
        # A structure set needs one structure, if only an empty one.
        found = [segment for segment in segments if segment in contours] or segments[:1]
        file = _header(list(headers.values()))
        for number, segment in enumerate(found, 1):
            _add_structure(file, number, segment, [contour for own in contours[segment] for contour in own])
        file.file_meta = FileMetaDataset()
        file.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian  # An explicit length holds only 64 kB of points.
        with replacing(path) as partial:
            pydicom.dcmwrite(partial, file, enforce_file_format=True)


def _header(sources: Sequence[Dataset]) -> Dataset:
    first, now = sources[0], datetime.now()
    series = dataset_of(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=list(map(_reference, sources)))
    study = dataset_of(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=first.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    return dataset_of(
        **{tag: first.get(tag) for tag in (*MAY_BE_EMPTY, "StudyInstanceUID", "FrameOfReferenceUID")},
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=RTStructureSetStorage,
        SOPInstanceUID=generate_uid(),
        SeriesInstanceUID=generate_uid(),
        SeriesNumber=1001,
        SeriesDescription=f"{PRODUCT} organs",
        InstanceNumber=1,
        Modality="RTSTRUCT",
        OperatorsName=None,
        Manufacturer=PRODUCT,
        SoftwareVersions=version(PRODUCT),
        StructureSetLabel=PRODUCT,
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[
            dataset_of(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )


def _add_structure(file: Dataset, number: int, segment: Segment, contours: list[Dataset]) -> None:
    roi = {"ROINumber": number, "ROIName": segment.plain_name[:64], "ROIGenerationAlgorithm": "AUTOMATIC"}
    file.StructureSetROISequence.append(dataset_of(**roi, ReferencedFrameOfReferenceUID=file.FrameOfReferenceUID))
    drawn = {"ContourSequence": contours} if contours else {}
    file.ROIContourSequence.append(
        dataset_of(ReferencedROINumber=number, ROIDisplayColor=list(segment.colour), **drawn)
    )
    kind = _coded(segment.kind)
    if segment.side:
        kind.SegmentedPropertyTypeModifierCodeSequence = [_coded(segment.side)]
    observation = dataset_of(
        ObservationNumber=number,
        ReferencedROINumber=number,
        SegmentedPropertyCategoryCodeSequence=[_coded(segment.category)],
        RTROIIdentificationCodeSequence=[kind],
        RTROIInterpretedType="ORGAN" if segment.category.meaning.startswith("Anatomical") else None,
        ROIInterpreter=None,
    )
    file.RTROIObservationsSequence.append(observation)


def _contour(polygon: Polygon, item: Slice, image: Dataset) -> Dataset:
    points_mm = (polygon * item.pixel_mm[::-1]) @ item.axes[:, :2].T + item.position_mm
    contour = dataset_of(
        ContourImageSequence=[image], ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(polygon)
    )
    # The file states no value representations, so the decimals can go in as bytes. One by one they take minutes.
    text = "\\".join(map(str, points_mm.round(3).ravel().tolist()))
    contour.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode())
    return contour


def _reference(header: Dataset) -> Dataset:
    return dataset_of(ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID)


def _coded(code: Code) -> Dataset:
    return dataset_of(CodeValue=code.value, CodingSchemeDesignator=code.scheme, CodeMeaning=code.meaning)
