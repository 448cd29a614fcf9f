"""The organ boxes of one scan, and its crops."""

from collections.abc import Sequence
from pathlib import Path

import SimpleITK as sitk

from localizer import Localizer, OrganBox
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.predict.locating import compiled
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.outputs import Output, check_outputs, stamp_of
from nnunet_fbp.scans.volumes import write_volume


def locate_file(
    path: Path,
    localizer: Path | None = None,
    crops: Path | None = None,
    series: Sequence[str] = (),
    *,
    overwrite: bool = False,
) -> tuple[sitk.Image, dict[str, OrganBox]]:
    """Return the only scan under a path with its boxes, and write the part in each box into the folder `crops`."""
    case, *others = find_cases(path, series=series, exclude=crops)
    if others:
        raise FBPError(f"{path} holds {len(others) + 1} scans, and locate takes one. Choose a series with --series.")
    loaded, stamp = Localizer.load(localizer), stamp_of("locate", case.place)
    stems = {name: "".join(c if c.isalnum() else "_" for c in name) for name in loaded.organs}
    paths = {name: crops / f"{stem}.nii.gz" for name, stem in stems.items() if crops}
    check_outputs([Output.volume(path, stamp, is_ct=True) for path in paths.values()], case.paths, overwrite=overwrite)
    scan = case.read()[0].image
    boxes = compiled(loaded)(scan)
    for name in paths.keys() & boxes.keys():
        write_volume(boxes[name].crop(scan), paths[name], stamp=stamp)
    return scan, boxes
