"""Where voxels lie in the patient, in LPS millimetres."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import DTypeLike, NDArray

from nnunet_fbp._support.errors import FBPError

_BODY_AXIS = {"L": 0, "R": 0, "P": 1, "A": 1, "S": 2, "I": 2}
_SAME_PLACE_VOXELS = 0.1  # Headers round their geometry, and no label moves by this much.


@dataclass(frozen=True)
class Grid:
    """The geometry of an image without its voxels. All but the shape is in SimpleITK's order, (x, y, z)."""

    shape_zyx: tuple[int, ...]
    spacing_mm: tuple[float, ...]
    origin_mm: tuple[float, ...]
    direction: tuple[float, ...]

    @classmethod
    def of(cls, image: sitk.Image) -> Self:
        """Return the grid of an image."""
        return cls(image.GetSize()[::-1], image.GetSpacing(), image.GetOrigin(), image.GetDirection())

    @classmethod
    def from_affine(cls, affine: NDArray[np.float64], shape_zyx: Sequence[int]) -> Self:
        """Return the grid whose (x, y, z) indices a 4×4 matrix takes to LPS millimetres."""
        spacing = np.linalg.norm(affine[:3, :3], axis=0)
        parts = spacing, affine[:3, 3], (affine[:3, :3] / spacing).ravel()
        return cls(tuple(shape_zyx), *(tuple(part.tolist()) for part in parts))

    @property
    def affine(self) -> NDArray[np.float64]:
        """The 4×4 matrix from (x, y, z) indices to LPS millimetres."""
        affine = np.eye(4)
        affine[:3] = np.column_stack([np.reshape(self.direction, (3, 3)) * self.spacing_mm, self.origin_mm])
        return affine

    @property
    def orientation(self) -> str:
        """The sides of the body that x, y and z point to, such as LPS."""
        return orientation_of(self.direction)

    @property
    def voxel_ml(self) -> float:
        """The volume of one voxel."""
        return abs(float(np.linalg.det(self.affine))) / 1000

    @property
    def upright(self) -> Grid:
        """The grid turned exactly onto its nearest body axes, with its corner at zero.

        It is how a network sees a scan, and is the same however the scan is stored or slightly tilted.
        """
        affine = np.diag([0.0, 0.0, 0.0, 1.0])
        for axis, (letter, size, mm) in enumerate(
            zip(self.orientation, self.shape_zyx[::-1], self.spacing_mm, strict=True)
        ):
            step = round(mm, 4)
            affine[_BODY_AXIS[letter], [axis, 3]] = (step, 0) if letter in "LPS" else (-step, step * (size - 1))
        return Grid.from_affine(affine, self.shape_zyx)

    def in_lps(self, array_zyx: NDArray[Any]) -> tuple[NDArray[Any], list[float]]:
        """Return a view of an array on this grid turned to LPS, and its spacing as (z, y, x)."""
        axes, flips = reorientation(self.orientation, "LPS")
        return np.flip(array_zyx.transpose(axes), tuple(np.flatnonzero(flips))), [self.spacing_mm[2 - a] for a in axes]

    def turned(self, orientation: str) -> tuple[list[float], list[int]]:
        """Return the spacing and the shape as (z, y, x), once the axes are in another orientation."""
        axes, _ = reorientation(self.orientation, orientation)
        return [self.spacing_mm[2 - axis] for axis in axes], [self.shape_zyx[axis] for axis in axes]

    def image(self, array_zyx: NDArray[Any]) -> sitk.Image:
        """Return a copy of an array as an image on this grid."""
        return self.placed(sitk.GetImageFromArray(array_zyx, isVector=False))

    def blank(self, dtype: DTypeLike) -> tuple[sitk.Image, NDArray[Any]]:
        """Return an image of zeros, and its own voxels to be filled before it is used. This saves a scan-sized copy."""
        kind = sitk.GetImageFromArray(np.zeros((1, 1, 1), dtype)).GetPixelID()
        image = self.placed(sitk.Image([int(size) for size in self.shape_zyx[::-1]], kind))
        interface = sitk.GetArrayViewFromImage(image).__array_interface__
        writable = SimpleNamespace(owner=image, __array_interface__=interface | {"data": (interface["data"][0], False)})
        return image, np.asarray(writable)

    def placed(self, image: sitk.Image) -> sitk.Image:
        """Give an image this grid's geometry, and return it."""
        image.SetSpacing(self.spacing_mm)
        image.SetOrigin(self.origin_mm)
        image.SetDirection(self.direction)
        return image

    def matches(self, other: Grid) -> bool:
        """Tell whether each voxel of the other grid lies where it does in this one, to a tenth along each axis."""
        drift_voxels = np.abs(np.linalg.solve(self.affine, other.affine) - np.eye(4)) @ [*self.shape_zyx[::-1], 1]
        return self.shape_zyx == other.shape_zyx and bool(drift_voxels.max() < _SAME_PLACE_VOXELS)


def orientation_of(direction: Iterable[float]) -> str:
    """Return the orientation code nearest to a direction matrix, given row by row."""
    return str(sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(tuple(direction)))


def check_orientation(code: str) -> str:
    """Return an orientation code in capitals, or refuse it."""
    if sorted(_BODY_AXIS.get(letter, -1) for letter in code.upper()) != [0, 1, 2]:
        raise FBPError(f"{code!r} is no orientation. Give one each of L/R, P/A and S/I, such as LPS or RAS.")
    return code.upper()


def reorientation(source: str, target: str) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """Return the transposition, and then the flips, that turn a (z, y, x) array to another orientation."""
    source, target = source[::-1], target[::-1]
    axes = tuple([_BODY_AXIS[letter] for letter in source].index(_BODY_AXIS[letter]) for letter in target)
    return axes, tuple(source[axis] != letter for axis, letter in zip(axes, target, strict=True))
