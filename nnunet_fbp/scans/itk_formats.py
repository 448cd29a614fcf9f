"""NRRD and MetaImage. ITK reads and writes them, but passes over their units and says nothing of what it assumes."""

import re
import shutil
from dataclasses import dataclass
from glob import escape
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import SimpleITK as sitk

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.scans.scan import MOST_COMPRESSION, NO_ORIENTATION, Remarks, Scan, check_size

IMAGE_IO = {".nrrd": "NrrdImageIO", ".mha": "MetaImageIO"}
_STAMP_KEY = "nnunet_fbp"
_MOST_HEADER_BYTES = 2**20
_UNIT_MM = {"mm": 1, "cm": 10, "m": 1000, "um": 0.001, "µm": 0.001}
_UNIT_MM |= {"millimetre": 1, "centimetre": 10, "metre": 1000, "micron": 0.001}
_PATIENT_SPACE = re.compile(r"ras|las|lps|right-anterior-superior|left-(anterior|posterior)-superior", re.IGNORECASE)
_AXES = {"R": (1, 0, 0), "L": (-1, 0, 0), "A": (0, 1, 0), "P": (0, -1, 0), "I": (0, 0, 1), "S": (0, 0, -1)}


@dataclass(frozen=True)
class Header:
    """The fields of a header, by their names in small letters without spaces, and the files that it points to."""

    fields: dict[str, str]
    data_files: tuple[Path, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the text at the start of a file."""
        with path.open("rb") as file:
            lines = iter(file.read(_MOST_HEADER_BYTES).split(b"\n"))
        fields, is_nrrd = {}, False
        for line in (line.decode(errors="surrogateescape").strip() for line in lines):
            is_nrrd |= line.startswith("NRRD")
            if match := re.fullmatch(r"([\w ]+?)\s*[:=]\s*(.*)", line):
                fields[key := match[1].lower().replace(" ", "")] = match[2]
                if key == "elementdatafile" or (key == "datafile" and match[2].startswith("LIST")):
                    break
            elif is_nrrd and not line:
                break
        name = fields.get("datafile") or fields.get("elementdatafile") or "LOCAL"
        if name.startswith("LIST"):
            names = [line.decode(errors="surrogateescape").strip() for line in lines]
        elif match := re.fullmatch(r"([^/]*)%\d*d(\S*)( +-?\d+)+", name):
            names = sorted(file.name for file in path.parent.glob(f"{escape(match[1])}*{escape(match[2])}"))
        else:
            names = [name] * (name.upper() != "LOCAL")
        return cls(fields, tuple(path.parent / name for name in names if name and "\0" not in name))


def read_with_itk(path: Path, ending: str) -> Scan:
    """Read a file of the format that `ending` names, in millimetres."""
    header, reader = Header.read(path), sitk.ImageFileReader()
    if missing := [file for file in header.data_files if not file.is_file()]:
        raise FBPError(f"its voxels' file {missing[0].name} is missing.")
    most_bytes = sum(file.stat().st_size for file in header.data_files or [path])
    if ending == ".mha":
        _check_metaimage(header.fields, most_bytes)
    with TemporaryDirectory() as folder:
        reader.SetImageIO(IMAGE_IO[ending])
        reader.SetFileName(str(_readable(path, ending, header, Path(folder))))
        reader.ReadImageInformation()
        check_size(shape := (*reader.GetSize(), reader.GetNumberOfComponents()))
        encoding = header.fields.get("encoding") or header.fields.get("compresseddata", "false")
        if prod(shape) > most_bytes * (1 if encoding.lower() in ("raw", "false") else MOST_COMPRESSION):
            raise FBPError("the file is truncated.")
        image = reader.Execute()
    stamp = image.GetMetaData(_STAMP_KEY) if image.HasMetaDataKey(_STAMP_KEY) else ""
    if image.GetDimension() == 4:
        image = image[:, :, :, 0]
    if "vector" in image.GetPixelIDTypeAsString():
        image = sitk.VectorIndexSelectionCast(image, 0)
    return Scan(image, Remarks(warnings=tuple(_mend_geometry(image, header.fields))), stamp=stamp)


def _check_metaimage(fields: dict[str, str], most_bytes: int) -> None:
    """Refuse counts that ITK's reader would take on trust, and crash on."""
    sizes, packed = fields.get("dimsize", ""), fields.get("compresseddatasize", "0")
    if not (re.fullmatch(r"\d{1,9}(\s+\d{1,9}){1,4}", sizes) and fields.get("ndims") == str(len(sizes.split()))):
        raise FBPError("its header is truncated or damaged: NDims and DimSize do not describe a volume.")
    if not re.fullmatch(r"\d{1,18}", packed) or int(packed) > most_bytes:
        raise FBPError("the file is truncated.")


def _readable(path: Path, ending: str, header: Header, folder: Path) -> Path:
    """Return a path for ITK, which goes by a MetaImage's ending, and aborts on a name that is not UTF-8."""
    if str(path).isprintable() and (ending != ".mha" or path.suffix in (".mha", ".mhd")):
        return path
    for file in header.data_files:
        if file.is_relative_to(path.parent) and ".." not in (relative := file.relative_to(path.parent)).parts:
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / relative)
    return Path(shutil.copyfile(path, folder / f".header{ending}"))


