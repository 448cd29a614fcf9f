"""The atlas and organ boxes, from files to files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import SimpleITK as sitk

from atlas import Atlas, Prior, build_atlas
from localizer import OrganBox
from nnunet_fbp.batch import Failures, progress
from nnunet_fbp.datasets import Dataset
from nnunet_fbp.errors import FBPError
from nnunet_fbp.files import Json
from nnunet_fbp.predict.record import prior_entry
from nnunet_fbp.scans.cases import Case, check_no_overwrite, find_cases, output_paths, read_labels
from nnunet_fbp.scans.volumes import write_volume


def atlas_of_dataset(dataset: Path | str) -> Atlas:
    """Build the atlas of an nnU-Net dataset, given as its folder, number or name."""
    opened = Dataset.open(dataset)
    return build_atlas(map(opened.read_ct, progress(opened.cases, "Reading")), opened.labels.by_name)


def apply_atlas(
    scans: Path, labels: Path, atlases: Sequence[Atlas], output: Path, failures: Failures, series: Sequence[str] = ()
) -> dict[str, Json]:
    """Pass finished label maps through the prior. They are matched to scans by name. Return what was done to each."""
    if not atlases:
        raise FBPError("The model has no atlas. Make one with nnunet-fbp atlas build, and give it with --atlas.")
    scan_cases, label_cases = find_cases(scans, series=series, exclude=output), find_cases(labels, exclude=output)
    by_name = {case.name: case for case in scan_cases}
    if len(scan_cases) == 1 and labels.is_file():
        by_name[label_cases[0].name] = scan_cases[0]
    paths = output_paths(label_cases, output, scan_cases)

    def review(case: Case) -> Json:
        if case.name not in by_name:
            raise FBPError(f"{scans} holds no scan of this name.")
        [scan] = by_name[case.name].read()
        given = read_labels(case.sources[0].paths[0], scan.image)
        prior = Prior.of(scan.image, atlases)
        result, changes = prior.review(given.image)
        write_volume(result, paths[case], given.nifti_header)
        return prior_entry(prior, changes) | {"flags": changes.flags}

    return {case.name: entry for case, entry in failures.each(label_cases, "Applying the atlas", review).items()}


def write_crops(case: Case, scan: sitk.Image, boxes: Mapping[str, OrganBox], folder: Path) -> None:
    """Write the part of a scan in each box."""
    paths = {name: folder / f"{''.join(c if c.isalnum() else '_' for c in name)}.nii.gz" for name in boxes}
    check_no_overwrite([case], paths.values())
    for name, box in boxes.items():
        write_volume(box.crop(scan), paths[name])
