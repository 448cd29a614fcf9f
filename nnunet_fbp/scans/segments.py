"""Organs as other programs show them, and the files that 3D Slicer and ITK-SNAP take."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import SimpleITK as sitk

SNAP_HEADER = "# ITK-SNAP label descriptions, written by nnunet-fbp"


class Code(NamedTuple):
    """A concept in a terminology, as DICOM refers to one."""

    value: str
    scheme: str
    meaning: str


@dataclass(frozen=True)
class Segment:
    """An organ. It leaves `value` in a label map, and as a region it holds all its `members`."""

    name: str
    value: int
    members: tuple[int, ...]
    colour: tuple[int, int, int]
    category: Code
    kind: Code
    side: Code | None = None

    @property
    def plain_name(self) -> str:
        """The name without what would end a line, a quotation or a DICOM value."""
        return re.sub(r'[\\"\s]+', " ", self.name)


def slicer_segmentation(labels: sitk.Image, segments: Sequence[Segment]) -> sitk.Image:
    """Return a label map with the header of a .seg.nrrd."""
    image, extent = sitk.Image(labels), " ".join(f"0 {size - 1}" for size in labels.GetSize())
    header = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
    }
    for number, segment in enumerate(segments):
        codes = (
            "^".join((own.scheme, own.value, own.meaning)) if own else "^^"
            for own in (segment.category, segment.kind, segment.side)
        )
        terms = "~".join(
            ["Segmentation category and type - DICOM master list", *codes, "Anatomic codes - DICOM master list~^^~^^"]
        )
        fields = {
            "ID": f"Segment_{segment.value}",
            "Name": segment.plain_name,
            "Color": " ".join(f"{level / 255:.4f}" for level in segment.colour),
            "LabelValue": str(segment.value),
            "Layer": "0",
            "Extent": extent,
            "Tags": f"TerminologyEntry:{terms}|",
        }
        header |= {f"Segment{number}_{key}": value for key, value in fields.items()}
    for key, value in header.items():
        image.SetMetaData(key, value)
    return image


def snap_labels(segments: Sequence[Segment]) -> bytes:
    """Return the file that ITK-SNAP imports as label descriptions."""
    rows = [f'{own.value} {" ".join(map(str, own.colour))} 1 1 1 "{own.plain_name}"' for own in segments]
    return "\n".join([SNAP_HEADER, '0 0 0 0 0 0 0 "Clear Label"', *rows, ""]).encode()
