"""The organ boxes of one scan, and its crops."""

from collections.abc import Sequence
from pathlib import Path

import SimpleITK as sitk

from localizer import Localizer, OrganBox
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.predict.locating import compiled
from nnunet_fbp.scans.cases import find_cases
from nnunet_fbp.scans.outputs import check_no_overwrite
from nnunet_fbp.scans.volumes import write_volume


def locate_file(
    path: Path, localizer: Path | None = None, crops: Path | None = None, series: Sequence[str] = ()
) -> tuple[sitk.Image, dict[str, OrganBox]]:
    """Return the only scan under a path with its boxes, and write the part in each box into the folder `crops`."""
    case, *others = find_cases(path, series=series, exclude=crops)
    if others:
        raise FBPError(f"{path} holds {len(others) + 1} scans, and locate takes one. Choose a series with --series.")
    scan = case.read()[0].image
    boxes = compiled(Localizer.load(localizer))(scan)
    paths = {name: crops / f"{''.join(c if c.isalnum() else '_' for c in name)}.nii.gz" for name in boxes if crops}
    check_no_overwrite([case], paths.values())
    for name, output in paths.items():
        write_volume(boxes[name].crop(scan), output)
    return scan, boxes
