"""Files that hold a whole volume: NIfTI, NRRD and MetaImage."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self, cast

import numpy as np
import SimpleITK as sitk
from isal import isal_zlib

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, replacing
from nnunet_fbp.scans.itk_formats import IMAGE_IO, Header, read_with_itk, write_with_itk
from nnunet_fbp.scans.nifti import is_nifti, read_nifti, voxel_file, write_nifti
from nnunet_fbp.scans.scan import Scan

DEFAULT_ENDING = ".nii.gz"
# A file's ending -> the ending of its results. A header apart from its voxels cannot be written whole.
_ENDINGS = {".nii.gz": ".nii.gz", ".nii": ".nii", ".nrrd": ".nrrd", ".mha": ".mha"}
_ENDINGS |= {".hdr": ".nii.gz", ".hdr.gz": ".nii.gz", ".nhdr": ".nrrd", ".mhd": ".mha"}
_DAMAGE: tuple[type[Exception], ...] = (EOFError, OSError, RuntimeError, cast(type[Exception], isal_zlib.error))


def ending_of(path: Path) -> str | None:
    """Return the ending, in small letters, that marks a file as a volume."""
    return next((ending for ending in _ENDINGS if path.name.lower().endswith(ending)), None)


def stem_of(path: Path) -> str:
    """Return a volume's name without its ending."""
    return path.name[: -len(ending_of(path) or path.suffix) or None]


@dataclass(frozen=True)
class VolumeFile:
    """A volume on disk. `ending` names its format."""

    path: Path
    ending: str

    @classmethod
    def of(cls, path: Path) -> Self | None:
        """Recognise a file by its ending, or else by its first bytes."""
        if ending := ending_of(path):
            return cls(path, _ENDINGS[ending])
        if path.suffix.lower() not in ("", ".gz"):
            return None
        try:
            with path.open("rb") as file:
                start = file.read(16)
            if start.startswith((b"NRRD", b"ObjectType")):
                return cls(path, ".nrrd" if start.startswith(b"NRRD") else ".mha")
            return cls(path, DEFAULT_ENDING) if is_nifti(path) else None
        except _DAMAGE:
            return None

    @property
    def stem(self) -> str:
        """The file's name without its ending."""
        return stem_of(self.path)

    @cached_property
    def paths(self) -> tuple[Path, ...]:
        """The files that are read: this one, and any that hold its voxels."""
        with suppress(OSError):  # Reading will name the fault.
            others = Header.read(self.path).data_files if self.ending in IMAGE_IO else [voxel_file(self.path)]
            return tuple(dict.fromkeys([self.path, *filter(Path.is_file, others)]))
        return (self.path,)

    def moved(self, old: Path, new: Path) -> Self:
        """Return the file as it is once a folder above it has moved."""
        return replace(self, path=new / self.path.relative_to(old))

    def __str__(self) -> str:
        return str(self.path)

    def manifest(self) -> Json:
        """Return the way back to the source, for a record."""
        return {"file": str(self.path)}

    def read(self) -> Scan:
        """Read the file."""
        try:
            return read_with_itk(self.path, self.ending) if self.ending in IMAGE_IO else read_nifti(self.path)
        except _DAMAGE as error:
            cause = re.sub(r"\s+", " ", str(error).strip().rpartition("\n")[2])
            raise FBPError(f"the file is truncated, damaged or unreadable ({cause}).") from None


def sealed(stamp: str, image: sitk.Image) -> str:
    """Return a stamp with a checksum of the voxels, since editors keep a header as they found it."""
    checksum = 0
    for plane in sitk.GetArrayViewFromImage(image):
        checksum = isal_zlib.crc32(plane.astype(np.float32) if plane.dtype.kind == "f" else plane, checksum)
    return f"{stamp}:{checksum:08x}"


def write_volume(image: sitk.Image, path: Path, nifti_header: object = None, stamp: str = "") -> None:
    """Write an image whole, in the format of the path's ending and with the geometry of a scan's own header."""
    ending, stamp = writable_ending(path), stamp and sealed(stamp, image)
    with replacing(path) as partial:
        if ending in IMAGE_IO:
            write_with_itk(image, partial, ending, stamp)
        else:
            write_nifti(image, partial, nifti_header, stamp)


def writable_ending(path: Path) -> str:
    """Return the ending of a volume that is to be written, or refuse it."""
    if (ending := ending_of(path)) is None or _ENDINGS[ending] != ending:
        raise FBPError(f"{path} must end in one of {', '.join(dict.fromkeys(_ENDINGS.values()))}.")
    return ending
