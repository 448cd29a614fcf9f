"""Boxes along the LPS axes, and their files."""

import json
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator


class LocalizerError(ValueError):
    """Input that the localizer cannot use."""


class OrganBox(BaseModel):
    """A box's corners as (x, y, z) in LPS millimetres."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    min_mm: tuple[float, float, float]
    max_mm: tuple[float, float, float]
    confidence: float = Field(1.0, ge=0, le=1)

    @model_validator(mode="after")
    def _check_corners(self) -> Self:
        if not np.less(self.min_mm, self.max_mm).all():
            raise ValueError("min_mm must be below max_mm along each axis")
        return self

    @classmethod
    def around(cls, points_mm: NDArray[Any], confidence: float = 1.0) -> Self:
        """Return the smallest box that holds some points."""
        return cls(min_mm=points_mm.min(0).tolist(), max_mm=points_mm.max(0).tolist(), confidence=confidence)

    @classmethod
    def of_voxels(cls, image: sitk.Image, start: tuple[int, ...], size: tuple[int, ...]) -> Self:
        """Return the box around a block of an image's voxels, given as (x, y, z)."""
        corners = product(*((first - 0.5, first + n - 0.5) for first, n in zip(start, size, strict=True)))
        return cls.around(np.array([image.TransformContinuousIndexToPhysicalPoint(corner) for corner in corners]))

    @property
    def corners_mm(self) -> NDArray[np.float64]:
        """The low and the high corner, as rows."""
        return np.array([self.min_mm, self.max_mm])

    @property
    def volume_ml(self) -> float:
        """The box's volume."""
        return float(np.subtract(self.max_mm, self.min_mm).prod() / 1000)

    def iou(self, other: OrganBox) -> float:
        """Return the intersection over the union."""
        shared_ml = (np.minimum(self.max_mm, other.max_mm) - np.maximum(self.min_mm, other.min_mm)).clip(
            0
        ).prod() / 1000
        return float(shared_ml / (self.volume_ml + other.volume_ml - shared_ml))

    def crop(self, image: sitk.Image) -> sitk.Image:
        """Return the voxels of an image that the box reaches."""
        index = np.array(
            [image.TransformPhysicalPointToContinuousIndex(corner) for corner in product(*self.corners_mm.T)]
        )
        low = np.floor(index.min(0) + 0.5).clip(0, np.array(image.GetSize()) - 1).astype(int)
        high = np.ceil(index.max(0) + 0.5).clip(low + 1, image.GetSize()).astype(int)
        return sitk.RegionOfInterest(image, (high - low).tolist(), low.tolist())  # type: ignore[no-any-return]

    def as_json(self) -> dict[str, Any]:
        """Return the box as it stands in a box file."""
        return {key: np.round(value, 2).tolist() for key, value in self}


def boxes_of_labels(labels: sitk.Image, organs: Mapping[str, tuple[int, ...]]) -> dict[str, OrganBox]:
    """Return the box of each organ that is in a label map. An organ may have several label values."""
    statistics = sitk.LabelShapeStatisticsImageFilter()
    statistics.ComputePerimeterOff()
    statistics.Execute(labels)
    found = {value: statistics.GetBoundingBox(value) for value in statistics.GetLabels()}
    corners = {value: OrganBox.of_voxels(labels, box[:3], box[3:]).corners_mm for value, box in found.items()}
    parts = {name: [corners[value] for value in values if value in corners] for name, values in organs.items()}
    return {name: OrganBox.around(np.concatenate(points)) for name, points in parts.items() if points}


def read_boxes(path: Path) -> dict[str, OrganBox]:
    """Read a box file: {"liver": {"min_mm": [x, y, z], "max_mm": [x, y, z]}, ...}."""
    return {name: box for name, box in read_annotation(path).items() if box}


def read_annotation(path: Path) -> dict[str, OrganBox | None]:
    """Read a box file, with None for each organ that it gives as null, as no one looked for it."""
    try:
        return TypeAdapter(dict[str, OrganBox | None]).validate_python(json.loads(path.read_bytes()))
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:5])
        raise LocalizerError(f"{path}: {'; '.join(faults)}") from None
    except ValueError as error:
        raise LocalizerError(f"{path} is not valid JSON: {error}") from None
