"""NIfTI files, read as the standard says. ITK refuses headers that are even slightly sheared."""

import re
from math import prod
from pathlib import Path
from typing import IO, Any, cast

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from isal import igzip
from numpy.typing import NDArray

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.scan import MOST_COMPRESSION, NO_ORIENTATION, Remarks, Scan, check_axes, check_size

GZIP_MAGIC = b"\x1f\x8b"
_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_UNIT_MM = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns
_LARGEST = 1e7  # No entry of an affine comes near this, even in microns.
_LONGEST_QUATERNION = 1.01
_SMALL_BYTES, _USUAL_COMPRESSION = 2**28, 10  # CT compresses to a third.
_GEOMETRY_FIELDS = (
    "pixdim xyzt_units qform_code sform_code quatern_b quatern_c quatern_d "
    "qoffset_x qoffset_y qoffset_z srow_x srow_y srow_z"
).split()


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_zipped = file.read(2) == GZIP_MAGIC
    return cast(IO[bytes], igzip.open(path)) if is_zipped else path.open("rb")


def _header_class(start: bytes) -> Any:
    return next((kind for kind in (nib.Nifti1Header, nib.Nifti2Header) if kind.may_contain_header(start)), None)


def is_nifti(path: Path) -> bool:
    """Tell by its content whether a file is NIfTI."""
    with _open(path) as file:
        return _header_class(file.read(540)) is not None


def voxel_file(path: Path) -> Path:
    """Return where a header's voxels are: in the .img beside a .hdr, and else in its own file."""
    if not (match := re.fullmatch(r"(.*)\.hdr(\.gz)?", path.name, re.IGNORECASE)):
        return path
    partners = [path.with_name(match[1] + ending) for ending in (".img", ".img.gz", ".IMG", ".IMG.GZ")]
    return next(filter(Path.exists, partners), partners[0])


def _read_header(path: Path) -> Any:
    with _open(path) as file:
        start = file.read(540)
    if kind := _header_class(start):
        return kind(start[: kind.sizeof_hdr], check=False)
    if voxel_file(path) == path or not nib.AnalyzeHeader.may_contain_header(start):
        raise FBPError("it has no NIfTI header: it is truncated, or of another format.")
    # Analyze is NIfTI's forerunner, and has other things where that keeps the units and the orientation.
    header = nib.Nifti1Header(start[: nib.Nifti1Header.sizeof_hdr], check=False)
    header["qform_code"] = header["sform_code"] = header["xyzt_units"] = 0
    return header


def read_nifti(path: Path) -> Scan:
    """Read a file, compressed or not, or a .hdr with its .img."""
    header, data = _read_header(path), voxel_file(path)
    try:
        shape, stored, offset = header.get_data_shape(), header.get_data_dtype(), header.get_data_offset()
    except KeyError, ValueError, OverflowError, nib.spatialimages.HeaderDataError:
        raise FBPError("its header is damaged.") from None
    check_size(shape)
    if stored.kind not in "iuf":
        raise FBPError("its voxels are colours or complex numbers.")
    if not data.is_file():
        raise FBPError(f"its voxels' file {data.name} is missing.")
    # As in ITK, a slope of zero means no scaling, and what is not a number counts as zero.
    slope, intercept = np.nan_to_num([header["scl_slope"], header["scl_inter"]], posinf=0, neginf=0).tolist()
    is_scaled = slope != 0 and (slope, intercept) != (1, 0)
    grid, remarks = _grid(header, shape[2::-1])
    offset = max(offset, header.single_vox_offset if data == path else 0)
    with _open(data) as file:
        _check_length(file, data.stat().st_size, offset + prod(shape) * stored.itemsize)
        image, voxels = grid.blank(np.float32 if is_scaled or stored.kind == "f" else stored.newbyteorder("="))
        file.seek(offset)
        for plane in voxels:
            content = file.read(plane.size * stored.itemsize)
            if len(content) < plane.size * stored.itemsize:
                raise FBPError("the file is truncated.")
            with np.errstate(over="ignore", invalid="ignore"):  # What is not finite is refused later.
                plane[:] = np.frombuffer(content, stored).reshape(plane.shape)
                if is_scaled:
                    plane *= slope
                    plane += intercept
        file.read(1)  # Reaching the end makes gzip compare its checksum.
    return Scan(image, remarks, header, header["descrip"].item().decode("latin-1"))


