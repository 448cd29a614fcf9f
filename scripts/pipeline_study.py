"""What the prior and the crop do to the study model's predictions, on scans that it was not trained on."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import cc3d
import numpy as np
import SimpleITK as sitk
from common import (
    LABELS,
    benchmark_torso,
    cuts,
    labelled,
    model_path,
    organ_dice,
    parser,
    run_parts,
    table,
    torso_folds,
)
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation

from localizer import OrganBox
from nnunet_fbp import Predictor
from nnunet_fbp.evaluation.metrics import compare_masks
from nnunet_fbp.predict.scores.accumulator import BlockScores
from nnunet_fbp.preprocessing.inputs import network_labels
from nnunet_fbp.scans.grid import Grid

view = sitk.GetArrayViewFromImage
Boxes = dict[str, OrganBox]
FAULTS: dict[str, Callable[[Boxes], Boxes]] = {
    "cropped": lambda boxes: boxes,
    "boxes shifted 30 mm": lambda boxes: {
        name: OrganBox.around(box.corners_mm + 30 / 3**0.5) for name, box in boxes.items()
    },
    "boxes shrunk to half": lambda boxes: {
        name: OrganBox.around((box.corners_mm + box.corners_mm.mean(0)) / 2) for name, box in boxes.items()
    },
    "boxes dropped": lambda boxes: {},
}


def held_out(data: Path, torsos: slice, *, cut: bool) -> Iterator[tuple[sitk.Image, sitk.Image]]:
    paths = [
        data / "pairs/ge/soft.nii.gz",
        data / "example/ct.nii.gz",
        *(c / "ct.nii.gz" for c in torso_folds(data)[0][torsos]),
    ]
    for path in paths:
        images = labelled(path)
        yield from cuts(*images).values() if cut and "torso" in path.parent.name else [images]


def stray_ml(found: sitk.Image, truth: sitk.Image) -> np.ndarray:
    """Return for each organ the volume of its pieces that do not touch the true organ."""
    pieces = cc3d.connected_components(view(found).copy())
    stray = ~np.isin(pieces, np.unique(pieces[view(found) == view(truth)]))
    return np.bincount(view(found)[stray], minlength=len(LABELS) + 1)[1:] * Grid.of(truth).voxel_ml


def strays(args: Namespace) -> None:
    data = args.data
    # Without the crop, so that it hides no stray.
    predictors = [Predictor(model_path(args, "study"), adapt=True, crop=False, prior=on) for on in (False, True)]
    results = defaultdict(list)
    for scan, truth in held_out(data, slice(None), cut=True):
        plain, prior = (predictor.predict(scan) for predictor in predictors)
        largest = sitk.GetArrayFromImage(plain)
        for value in LABELS.values():
            largest = remove_all_but_largest_component_from_segmentation(largest, value)
        for way, found in (
            ("network alone", plain),
            ("largest component", Grid.of(plain).image(largest)),
            ("prior", prior),
        ):
            distances = [
                compare_masks(view(found) == v, view(truth) == v, scan.GetSpacing()[::-1], 0)["hd95_mm"]
                for v in LABELS.values()
            ]
            results[way].append([organ_dice(found, truth), distances, stray_ml(found, truth)])
    rows = []
    for way, (dices, distances, volumes) in ((way, np.transpose(found, (1, 0, 2))) for way, found in results.items()):
        gone = 1 - volumes.sum() / np.array(results["network alone"])[:, 2].sum()
        strayed = f"{volumes.sum():.0f}", f"{gone:.1%}", f"{volumes[np.isnan(dices)].sum():.0f}"
        rows.append([way, *strayed, f"{np.nanmean(distances):.1f}", *np.nanmean(dices, 0)])
    table(
        [f"{len(results['prior'])} scans", "Stray (ml)", "Gone", "Of organs out of view (ml)", "HD95 (mm)", *LABELS],
        rows,
    )


def crop(args: Namespace) -> None:
    data = args.data
    predictors = {"uncropped": Predictor(model_path(args, "study"), adapt=True, crop=False)}
    for name, fault in FAULTS.items():
        predictors[name] = predictor = Predictor(model_path(args, "study"), adapt=True)
        locate = predictor.loaded.locate
        predictor.loaded = replace(predictor.loaded, locate=lambda scan, f=fault, locate=locate: f(locate(scan)))
    results = defaultdict(list)
    for scan, truth in held_out(data, slice(None, None, 3), cut=False):
        for name, predictor in predictors.items():
            with patch.object(BlockScores, "add", autospec=True, side_effect=BlockScores.add) as add:
                prediction = predictor.run(scan)
            unseen = network_labels(truth, prediction.geometry)
            for part in (part for call in add.call_args_list for part in call.args[1]):
                unseen[part.box] = 0
            results[name].append(
                [np.nanmean(organ_dice(prediction.labels, truth)), np.count_nonzero(unseen), add.call_count]
            )
    rows = [[name, np.mean(found, 0)[0], *np.sum(found, 0)[1:].astype(int)] for name, found in results.items()]
    table([f"{len(results['cropped'])} scans", "Mean Dice", "True voxels outside the region", "Tiles"], rows, 4)


def tiles(args: Namespace) -> None:
    data = args.data
    scans = {"example, mirrored to 600 mm": benchmark_torso(data)[0][52:460, 52:460]}
    scans |= {case.name: sitk.ReadImage(case / "ct.nii.gz") for case in torso_folds(data)[0][::3]}
    predictors = (
        Predictor(model_path(args, "study")),
        Predictor(model_path(args, "study"), organs=("kidney_left", "kidney_right")),
    )
    rows = []
    for name, scan in scans.items():
        counts = [predictor.run(scan).record["tiles"] for predictor in predictors]
        saved = [f"{count['computed']} ({count['without_crop'] / count['computed']:.1f}x)" for count in counts]
        rows.append([name, round(scan.GetWidth() * scan.GetSpacing()[0]), counts[0]["without_crop"], *saved])
    table(["Tiles", "Field of view (mm)", "Uncropped", "Eight organs", "Kidneys"], rows)


if __name__ == "__main__":
    run_parts(parser(__doc__), strays, crop, tiles)
