"""Labels as a DICOM Segmentation that refers to the source images."""

import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from pydicom.sr.codedict import codes

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import replacing
from nnunet_fbp.scans.dicom.series import Series
from nnunet_fbp.scans.dicom.sources import PRODUCT, source_headers, source_planes
from nnunet_fbp.scans.segments import Segment


def write_dicom_seg(labels: sitk.Image, segments: Sequence[Segment], series: object, path: Path) -> None:
    """Write frames in the planes of the source slices. A region's segment holds all its members, so some overlap."""
    assert isinstance(series, Series)
    # The libraries' warnings and errors may quote patient fields.
    with warnings.catch_warnings(action="ignore"):
        sources, planes = (
            list(source_headers(series).values()),
            np.array([own for _, own in source_planes(labels, series)]),
        )
        for source in sources:
            source.SliceThickness = series.slices[0].thickness_mm or round(labels.GetSpacing()[2], 4)
        pixels: NDArray[Any]
        if any(len(segment.members) > 1 for segment in segments):
            pixels = np.stack([np.isin(planes, segment.members) for segment in segments], -1).view(np.uint8)
        else:
            numbers = np.zeros(np.iinfo(planes.dtype).max + 1, planes.dtype)
            numbers[[segment.members[0] for segment in segments]] = range(1, len(segments) + 1)
            pixels = numbers[planes]
        try:
            segmentation = hd.seg.Segmentation(
                source_images=sources,
                pixel_array=pixels,
                segmentation_type=hd.seg.SegmentationTypeValues.BINARY,
                segment_descriptions=[_description(number, own) for number, own in enumerate(segments, start=1)],
                series_instance_uid=hd.UID(),
                series_number=1000,
                sop_instance_uid=hd.UID(),
                instance_number=1,
                manufacturer=PRODUCT,
                manufacturer_model_name=PRODUCT,
                software_versions=version(PRODUCT),
                device_serial_number="none",
                content_label="ORGANS",
                series_description=f"{PRODUCT} organs",
                specific_character_set="ISO_IR 192",
            )
        except (ValueError, AttributeError, TypeError) as error:
            raise FBPError(f"the series' headers do not allow a DICOM-SEG ({type(error).__name__}).") from None
        with replacing(path) as partial:
            segmentation.save_as(partial)


def _description(number: int, segment: Segment) -> hd.seg.SegmentDescription:
    description = hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=segment.plain_name[:64],
        segmented_property_category=hd.sr.CodedConcept(*segment.category),
        segmented_property_type=hd.sr.CodedConcept(*segment.kind),
        algorithm_type=hd.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            PRODUCT, codes.DCM.ArtificialIntelligence, version(PRODUCT)
        ),
        display_color=hd.color.CIELabColor.from_rgb(*segment.colour),
    )
    if segment.side:
        kind = description.SegmentedPropertyTypeCodeSequence[0]
        kind.SegmentedPropertyTypeModifierCodeSequence = [hd.sr.CodedConcept(*segment.side)]
    return description