def _check_length(file: IO[bytes], size_on_disk: int, needed: int) -> None:
    """Refuse a header that claims far more than its file is likely to hold, before memory is taken for it."""
    if needed > max(_SMALL_BYTES, _USUAL_COMPRESSION * size_on_disk):
        file.seek(min(needed, MOST_COMPRESSION * size_on_disk) - 1)
        if not file.read(1):
            raise FBPError("the file is truncated.")


def grid_from_ras(affine: NDArray[Any], shape_zyx: tuple[int, ...], header: Any = None) -> Grid | None:
    """Return the grid of one of NIfTI's affines, in the units of its header; or None if it spans no volume."""
    unit = _UNIT_MM.get(int(header["xyzt_units"]) & 7, 1.0) if isinstance(header, nib.Nifti1Header) else 1.0
    if not (np.abs(affine) < _LARGEST).all() or abs(np.linalg.det(affine[:3, :3] * unit)) < _LARGEST**-3:
        return None
    grid = Grid.from_affine(_RAS_TO_LPS @ np.diag([unit, unit, unit, 1]) @ affine, shape_zyx)
    check_axes(grid.direction)
    return grid


def _qform(header: Any, shape_zyx: tuple[int, ...]) -> Grid | None:
    names = "quatern_b", "quatern_c", "quatern_d"
    length = float(np.linalg.norm([float(header[name]) for name in names]))
    if not (header["qform_code"] > 0 and length < _LONGEST_QUATERNION and np.isfinite(header["pixdim"][:4]).all()):
        return None
    for name in names:  # Rounding takes a half turn's quaternion just over one.
        header[name] /= max(length, 1)
    return grid_from_ras(header.get_qform(), shape_zyx, header)


def _grid(header: Any, shape_zyx: tuple[int, ...]) -> tuple[Grid, Remarks]:
    """Return a header's grid. What is unusable in the header is mended, as results are written under it."""
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # The standard reads 0 as 1.
    header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
    is_oriented = header["sform_code"] > 0 or header["qform_code"] > 0
    sform = grid_from_ras(header.get_sform(), shape_zyx, header) if header["sform_code"] > 0 else None
    qform = _qform(header, shape_zyx)
    header["sform_code"] *= bool(sform)
    header["qform_code"] *= bool(qform)
    if sform and qform and not sform.matches(qform):
        return sform, Remarks(("the header's qform and sform disagree: the sform is used, as in the NIfTI standard",))
    if grid := sform or qform:
        return grid, Remarks()
    # Without either, ITK and so nnU-Net take the axes as LPS.
    if is_oriented or not (
        grid := grid_from_ras(np.diag([*header["pixdim"][1:4] * [-1, -1, 1], 1]), shape_zyx, header)
    ):
        raise FBPError("its header gives a spacing of zero, or no usable geometry at all.")
    return grid, Remarks(warnings=(NO_ORIENTATION,))


def ras_affine(grid: Grid) -> NDArray[np.float64]:
    """Return a grid's affine in NIfTI's world axes."""
    return _RAS_TO_LPS @ grid.affine


def write_nifti(image: sitk.Image, path: Path, like: Any = None, description: str = "") -> None:
    """Write an image, with the very geometry fields of the header `like`. Its free text is left behind."""
    array = sitk.GetArrayViewFromImage(image)
    header = nib.Nifti1Header() if like is None else type(like)()
    header.set_data_shape(array.shape[::-1])
    header.set_data_dtype(array.dtype)
    header["descrip"] = description
    if like is None:
        header.set_qform(ras_affine(Grid.of(image)), "scanner")
        header.set_sform(ras_affine(Grid.of(image)), "scanner")
        header.set_xyzt_units("mm")
    else:
        for field in _GEOMETRY_FIELDS:
            header[field] = like[field]
    is_zipped = path.name.lower().endswith(".gz")
    with igzip.open(path, "wb", compresslevel=1) if is_zipped else path.open("wb") as file:
        header.write_to(file)
        for plane in array:
            file.write(plane.tobytes())
