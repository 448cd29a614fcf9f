"""The kinds in which Python may hand over a scan, and results in the same kind."""

from os import PathLike
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from nibabel.spatialimages import SpatialImage
from numpy.typing import NDArray

from nnunet_fbp._support.errors import FBPError, naming
from nnunet_fbp.scans.cases import check_channel
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.nifti import grid_from_ras
from nnunet_fbp.scans.scan import Scan, check_size

# An array is indexed (x, y, z), and its affine leads to RAS millimetres, as in nibabel.
type GivenScan = sitk.Image | SpatialImage | tuple[NDArray[Any], NDArray[Any]] | Path | str


def is_one_scan(given: object) -> bool:
    """Tell a scan from a sequence of them."""
    is_pair = isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], np.ndarray)
    return is_pair or isinstance(given, sitk.Image | SpatialImage | PathLike | str | np.ndarray)


def as_scan(given: GivenScan, first: Scan | None = None, *, is_ct: bool = True) -> Scan:
    """Return a checked scan, which must be on the grid of its `first` channel."""
    if isinstance(given, PathLike | str):
        case, *others = find_cases(given)
        if others:
            raise FBPError(f"{given} holds {len(others) + 1} scans, and one is wanted here.")
        [scan] = case.read([0] * is_ct)
    with naming(given if isinstance(given, PathLike | str) else "The scan"):
        if not isinstance(given, PathLike | str):
            scan = Scan(given if isinstance(given, sitk.Image) else _from_array(given))
        check_channel(scan.image, (first or scan).image, is_ct=is_ct)
    return scan


def in_kind_of(given: GivenScan, image: sitk.Image) -> Any:
    """Return an image on a given scan's grid in the kind of that scan. For a path, that is a SimpleITK image."""
    if isinstance(given, sitk.Image | PathLike | str):
        return image
    array = sitk.GetArrayFromImage(image).T
    if isinstance(given, tuple):
        return array, given[1]
    result = nib.Nifti1Image(array, given.affine, dtype=array.dtype)
    if isinstance(given.header, nib.Nifti1Header):
        result.header["xyzt_units"] = given.header["xyzt_units"]
    return result


def _from_array(given: object) -> sitk.Image:
    if isinstance(given, SpatialImage):
        array, affine, header = np.asanyarray(given.dataobj), given.affine, given.header
    elif isinstance(given, tuple) and len(given) == 2:
        array, affine, header = np.asarray(given[0]), given[1], None
    else:
        raise FBPError("give a path, a SimpleITK or nibabel image, or an array with its affine as (array, affine).")
    check_size(array.shape)
    if np.shape(affine) != (4, 4) or not (grid := grid_from_ras(np.asarray(affine), array.shape[2::-1], header)):
        raise FBPError("its affine must be a 4×4 matrix from (x, y, z) indices to RAS millimetres.")
    if array.dtype.kind not in "biuf":
        raise FBPError("its voxels are colours or complex numbers.")
    image, voxels = grid.blank({"f": "float32", "b": "uint8"}.get(array.dtype.kind, array.dtype.name))
    voxels[:] = array.reshape(array.shape[:3]).T
    return image
