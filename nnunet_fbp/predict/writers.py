"""The optional files of a case. Each writer takes its labels and their source to a file, or to a folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import numpy as np
import SimpleITK as sitk

from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.scans.archives import on_disk
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.outputs import SLICER_ENDING
from nnunet_fbp.scans.segments import Segment, slicer_segmentation
from nnunet_fbp.scans.volumes import write_volume


@dataclass(frozen=True)
class Labelled:
    """A case's labels, the organs that were asked for, and what its volumes are stamped and headed with."""

    case: Case
    labels: sitk.Image
    segments: Sequence[Segment]
    stamp: str
    nifti_header: object


@dataclass(frozen=True)
class Writer:
    """`ending` follows the case's name. A writer without one fills a folder of that name."""

    ending: str
    write: Callable[[Labelled, Path], None]
    needs_dicom: bool = False

    def files(self, path: Path, segments: Sequence[Segment]) -> list[Path]:
        """Return the files that it writes, given its path."""
        return [path] if self.ending else [_mask_path(path, segment) for segment in segments]


def _dicom_seg(result: Labelled, path: Path) -> None:
    from nnunet_fbp.scans.dicom.segmentation import write_dicom_seg

    with on_disk(result.case.sources[0]) as series:
        write_dicom_seg(result.labels, result.segments, series, path)


def _rtstruct(result: Labelled, path: Path) -> None:
    from nnunet_fbp.scans.dicom.structure_set import write_structure_set

    with on_disk(result.case.sources[0]) as series:
        write_structure_set(result.labels, result.segments, series, path)


def _slicer(result: Labelled, path: Path) -> None:
    write_volume(slicer_segmentation(result.labels, result.segments), path, stamp=result.stamp)


def _masks(result: Labelled, folder: Path) -> None:
    def write(segment: Segment) -> None:
        (mask, voxels), labels = Grid.of(result.labels).blank(np.uint8), sitk.GetArrayViewFromImage(result.labels)
        for value in segment.members:
            for plane, source in zip(voxels, labels, strict=True):
                if (own := source == value).any():
                    plane |= own
        write_volume(mask, _mask_path(folder, segment), result.nifti_header, result.stamp)

    thread_map(write, result.segments)


def _mask_path(folder: Path, segment: Segment) -> Path:
    """Escape what would lead out of the folder, hide the file, or be refused by some disk."""
    name = "".join(
        char if char.isalnum() or char in " _-()+," else quote(char, "").replace(".", "%2E") for char in segment.name
    )
    return folder / f"{name}.nii.gz"


# By the keyword of `predict_folder` that asks for each
WRITERS = {
    "dicom_seg": Writer(".seg.dcm", _dicom_seg, needs_dicom=True),
    "rtstruct": Writer(".rtstruct.dcm", _rtstruct, needs_dicom=True),
    "slicer": Writer(SLICER_ENDING, _slicer),
    "masks": Writer("", _masks),
}
