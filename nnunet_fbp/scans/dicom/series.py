"""Sorting DICOM files into axial CT series. No patient field is read."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.multival import MultiValue

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, digest
from nnunet_fbp.scans.dicom.stacking import SAME_POSITION_MM, Slice, stack_slices
from nnunet_fbp.scans.scan import KERNEL_NAME_TAG, Scan
from nnunet_fbp.scans.volumes import DEFAULT_ENDING

_LEAST_AXIAL_COSINE = 0.8  # Gantries tilt by up to 30°.
_PHASE_TAGS = (
    "TemporalPositionIdentifier",
    "NominalPercentageOfCardiacPhase",
    "AcquisitionNumber",
    "ScanOptions",
    "ImageComments",
    "KVP",
)
_TAGS = [
    *_PHASE_TAGS,
    *"SOPInstanceUID StudyInstanceUID SeriesInstanceUID SeriesNumber SeriesDescription InstanceNumber Modality".split(),
    *"ImageType ConvolutionKernel Rows Columns PixelSpacing SliceThickness SamplesPerPixel".split(),
    *"ImagePositionPatient ImageOrientationPatient".split(),
    *"SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence".split(),
]


@dataclass(frozen=True)
class Series:
    """One axial CT series, or one phase of it. `key` stays the same wherever its files are moved."""

    slices: tuple[Slice, ...]
    key: str
    uid: str
    number: str
    description: str
    kernel_name: str
    ending = DEFAULT_ENDING

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files that are read."""
        return tuple(dict.fromkeys(item.path for item in self.slices))

    def __str__(self) -> str:
        return f"{self.slices[0].path.parent} (series {self.number or 'without a number'})"

    def manifest(self) -> Json:
        """Return the way back to the source, for a record."""
        return {"series_uid": self.uid, "series_number": self.number, "files": [str(path) for path in self.paths]}

    def matches(self, wanted: str) -> bool:
        """Tell whether `wanted` is the series' number or UID, or part of its description or kernel's name."""
        if wanted.replace(".", "").isdigit():
            return wanted in (self.number, self.uid)
        return any(wanted.casefold() in text.casefold() for text in (self.description, self.kernel_name))

    def read(self) -> Scan:
        """Stack the slices."""
        scan = stack_slices(self.slices)
        scan.image.SetMetaData(KERNEL_NAME_TAG, self.kernel_name)
        return scan


@dataclass(frozen=True)
class SortedFiles:
    """The series among some files, why other DICOM files are no scans, and the files that are damaged."""

    series: list[Series]
    skipped: dict[str, int]
    damaged: list[Path]


def sort_series(paths: Iterable[Path]) -> SortedFiles:
    """Group files by series, reconstruction and phase. Files that are not DICOM are ignored."""
    groups: dict[tuple[str, ...], dict[Hashable, Slice]] = defaultdict(dict)
    descriptions: dict[tuple[str, ...], str] = {}
    skipped: dict[str, int] = defaultdict(int)
    damaged = []
    for path in paths:
        try:
            with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote the header's values.
                if (header := _read_header(path)) is None:
                    continue
                if reason := _why_no_scan(header):
                    skipped[reason] += 1
                    continue
                for item in _slices(path, header):
                    if abs(item.normal[2]) < _LEAST_AXIAL_COSINE:
                        skipped["not axial"] += 1
                        continue
                    key = _series_key(header, item)
                    descriptions[key] = _text(header, "SeriesDescription")
                    # A file that was copied twice is one slice.
                    groups[key].setdefault((item.uid or path, item.frame, item.position_mm), item)
        except Exception:  # pydicom raises many kinds on a damaged header.
            damaged.append(path)
    series = []
    for key, slices in groups.items():
        for number, phase in enumerate(_phases(list(slices.values()))):
            ordered = tuple(sorted(phase, key=lambda item: item.height_mm))
            series.append(Series(ordered, digest([key, number])[:6], key[0], key[1], descriptions[key], key[2]))
    return SortedFiles(series, skipped, damaged)


def _read_header(path: Path) -> pydicom.Dataset | None:
    with path.open("rb") as file:
        start = file.read(132)
    # Old exports have no preamble, and begin with group 0008.
    if start[128:] == b"DICM" or start[:2] == b"\x08\x00":
        return pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=_TAGS)
    if path.suffix.lower() in (".dcm", ".ima"):
        raise FBPError("no DICOM header")
    return None


