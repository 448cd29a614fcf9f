"""What one DICOM file says of its slices, and whether they are a CT in HU. No patient field is read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom.multival import MultiValue

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json

SAME_POSITION_MM = 0.02
PHASE_TAGS = (
    "TemporalPositionIdentifier",
    "NominalPercentageOfCardiacPhase",
    "AcquisitionNumber",
    "ScanOptions",
    "ImageComments",
    "KVP",
)
_TAGS = [
    *PHASE_TAGS,
    *"SOPInstanceUID StudyInstanceUID SeriesInstanceUID SeriesNumber SeriesDescription InstanceNumber Modality".split(),
    *"ImageType ConvolutionKernel Rows Columns PixelSpacing SliceThickness SamplesPerPixel".split(),
    *"ImagePositionPatient ImageOrientationPatient RescaleSlope RescaleIntercept RescaleType".split(),
    *"RealWorldValueMappingSequence VolumeBasedCalculationTechnique".split(),
    *"SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence".split(),
]
_LEAST_AXIAL_COSINE = 0.8  # Gantries tilt by up to 30°.
_LARGEST = 1e6  # No position, size or rescale comes near this.
_UNIT_SLACK = 0.02  # in the lengths and the product of a slice's two directions
_HU = re.compile(r"|US|HU|HU_MOD|.*H(OU)?NSF.*", re.IGNORECASE)  # US is "unspecified", and UCUM says [hnsf'U].
# Words in ImageType, from PS3.3 C.8.2.1.1.1 and C.8.16.1 and from vendors
_MAP = re.compile(
    r"\b(?:(MAT_(?:SPECIFIC|FRACTIONAL|VALUE_BASED)|EFF_ATOMIC_NUM|ELECTRON_DENSITY|IODINE|R?CB[FV]|R?MTT|R?TTP|TMAX"
    r"|SUBTRACTION)|DERIVED\\.*(PERFUSION))\b"
)
_PROJECTION = re.compile(r"(?<![A-Z])(MIP|MINIP|MAX_IP|MIN_IP|MAXIMUM|MINIMUM)(?![A-Z])")
_THIN_PROJECTION_MM = 3.0


@dataclass(frozen=True)
class Skipped:
    """An image that is no slice of a CT."""

    reason: str


@dataclass(frozen=True)
class Slice:
    """One image plane. `pixel_mm` and `shape` are (rows, columns), as in DICOM."""

    path: Path
    frame: int
    uid: str
    instance: int
    position_mm: tuple[float, ...]
    cosines: tuple[float, ...]
    pixel_mm: tuple[float, ...]
    shape: tuple[int, int]
    thickness_mm: float
    phase: tuple[str, ...]  # the values of PHASE_TAGS
    rescale: tuple[float, float]  # the slope and the intercept
    kernel_name: str
    warning: str | None

    @property
    def acquisition(self) -> str:
        """The number of the scanner's pass."""
        return self.phase[PHASE_TAGS.index("AcquisitionNumber")]

    @cached_property
    def normal(self) -> NDArray[np.float64]:
        """The unit vector across the plane."""
        normal = np.cross(self.cosines[:3], self.cosines[3:])
        return np.asarray(normal / np.linalg.norm(normal))

    @property
    def axes(self) -> NDArray[np.float64]:
        """The directions of a row, a column and the normal, as columns."""
        return np.column_stack([self.cosines[:3], self.cosines[3:], self.normal])

    @cached_property
    def height_mm(self) -> float:
        """The position along the normal."""
        return float(self.normal @ self.position_mm)


def is_dicom(start: bytes) -> bool:
    """Tell a DICOM file by its first 132 bytes. Old exports have no preamble, and begin with group 0008."""
    return start[128:132] == b"DICM" or start[:2] == b"\x08\x00"


def read_header(path: Path) -> pydicom.Dataset:
    """Return those of a DICOM file's tags that we use."""
    return pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=_TAGS)


def text_of(values: pydicom.Dataset | Json, tag: str) -> str:
    """Return a tag's values as they stand in the file, or nothing."""
    value = values.get(tag)
    return "\\".join(map(str, value)) if isinstance(value, MultiValue) else "" if value is None else str(value)


