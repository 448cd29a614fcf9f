"""A case: one scan with its name, and where to read each of its channels."""

import logging
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import SimpleITK as sitk

from nnunet_fbp._support.errors import FBPError, naming
from nnunet_fbp._support.files import Json
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.scan import Scan, check_finite, check_geometry, check_hounsfield
from nnunet_fbp.scans.volumes import VolumeFile

log = logging.getLogger(__name__)


class Source(Protocol):
    """A volume file or a DICOM series, which may be in a zip."""

    @property
    def paths(self) -> tuple[Path, ...]: ...
    @property
    def ending(self) -> str: ...
    def manifest(self) -> Json: ...
    def moved(self, old: Path, new: Path) -> Source: ...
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
        return "files" in self.sources[0].manifest()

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


def read_labels(path: Path | str | Source, scan: sitk.Image | None = None) -> Scan:
    """Read a label map as unsigned integers, checking that it lies on the grid of its `scan`."""
    source = volume_file(path) if isinstance(path, Path | str) else path
    with naming(path):
        labels = source.read()
        image = as_labels(labels.image)
        if scan is not None and not Grid.of(scan).matches(Grid.of(image)):
            raise FBPError("it is not on its scan's grid: their shapes, spacings, origins or directions differ.")
    return replace(labels, image=image)


def as_labels(image: sitk.Image) -> sitk.Image:
    """Return an image as unsigned integers, or refuse one that is no label map."""
    array = sitk.GetArrayViewFromImage(image)
    low, high = array.min(), array.max()
    if not 0 <= low <= high < 2**16 or (array.dtype.kind == "f" and (array % 1).any()):
        raise FBPError(f"labels must be whole numbers from 0 to 65535, but it holds {low:g} to {high:g}.")
    labels: sitk.Image = sitk.Cast(image, sitk.sitkUInt8 if high < 256 else sitk.sitkUInt16)
    return labels