def _mend_geometry(image: sitk.Image, fields: dict[str, str]) -> list[str]:
    """Apply the units and the orientation that a header states, and return what had to be assumed."""
    stated = next(filter(None, map(fields.get, ("spaceunits", "units", "distanceunits"))), "")
    words = [word.removesuffix("s").replace("meter", "metre") for word in re.findall(r'[^\s"?]+', stated.lower())]
    unit_mm, *others = {_UNIT_MM.get(word) for word in words[:3] or ["mm"]}
    if others or unit_mm is None:
        raise FBPError(f"its header gives the units {stated[:40]}, and not one of mm, cm, m and um.")
    if unit_mm != 1:
        image.SetSpacing([unit_mm * value for value in image.GetSpacing()])
        image.SetOrigin([unit_mm * value for value in image.GetOrigin()])
    has_spacing = fields.keys() & {"spacedirections", "spacings", "elementspacing", "elementsize"}
    assumed = [] if has_spacing else ["the header gives no spacing: 1 mm is assumed, so the volumes may be wrong"]
    has_matrix = fields.keys() & {"transformmatrix", "orientation", "rotation"}
    if has_matrix or _PATIENT_SPACE.fullmatch(fields.get("space", "")):
        return assumed
    code = fields.get("anatomicalorientation", "").upper()
    axes = np.transpose([_AXES.get(letter, (0, 0, 0)) for letter in code.ljust(3)[:3]])
    if not np.linalg.det(axes):
        return [*assumed, NO_ORIENTATION]
    image.SetDirection(axes.ravel().astype(float).tolist())
    # Writers differ on whether these letters name where the axes start, as ITK's do, or where they point.
    return assumed + [f"the header's orientation is only the letters {code}, so check left and right"] * (code != "RAI")


def write_with_itk(image: sitk.Image, path: Path, ending: str, stamp: str) -> None:
    """Write an image in the format that `ending` names."""
    if stamp:
        image.SetMetaData(_STAMP_KEY, stamp)
    with TemporaryDirectory() as folder:  # ITK aborts on a name that is not UTF-8.
        written = Path(folder, f"volume{ending}")
        try:
            sitk.WriteImage(image, written, useCompression=True, compressionLevel=1, imageIO=IMAGE_IO[ending])
            sitk.ReadImage(written, imageIO=IMAGE_IO[ending])  # ITK does not notice a full disk.
        except RuntimeError as error:
            raise OSError(f"{path} could not be written. Is the disk full?") from error
        shutil.copyfile(written, path)