def slices_of(path: Path, header: pydicom.Dataset) -> Iterator[Slice | Skipped]:
    """Yield the one slice of a classic file, or each frame of an enhanced one."""
    if reason := _why_no_scan(header):
        yield Skipped(reason)
        return
    for frame, own in enumerate(header.get("PerFrameFunctionalGroupsSequence", [pydicom.Dataset()])):
        groups = [own, *header.get("SharedFunctionalGroupsSequence", [])]
        places = [macro.value[0] for group in groups for macro in group if macro.VR == "SQ" and macro.value]
        places += header.get("RealWorldValueMappingSequence", [])[:1]
        values: Json = {element.keyword: element.value for place in [header, *places[::-1]] for element in place}
        item = _slice(path, frame, values)
        reason = "not axial" if abs(item.normal[2]) < _LEAST_AXIAL_COSINE else _why_not_hounsfield(values, item)
        yield Skipped(reason) if reason else item


def _why_no_scan(header: pydicom.Dataset) -> str | None:
    kind = text_of(header, "ImageType")
    is_ct_image = header.file_meta.get("MediaStorageSOPClassUID") == pydicom.uid.CTImageStorage
    if header.get("Modality", "CT" if is_ct_image else None) != "CT":
        return f"not CT but {text_of(header, 'Modality')[:8] or 'another kind of DICOM file'}"
    if "LOCALIZER" in kind:
        return "scouts"
    has_place = "ImagePositionPatient" in header or "PerFrameFunctionalGroupsSequence" in header
    if header.get("SamplesPerPixel", 1) != 1 or not (has_place or (is_ct_image and "SECONDARY" not in kind)):
        return "reports and screen captures"
    return None


def _kind(values: Json) -> str:
    """Return the words for how an image was made."""
    kind = "\\".join(text_of(values, tag) for tag in ("ImageType", "FrameType", "VolumeBasedCalculationTechnique"))
    return kind.upper()


def _is_projection(values: Json) -> bool:
    description = text_of(values, "SeriesDescription").upper() if "DERIVED" in _kind(values) else ""
    return bool(_PROJECTION.search(f"{_kind(values)} {description}"))


def _why_not_hounsfield(values: Json, item: Slice) -> str | None:
    codes = [text_of(code, "CodeValue") for code in values.get("MeasurementUnitsCodeSequence") or []]
    if units := [unit for unit in (text_of(values, "RescaleType").strip(), *codes) if not _HU.fullmatch(unit)]:
        return f"maps in {units[0][:16]}, not in HU"
    if found := _MAP.search(_kind(values)):
        return f"maps of {found[1] or found[2]}, not in HU"
    if _is_projection(values) and not 0 < item.thickness_mm <= _THIN_PROJECTION_MM:
        return "thick intensity projections (MIP)"
    return None


def _warning(values: Json) -> str | None:
    if _is_projection(values):
        return "the slices are intensity projections (MIP), which shift the organs' borders"
    if text_of(values, "RescaleType") == "HU_MOD" or "MAT_MODIFIED" in _kind(values):
        return "the tags say that the HU were modified"
    return None


def _slice(path: Path, frame: int, values: Json) -> Slice:
    position, cosines, pixel_mm = (
        tuple(map(float, values[tag])) for tag in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
    )
    rescale = float(values.get("RescaleSlope") or 1), float(values.get("RescaleIntercept") or 0)
    thickness_mm, directions = float(values.get("SliceThickness") or 0), np.reshape(cosines, (2, 3))
    numbers = np.array([*position, *pixel_mm, *rescale, thickness_mm])
    is_whole = (len(position), len(pixel_mm)) == (3, 2) and (np.abs(numbers) < _LARGEST).all()
    if not (is_whole and min(pixel_mm) > 0 and np.abs(directions @ directions.T - np.eye(2)).max() < _UNIT_SLACK):
        raise FBPError("its geometry is impossible")
    return Slice(
        path=path,
        frame=frame,
        uid=text_of(values, "SOPInstanceUID"),
        instance=int(values.get("InstanceNumber") or 0),
        position_mm=position,
        cosines=cosines,
        pixel_mm=pixel_mm,
        shape=(int(values["Rows"]), int(values["Columns"])),
        thickness_mm=abs(thickness_mm),
        phase=tuple(str(values.get(tag)) for tag in PHASE_TAGS),
        rescale=rescale,
        kernel_name=text_of(values, "ConvolutionKernel"),
        warning=_warning(values),
    )
