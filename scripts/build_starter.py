"""Train the starter through the plugin's commands, pack it, and score it on unseen scans.

`pairs/ge` and a fifth of the torso patients are never trained on, and no choice was made by them. The
spacing is chosen on `example`, `pairs/philips` and another fifth, which only the final run trains on.
"""

import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from common import LABELS, labelled, organ_dice, parser, refined, respaced, run_parts, table, torso_folds, trained
from scipy import ndimage

from nnunet_fbp import Predictor
from nnunet_fbp.evaluation.pictures import draw_labels
from nnunet_fbp.model.checkpoint import read_checkpoint
from nnunet_fbp.model.folder import ATLAS_KEY, CHECKPOINT, STARTER
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.simulation.sites import Labelled, Workspace

OPTIONS = {"adaptation": "none", "augmentation": "strong", "batch_size": 2, "steps_per_epoch": 100, "seed": 0}
# nnU-Net draws cases evenly. Copies give the fine scans two fifths of the patches.
COPIES = {"abdomen/ct": 8, "example/ct": 8, "pairs/philips/soft": 6, "pairs/siemens/soft": 5}
TUNING = "example/ct", "pairs/philips/soft"
MISLABELLED = "torso_05", "torso_22", "torso_69"  # Their spleen takes in stomach.
LARGEST_VESSEL_MM2 = 300


def with_vessels(labels: sitk.Image) -> sitk.Image:
    """Fill the small holes of each slice's lungs. People draw a lung with its vessels."""
    array = sitk.GetArrayFromImage(labels)
    for plane in array:
        for value in (LABELS["lung_left"], LABELS["lung_right"]):
            holes, _ = ndimage.label(ndimage.binary_fill_holes(plane == value) & (plane == 0))
            small = np.bincount(holes.ravel()) * labels.GetSpacing()[0] ** 2 < LARGEST_VESSEL_MM2
            plane[small[holes] & (holes > 0)] = value
    return Grid.of(labels).image(array)


def training_cases(data: Path, torsos: list[Path], fine: list[str], spacing_mm: float) -> dict[str, Labelled]:
    cases, spacing = {}, (spacing_mm,) * 3
    for number, case in enumerate(case for case in torsos if case.name not in MISLABELLED):
        scan, truth = labelled(case / "ct.nii.gz")
        # Neither way of upsampling looks like a real scan, so the network is shown both.
        scan = refined(scan, spacing) if number % 3 else respaced(scan, spacing, sitk.sitkBSpline)
        cases[case.name] = scan, respaced(truth, spacing, sitk.sitkLabelLinear)
    for stem in fine:
        scan, truth = labelled(data / f"{stem}.nii.gz")
        cases |= dict.fromkeys(
            (f"{Path(stem).parent.name}_{i}" for i in range(COPIES[stem])), (scan, with_vessels(truth))
        )
    return cases


def spacing(args: Namespace) -> None:
    folds, rows = torso_folds(args.data), []
    torsos, fine = [case for fold in folds[2:] for case in fold], [stem for stem in COPIES if stem not in TUNING]
    for mm in args.spacings_mm:
        options = OPTIONS | {"spacing_mm": mm, "epochs": 10, "steps_per_epoch": 40}
        workspace = Workspace(args.work / f"spacing_{mm:g}")
        predictor = Predictor(trained(workspace, lambda mm=mm: training_cases(args.data, torsos, fine, mm), options))
        groups = [[args.data / f"{stem}.nii.gz"] for stem in TUNING] + [[case / "ct.nii.gz" for case in folds[1]]]
        means = [np.mean([mean_dice(predictor, path) for path in paths]) for paths in groups]
        rows.append([f"{mm:g} mm", *means, np.mean(means)])
    table(["Mean Dice", *TUNING, f"{len(folds[1])} torsos", "Mean"], rows)


def mean_dice(predictor: Predictor, path: Path) -> float:
    """Leave out slivers, such as the kidneys' tips at the end of a chest."""
    scan, truth = labelled(path)
    volumes_ml = np.bincount(sitk.GetArrayViewFromImage(truth).ravel(), minlength=9)[1:] * Grid.of(truth).voxel_ml
    return float(np.mean(organ_dice(predictor.predict(scan), truth), where=volumes_ml > 10))


def train(args: Namespace) -> None:
    torsos = [case for fold in torso_folds(args.data)[1:] for case in fold]
    options = OPTIONS | {"spacing_mm": args.spacing_mm, "epochs": args.epochs}
    workspace = Workspace(args.work / "starter")
    pack(trained(workspace, lambda: training_cases(args.data, torsos, list(COPIES), args.spacing_mm), options))


def pack(model: Path) -> None:
    """Copy what prediction needs, with the weights in half precision."""
    content = read_checkpoint(model / "fold_0" / CHECKPOINT)
    (STARTER / "fold_0").mkdir(parents=True, exist_ok=True)
    packed = {key: content[key] for key in ("trainer_name", "inference_allowed_mirroring_axes")} | {
        "init_args": {key: content["init_args"][key] for key in ("configuration", ATLAS_KEY)},
        "network_weights": halved(content["network_weights"]),
    }
    torch.save(packed, STARTER / "fold_0" / CHECKPOINT)
    for name in ("plans.json", "dataset.json"):
        shutil.copyfile(model / name, STARTER / name)


def halved(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The network lists each layer under several names, which must go on sharing one tensor."""
    unique = {values.data_ptr(): values.half() if values.ndim > 1 else values for values in weights.values()}
    return {name: unique[values.data_ptr()] for name, values in weights.items()}


def score(args: Namespace) -> None:
    def scored(path: Path, adapt: bool, picture: bool = False) -> list[float]:
        scan, truth = labelled(path)
        found = predictors[adapt].predict(scan)
        if picture:
            draw_labels(scan, {"labels": truth, "starter": found}, LABELS, args.work / f"ge_{path.name[:-7]}.png")
        lungs = [sitk.Cast((image == 1) | (image == 2), sitk.sitkUInt8) for image in (found, truth)]
        return [*organ_dice(found, truth), organ_dice(*lungs)[0]]

    predictors = {adapt: Predictor(args.model, adapt=adapt) for adapt in (False, True)}
    rows = [
        [f"ge {kind}" + ", `--adapt`" * adapt, *scored(args.data / f"pairs/ge/{kind}.nii.gz", adapt, picture=adapt)]
        for kind in ("sharp", "soft")
        for adapt in predictors
    ]
    torsos = [scored(case / "ct.nii.gz", True) for case in torso_folds(args.data)[0]]
    table(["Dice", *LABELS, "lung"], [*rows, [f"{len(torsos)} torsos", *np.nanmean(torsos, 0)]])


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--spacings-mm", type=float, nargs="+", default=[2, 3, 4], help="to compare")
    arguments.add_argument("--spacing-mm", type=float, default=3, help="of the final run")
    arguments.add_argument("--epochs", type=int, default=80, help="of the final run")
    arguments.add_argument("--model", default="starter", help="the model to score")
    run_parts(arguments, spacing, train, score)
