"""Files that hold a whole volume: NIfTI, NRRD and MetaImage."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self, cast

import numpy as np
import SimpleITK as sitk
from isal import isal_zlib

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, replacing
from nnunet_fbp.scans.nifti import is_nifti, read_nifti, write_nifti
from nnunet_fbp.scans.scan import Scan, check_size

DEFAULT_ENDING = ".nii.gz"
# A file's ending -> the ending of its results. A header apart from its voxels cannot be written whole.
_ENDINGS = {".nii.gz": ".nii.gz", ".nii": ".nii", ".nrrd": ".nrrd", ".nhdr": ".nrrd", ".mha": ".mha", ".mhd": ".mha"}
_ITK_READERS = {".nrrd": "NrrdImageIO", ".mha": "MetaImageIO"}
_STAMP_KEY = "nnunet_fbp"
_DAMAGE: tuple[type[Exception], ...] = (EOFError, OSError, RuntimeError, cast(type[Exception], isal_zlib.error))


def ending_of(path: Path) -> str | None:
    """Return the ending, in small letters, that marks a file as a volume."""
    return next((ending for ending in _ENDINGS if path.name.lower().endswith(ending)), None)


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
        return self.path.name[: -len(ending_of(self.path) or self.path.suffix) or None]

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files that are read."""
        return (self.path,)

    def __str__(self) -> str:
        return str(self.path)

    def manifest(self) -> Json:
        """Return the way back to the source, for a record."""
        return {"file": str(self.path)}

    def read(self) -> Scan:
        """Read the file."""
        try:
            return self._read_with_itk() if self.ending in _ITK_READERS else read_nifti(self.path)
        except _DAMAGE as error:
            cause = re.sub(r"\s+", " ", str(error).strip().splitlines()[-1])
            raise FBPError(f"the file is truncated, damaged or unreadable ({cause}).") from None

    @contextmanager
    def _itk_reader(self) -> Iterator[sitk.ImageFileReader]:
        with TemporaryDirectory() as folder:
            path = self.path
            if self.ending == ".mha" and path.suffix not in (".mha", ".mhd"):  # ITK goes by the ending alone.
                path = Path(shutil.copyfile(path, Path(folder, "scan.mha")))
            reader = sitk.ImageFileReader()
            reader.SetImageIO(_ITK_READERS[self.ending])
            reader.SetFileName(str(path))
            reader.ReadImageInformation()
            check_size((*reader.GetSize(), reader.GetNumberOfComponents()))
            yield reader

    def _read_with_itk(self) -> Scan:
        with self._itk_reader() as reader:
            image = reader.Execute()
        stamp = image.GetMetaData(_STAMP_KEY) if image.HasMetaDataKey(_STAMP_KEY) else ""
        if image.GetDimension() == 4:
            image = image[:, :, :, 0]
        is_vector = "vector" in image.GetPixelIDTypeAsString()
        return Scan(sitk.VectorIndexSelectionCast(image, 0) if is_vector else image, stamp=stamp)


def sealed(stamp: str, image: sitk.Image) -> str:
    """Return a stamp with a checksum of the voxels, since editors keep a header as they found it."""
    checksum = 0
    for plane in sitk.GetArrayViewFromImage(image):
        checksum = isal_zlib.crc32(plane.astype(np.float32) if plane.dtype.kind == "f" else plane, checksum)
    return f"{stamp}:{checksum:08x}"


def write_volume(image: sitk.Image, path: Path, nifti_header: object = None, stamp: str = "") -> None:
    """Write an image whole, in the format of the path's ending and with the geometry of a scan's own header."""
    ending = ending_of(path)
    if ending not in _ENDINGS.values():
        raise FBPError(f"{path} must end in one of {', '.join(dict.fromkeys(_ENDINGS.values()))}.")
    stamp = stamp and sealed(stamp, image)
    with replacing(path) as partial:
        if ending not in _ITK_READERS:
            write_nifti(image, partial, nifti_header, stamp)
            return
        if stamp:
            image.SetMetaData(_STAMP_KEY, stamp)
        try:
            sitk.WriteImage(image, partial, useCompression=True, compressionLevel=1, imageIO=_ITK_READERS[ending])
            sitk.ReadImage(partial, imageIO=_ITK_READERS[ending])  # ITK does not notice a full disk.
        except RuntimeError as error:
            raise OSError(f"{path} could not be written. Is the disk full?") from error
