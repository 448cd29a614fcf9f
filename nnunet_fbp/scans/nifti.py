"""NIfTI files, read as the standard says. ITK refuses headers that are even slightly sheared."""

from pathlib import Path
from typing import IO, Any, cast

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from isal import igzip
from numpy.typing import NDArray

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.scan import Remarks, Scan, check_size

GZIP_MAGIC = b"\x1f\x8b"
_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_UNIT_MM = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns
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


def _read_header(file: IO[bytes]) -> Any:
    kind = _header_class(file.read(540))
    if kind is None:
        raise FBPError("it has no NIfTI header: it is truncated, or of another format.")
    file.seek(0)
    return kind(file.read(kind.sizeof_hdr), check=False)


def read_nifti(path: Path) -> Scan:
    """Read a file, compressed or not."""
    with _open(path) as file:
        header = _read_header(file)
        shape = header.get_data_shape()
        check_size(shape)
        if header.get_data_dtype().kind not in "iuf":
            raise FBPError("its voxels are colours or complex numbers.")
        stored, (slope, intercept) = header.get_data_dtype(), header.get_slope_inter()
        is_scaled = slope is not None and (slope, intercept) != (1, 0)
        grid, remarks = _grid(header, shape[2::-1])
        image, voxels = grid.blank(np.float32 if is_scaled or stored.kind == "f" else stored.newbyteorder("="))
        file.seek(max(header.get_data_offset(), header.single_vox_offset))
        for plane in voxels:
            content = file.read(plane.size * stored.itemsize)
            if len(content) < plane.size * stored.itemsize:
                raise FBPError("the file is truncated.")
            plane[:] = np.frombuffer(content, stored).reshape(plane.shape)
            if is_scaled:
                plane *= slope
                plane += intercept
        file.read(1)  # Reaching the end makes gzip compare its checksum.
    return Scan(image, remarks, header, header["descrip"].item().decode("latin-1"))


def _grid(header: Any, shape_zyx: tuple[int, ...]) -> tuple[Grid, Remarks]:
    unit = _UNIT_MM.get(int(header["xyzt_units"]) & 7, 1.0)

    def grid_of(affine: NDArray[np.float64]) -> Grid:
        if not np.isfinite(affine).all() or np.linalg.det(affine) == 0:
            raise FBPError("its header gives a spacing of zero or none at all.")
        return Grid.from_affine(_RAS_TO_LPS @ np.diag([unit, unit, unit, 1]) @ affine, shape_zyx)

    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # The standard reads 0 as 1.
    header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
    if header["sform_code"] > 0:
        grid = grid_of(header.get_sform())
        has_qform = header["qform_code"] > 0 and header["pixdim"][1:4].all()
        if has_qform and not grid.matches(grid_of(header.get_qform())):
            note = "the header's qform and sform disagree: the sform is used, as in the NIfTI standard"
            return grid, Remarks((note,))
        return grid, Remarks()
    if header["qform_code"] > 0:
        return grid_of(header.get_qform()), Remarks()
    # Without either, ITK and so nnU-Net take the axes as LPS.
    grid = grid_of(_RAS_TO_LPS @ np.diag([*header["pixdim"][1:4], 1]))
    return grid, Remarks(warnings=("the header gives no orientation: LPS is assumed, so check left and right",))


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
