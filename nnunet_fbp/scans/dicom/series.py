"""Sorting DICOM files into axial CT series."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import pydicom

from nnunet_fbp._support.files import Json, digest
from nnunet_fbp.scans.dicom.headers import Skipped, Slice, is_dicom, read_header, slices_of, text_of
from nnunet_fbp.scans.dicom.phases import split_phases
from nnunet_fbp.scans.dicom.stacking import stack_slices
from nnunet_fbp.scans.scan import KERNEL_NAME_TAG, THICKNESS_TAG, Scan
from nnunet_fbp.scans.volumes import DEFAULT_ENDING

_ENDINGS = ".dcm", ".ima"


@dataclass(frozen=True)
class Series:
    """One axial CT series, or one phase of it.

    Attributes:
        key: Stays the same wherever its files are moved.
        lost: How many files beside its own are empty or damaged, and so may have been slices of it.
    """

    slices: tuple[Slice, ...]
    key: str
    uid: str
    number: str
    description: str
    lost: int = 0
    ending = DEFAULT_ENDING

    @cached_property
    def paths(self) -> tuple[Path, ...]:
        """The files that are read."""
        return tuple(dict.fromkeys(item.path for item in self.slices))

    def __str__(self) -> str:
        return f"{self.slices[0].path.parent} (series {self.number or 'without a number'})"

    def manifest(self) -> Json:
        """Return the way back to the source, for a record."""
        return {"series_uid": self.uid, "series_number": self.number, "files": [str(path) for path in self.paths]}

    def moved(self, old: Path, new: Path) -> Self:
        """Return the series as it is once a folder above it has moved."""
        return replace(self, slices=tuple(replace(s, path=new / s.path.relative_to(old)) for s in self.slices))

    def matches(self, wanted: str) -> bool:
        """Tell whether `wanted` is the series' number or UID, or part of its description or kernel's name."""
        if wanted.replace(".", "").isdigit():
            return wanted in (self.number, self.uid)
        return any(wanted.casefold() in text.casefold() for text in (self.description, self.slices[0].kernel_name))

    def read(self) -> Scan:
        """Stack the slices."""
        scan = stack_slices(self.slices)
        scan.image.SetMetaData(KERNEL_NAME_TAG, self.slices[0].kernel_name)
        if thickness_mm := self.slices[0].thickness_mm:
            scan.image.SetMetaData(THICKNESS_TAG, f"{thickness_mm:g}")
        if not self.lost:
            return scan
        warning = f"empty or damaged files lie in its folder ({self.lost}), so slices may be missing"
        return replace(scan, remarks=scan.remarks._replace(warnings=(*scan.remarks.warnings, warning)))


@dataclass(frozen=True)
class SortedFiles:
    """The series among some files, why other DICOM images are no scans, and the files that are damaged."""

    series: list[Series]
    skipped: Counter[str]
    damaged: list[Path]


def sort_series(paths: Iterable[Path], root: Path) -> SortedFiles:
    """Group files by series, kernel and phase. Files that are not DICOM are ignored. All lie under `root`."""
    groups: dict[tuple[str, ...], dict[Hashable, Slice]] = defaultdict(dict)
    descriptions: dict[tuple[str, ...], str] = {}
    skipped: Counter[str] = Counter()
    damaged, empty = [], []
    for path in paths:
        try:
            with path.open("rb") as file:
                start = file.read(132)
            if not is_dicom(start):
                if path.suffix.lower() in _ENDINGS:
                    damaged.append(path)
                elif not any(start):
                    empty.append(path)
                continue
            with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote the header's values.
                for item in list(slices_of(path, header := read_header(path))):
                    if isinstance(item, Skipped):
                        skipped[item.reason] += 1
                        continue
                    key = _series_key(header, item, root)
                    descriptions[key] = text_of(header, "SeriesDescription")
                    # A file that was copied twice is one slice.
                    groups[key].setdefault((item.uid or path, item.frame, item.position_mm), item)
        except Exception:  # pydicom raises many kinds on a damaged header.
            damaged.append(path)
    series, lost = [], Counter(map(_kind_of_file, [*damaged, *empty]))
    for key, slices in groups.items():
        for number, phase in enumerate(split_phases(list(slices.values()))):
            ordered = tuple(sorted(phase, key=lambda item: item.height_mm))
            beside = sum(lost[kind] for kind in {_kind_of_file(item.path) for item in phase})
            series.append(Series(ordered, digest([key, number])[:6], key[0], key[1], descriptions[key], beside))
    return SortedFiles(series, skipped, damaged)


def _kind_of_file(path: Path) -> tuple[Path, str, bool]:
    """Return what a series' files share, and a lock file or a note beside them does not."""
    return path.parent, path.suffix.lower().strip(".0123456789"), any(map(str.isdigit, path.name))


def _series_key(header: pydicom.Dataset, item: Slice, root: Path) -> tuple[str, ...]:
    uid = text_of(header, "SeriesInstanceUID")
    geometry = [round(value, 2) + 0.0 for value in (*item.cosines, *item.pixel_mm)], item.shape
    names = text_of(header, "SeriesNumber"), item.kernel_name, text_of(header, "StudyInstanceUID")
    # An anonymiser may have blanked the UIDs of many patients. Then only the folder tells them apart.
    return uid, *names, str(geometry), "" if uid else item.path.parent.relative_to(root).as_posix()
