"""Finding the scans under a path, and giving each a name of its own."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import SimpleITK as sitk

from nnunet_fbp._support.errors import FBPError, naming
from nnunet_fbp._support.files import Json, digest
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.scan import Scan, check_finite, check_geometry, check_hounsfield
from nnunet_fbp.scans.volumes import VolumeFile

log = logging.getLogger(__name__)

RESERVED_NAMES = ("dataset", "plans")  # nnU-Net's own JSON files in a folder of predictions


class Source(Protocol):
    """A volume file or a DICOM series."""

    @property
    def paths(self) -> tuple[Path, ...]: ...
    @property
    def ending(self) -> str: ...
    def manifest(self) -> Json: ...
    def read(self) -> Scan: ...


@dataclass(frozen=True)
class Case:
    """One scan, with a source for each channel. `fault` is set if it is known to be unusable."""

    name: str
    sources: tuple[Source, ...]
    fault: str | None = None

    @property
    def file_name(self) -> str:
        """The name of the case's result, which has the scan's own format."""
        return self.name + self.sources[0].ending

    @property
    def paths(self) -> list[Path]:
        """The files of all channels."""
        return [path for source in self.sources for path in source.paths]

    @property
    def place(self) -> Path:
        """The first channel's file, or the folder of its DICOM files."""
        return place_of(self.sources[0].manifest())

    @property
    def is_dicom(self) -> bool:
        """Whether the scan is a DICOM series."""
        return not isinstance(self.sources[0], VolumeFile)

    def read(self, ct_channels: Collection[int] = (0,)) -> list[Scan]:
        """Read and check every channel."""
        if self.fault:
            raise FBPError(f"{self.sources[0]}: {self.fault}")
        scans = []
        for number, source in enumerate(self.sources):
            with naming(source):
                scans.append(source.read())
                check_channel(scans[-1].image, scans[0].image, is_ct=number in ct_channels)
        for note in (*scans[0].remarks.notes, *scans[0].remarks.warnings):
            warn_once(self.name, note)
        return scans


def place_of(manifest: Json) -> Path:
    """Return the file or the folder of a source, from what a record says of it."""
    return Path(manifest.get("file") or os.path.commonpath([Path(file).parent for file in manifest["files"]]))


@lru_cache(maxsize=10_000)
def warn_once(case_name: str, note: str) -> None:
    """Tell the user something about a case, however often it is read."""
    log.warning("%s: %s", case_name, note)


def check_channel(image: sitk.Image, first: sitk.Image, *, is_ct: bool) -> None:
    """Refuse an image that cannot be a channel of the scan whose first channel is `first`."""
    check_geometry(image)
    (check_hounsfield if is_ct else check_finite)(image)
    if not Grid.of(image).matches(Grid.of(first)):
        raise FBPError("it is not on the grid of the first channel.")


def volume_file(path: Path | str) -> VolumeFile:
    """Return a file that must be a volume."""
    if not Path(path).is_file():
        raise FBPError(f"{path} does not exist.")
    if source := VolumeFile.of(Path(path)):
        return source
    raise FBPError(f"{path} is not a NIfTI, NRRD or MetaImage file.")


def read_labels(path: Path | str, scan: sitk.Image | None = None) -> Scan:
    """Read a label map as unsigned integers, checking that it lies on the grid of its `scan`."""
    source = volume_file(path)
    with naming(path):
        labels = source.read()
        array = sitk.GetArrayViewFromImage(labels.image)
        low, high = array.min(), array.max()
        if not 0 <= low <= high < 2**16 or (array.dtype.kind == "f" and (array % 1).any()):
            raise FBPError(f"labels must be whole numbers from 0 to 65535, but it holds {low:g} to {high:g}.")
        if scan is not None and not Grid.of(scan).matches(Grid.of(labels.image)):
            raise FBPError("it is not on its scan's grid: their shapes, spacings, origins or directions differ.")
    return replace(labels, image=sitk.Cast(labels.image, sitk.sitkUInt8 if high < 256 else sitk.sitkUInt16))


