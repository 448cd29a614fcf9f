"""Building an atlas from a dataset, and applying one to finished label maps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from atlas import Atlas, Prior, build_atlas
from nnunet_fbp._support.batch import Failures, progress
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json
from nnunet_fbp.evaluation.runs import Run, description_of
from nnunet_fbp.model.dataset import Dataset
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.predict.record import prior_entry
from nnunet_fbp.scans.cases import Case, read_labels
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.outputs import Output, check_outputs, output_paths, stamp_of
from nnunet_fbp.scans.volumes import write_volume


def atlas_of_dataset(dataset: Dataset) -> Atlas:
    """Build the atlas of an nnU-Net dataset."""
    return build_atlas(map(dataset.read_ct, progress(dataset.cases, "Reading")), dataset.labels.by_name)


def apply_atlas(
    scans: Path,
    labels: Path,
    atlases: Sequence[Atlas],
    output: Path,
    failures: Failures,
    *,
    series: Sequence[str] = (),
    overwrite: bool = False,
) -> dict[str, Json]:
    """Pass finished label maps through the prior. They are matched to scans by name. Return what was done to each."""
    if not atlases:
        raise FBPError("The model has no atlas. Make one with nnunet-fbp atlas build, and give it with --atlas.")
    scan_cases, label_cases = find_cases(scans, series=series, exclude=output), find_cases(labels, exclude=output)
    by_name = {case.name: case for case in scan_cases}
    if len(scan_cases) == 1 and labels.is_file():
        by_name[label_cases[0].name] = scan_cases[0]
    if is_named := "labels" in (description := description_of(Run(labels))):
        for atlas in atlases:
            Labels.from_dataset(description).check_atlas(atlas, f"the dataset.json of {labels}")
    paths, stamps = output_paths(label_cases, output), {c: stamp_of("atlas apply", c.place) for c in label_cases}
    outputs = [Output.volume(paths[case], stamps[case]) for case in label_cases]
    check_outputs(outputs, (path for case in label_cases + scan_cases for path in case.paths), overwrite=overwrite)

    def review(case: Case) -> Json:
        if case.name not in by_name:
            raise FBPError(f"{scans} holds no scan of this name.")
        [scan] = by_name[case.name].read()
        given = read_labels(case.sources[0], scan.image)
        prior = Prior.of(scan.image, atlases)
        prior = prior if is_named else prior.recognised(given.image)
        result, changes = prior.review(given.image)
        write_volume(result, paths[case], given.nifti_header, stamps[case])
        unknown = [
            f"label {organ.value} was left alone: no dataset.json names it, and it is not where {organ.name} is"
            for organ in atlases[0].organs
            if organ.value in prior.ignored
        ]
        return {**prior_entry(prior, changes, np.eye(4)), "flags": changes.flags + unknown}

    return {case.name: entry for case, entry in failures.each(label_cases, "Applying the atlas", review).items()}