def _text(header: pydicom.Dataset, tag: str) -> str:
    value = header.get(tag)
    return "\\".join(map(str, value)) if isinstance(value, MultiValue) else "" if value is None else str(value)


def _why_no_scan(header: pydicom.Dataset) -> str | None:
    kind = _text(header, "ImageType")
    stored_as = header.file_meta.get("MediaStorageSOPClassUID")
    is_ct_image = stored_as == pydicom.uid.CTImageStorage
    if header.get("Modality", "CT" if is_ct_image else None) != "CT":
        return f"not CT but {_text(header, 'Modality')[:8] or 'another kind of DICOM file'}"
    if "LOCALIZER" in kind:
        return "scouts"
    has_place = "ImagePositionPatient" in header or "PerFrameFunctionalGroupsSequence" in header
    if header.get("SamplesPerPixel", 1) != 1 or not (has_place or (is_ct_image and "SECONDARY" not in kind)):
        return "reports and screen captures"
    return None


def _slices(path: Path, header: pydicom.Dataset) -> Iterator[Slice]:
    """Yield the one slice of a classic file, or each frame of an enhanced one."""
    for frame, own in enumerate(header.get("PerFrameFunctionalGroupsSequence", [pydicom.Dataset()])):
        groups = [own, *header.get("SharedFunctionalGroupsSequence", [])]
        places = [macro.value[0] for group in groups for macro in group if macro.VR == "SQ" and macro.value]
        values: Json = {element.keyword: element.value for place in [header, *places[::-1]] for element in place}
        yield Slice(
            path=path,
            frame=frame,
            uid=_text(header, "SOPInstanceUID"),
            instance=int(values.get("InstanceNumber") or 0),
            position_mm=tuple(map(float, values["ImagePositionPatient"])),
            cosines=tuple(map(float, values["ImageOrientationPatient"])),
            pixel_mm=tuple(map(float, values["PixelSpacing"])),
            shape=(int(values["Rows"]), int(values["Columns"])),
            thickness_mm=float(values.get("SliceThickness") or 0),
            phase=tuple(str(values.get(tag)) for tag in _PHASE_TAGS),
        )


def _series_key(header: pydicom.Dataset, item: Slice) -> tuple[str, ...]:
    uid = _text(header, "SeriesInstanceUID")
    geometry = [round(value, 2) + 0.0 for value in (*item.cosines, *item.pixel_mm)], item.shape
    names = (_text(header, tag) for tag in ("SeriesNumber", "ConvolutionKernel", "StudyInstanceUID"))
    # An anonymiser may have blanked the UIDs of many patients. Then only the folder tells them apart.
    return uid, *names, str(geometry), "" if uid else str(item.path.parent)


def _phases(slices: list[Slice]) -> list[list[Slice]]:
    """Split a series whose slices pass over the same place more than once."""
    for index in range(len(_PHASE_TAGS)):
        parts = _split(slices, lambda item, index=index: item.phase[index])  # type: ignore[misc]
        if _are_passes(parts):
            return [phase for part in parts for phase in _phases(part)]
    visits: dict[Slice, int] = {}
    count: dict[int, int] = defaultdict(int)
    for item in sorted(slices, key=lambda item: (item.instance, item.path, item.frame)):
        place = round(item.height_mm / SAME_POSITION_MM)
        visits[item], count[place] = count[place], count[place] + 1
    # Unequal counts leave it open which slice belongs where; stacking then refuses the series.
    return _split(slices, visits.__getitem__) if len(set(count.values())) == 1 else [slices]


def _split(slices: Sequence[Slice], key: Callable[[Slice], Any]) -> list[list[Slice]]:
    parts = defaultdict(list)
    for item in slices:
        parts[key(item)].append(item)
    return [parts[value] for value in sorted(parts)]


def _are_passes(parts: Sequence[Sequence[Slice]]) -> bool:
    """Tell phases, which overlap, from the steps of one acquisition, which follow each other."""
    spans = [(min(s.height_mm for s in part), max(s.height_mm for s in part)) for part in parts]
    overlaps = (min(a[1], b[1]) - max(a[0], b[0]) > 0.5 * min(np.ptp(a), np.ptp(b)) for a, b in combinations(spans, 2))
    return min(map(len, parts)) > 1 and any(overlaps)