def find_cases(
    path: Path | str, *, channels: int = 1, series: Sequence[str] = (), exclude: Path | None = None
) -> list[Case]:
    """Return the cases in a file or in a folder and all below it, sorted by name.

    Args:
        path: A volume file, or a folder of volume files and DICOM series.
        channels: With more than one, files are joined by their endings _0000, _0001 and so on.
        series: Keeps only DICOM series that match one of these.
        exclude: A folder to stay out of, such as that of the results.
    """
    path = Path(path)
    if not path.exists():
        raise FBPError(f"{path} does not exist.")
    root = path if path.is_dir() else path.parent
    files = list(_walk(path, exclude)) if path.is_dir() else [path]
    volumes = {file: source for file in files if (source := VolumeFile.of(file))}
    others = [file for file in files if file not in volumes and file.suffix.lower() != ".json"]
    cases = _volume_cases(volumes.values(), root, channels) + (_dicom_cases(others, root, series) if others else [])
    if not cases:
        raise FBPError(f"{path} holds no scan: no NIfTI, NRRD or MetaImage file, and no matching axial CT series.")
    cases = [
        case if len(case.sources) == channels else replace(case, fault=case.fault or _channel_fault(channels))
        for case in cases
    ]
    return sorted(_with_unique_names(cases, root), key=lambda case: case.name)


def _walk(folder: Path, exclude: Path | None) -> Iterator[Path]:
    seen = {exclude.resolve()} if exclude else set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(f for f in folders if _is_shown(f) and Path(parent, f).resolve() not in seen)
        yield from (
            Path(parent, name) for name in sorted(names) if _is_shown(name) and not Path(parent, name).is_fifo()
        )


def _refuse(error: OSError) -> None:
    raise error


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _channel_fault(channels: int) -> str:
    return f"the model needs {channels} channels, in files that end in _0000 to _{channels - 1:04}."


def _volume_cases(volumes: Iterable[VolumeFile], root: Path, channels: int) -> list[Case]:
    groups: dict[tuple[str, object], list[VolumeFile]] = defaultdict(list)
    for volume in volumes:
        stem = re.sub(r"(?<=.)_0000$" if channels == 1 else r"(?<=.)_\d{4}$", "", volume.stem)
        name = "_".join([*volume.path.parent.relative_to(root).parts, stem])
        groups[name, volume.path if channels == 1 else (volume.path.parent, volume.ending)].append(volume)
    cases = []
    for (name, _), sources in groups.items():
        in_order = channels == 1 or all(source.stem.endswith(f"_{i:04}") for i, source in enumerate(sources))
        cases.append(Case(name, tuple(sources), None if in_order else _channel_fault(channels)))
    return cases


def _dicom_cases(files: Sequence[Path], root: Path, wanted: Sequence[str]) -> list[Case]:
    from nnunet_fbp.scans.dicom.series import sort_series

    found = sort_series(files)
    for reason, count in found.skipped.items():
        log.info("Skipped %d DICOM images: %s.", count, reason)

    def name_of(folder: Path) -> str:
        return "_".join(folder.relative_to(root).parts) or root.resolve().name

    folders = {series.key: Path(os.path.commonpath([p.parent for p in series.paths])) for series in found.series}
    shared = Counter(folders.values())
    cases = []
    for series in found.series:
        if not wanted or any(map(series.matches, wanted)):
            folder = folders[series.key]
            suffix = f"_{re.sub(r'[^0-9]', '', series.number)}_{series.key}" if shared[folder] > 1 else ""
            cases.append(Case(name_of(folder) + suffix, (series,)))
    fault = "the DICOM header is truncated or damaged."
    return cases + [Case(name_of(path), (VolumeFile(path, ".nii.gz"),), fault) for path in found.damaged]


def _with_unique_names(cases: Sequence[Case], root: Path) -> Iterator[Case]:
    """Tell apart names that are equal, if only on a disk that ignores letter case."""
    taken = Counter([*RESERVED_NAMES, *(case.name.casefold() for case in cases)])
    for case in cases:
        mark = digest(case.sources[0].paths[0].relative_to(root).as_posix())[:6]
        yield case if taken[case.name.casefold()] == 1 else replace(case, name=f"{case.name}_{mark}")
