"""Train the study model through the plugin's commands, pack it as the starter, and score it on unseen scans."""

import shutil
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from common import LABELS, organ_dice, parser, read_organs, respaced, table, torso_folds

from nnunet_fbp import Predictor
from nnunet_fbp.evaluation.pictures import draw_labels
from nnunet_fbp.files import write_json
from nnunet_fbp.predict.checkpoint import read_checkpoint
from nnunet_fbp.predict.model import ATLAS_KEY, CHECKPOINT, STARTER
from nnunet_fbp.simulation.sites import Workspace

DATASET = "Dataset901_Study"
OPTIONS = {"adaptation": "none", "spacing_mm": 1.5, "epochs": 60, "steps_per_epoch": 100, "seed": 0}
# nnU-Net draws cases evenly. Copies give the three fine scans a third of the patches.
COPIES = {"philips": ("pairs/philips/soft", 5), "siemens": ("pairs/siemens/soft", 5), "abdomen": ("abdomen/ct", 10)}


def write_dataset(data: Path, workspace: Workspace) -> None:
    folds = torso_folds(data)
    cases = {
        case.name: (
            respaced(sitk.ReadImage(case / "ct.nii.gz"), (3, 3, 3), sitk.sitkBSpline),
            respaced(read_organs(case / "labels.nii.gz"), (3, 3, 3), sitk.sitkLabelLinear),
        )
        for fold in folds
        for case in fold
    }
    for name, (stem, count) in COPIES.items():
        images = sitk.ReadImage(data / f"{stem}.nii.gz"), read_organs((data / stem).with_name("labels.nii.gz"))
        cases |= {f"{name}_{i}": images for i in range(count)}
    folder = workspace.write_dataset(DATASET, cases, LABELS, OPTIONS)
    held_out = [case.name for case in folds[0]]
    write_json(
        [{"train": [name for name in cases if name not in held_out], "val": held_out}], folder / "splits_final.json"
    )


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


def score(data: Path, work: Path) -> None:
    predictor = Predictor("starter", adapt=True)

    def scored(scan_path: Path, picture: bool = False) -> list[float]:
        scan, truth = sitk.ReadImage(scan_path), read_organs(scan_path.with_name("labels.nii.gz"))
        found = predictor.predict(scan)
        if picture:
            draw_labels(scan, {"labels": truth, "starter": found}, LABELS, work / f"{scan_path.parent.name}.png")
        lungs = [sitk.Cast((image == 1) | (image == 2), sitk.sitkUInt8) for image in (found, truth)]
        return [*organ_dice(found, truth), organ_dice(*lungs)[0]]

    rows = [[name, *scored(data / f"{name}.nii.gz", picture=True)] for name in ("pairs/ge/sharp", "example/ct")]
    torsos = [scored(case / "ct.nii.gz") for case in torso_folds(data)[0]]
    table(["Dice", *LABELS, "lung"], [*rows, [f"{len(torsos)} torsos", *np.nanmean(torsos, 0)]])


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--score-only", action="store_true", help="score the shipped model")
    args = arguments.parse_args()
    workspace = Workspace(args.work / "study")
    if not args.score_only:
        if not (workspace.folder / "results").exists():
            write_dataset(args.data, workspace)
            workspace.run("nnUNetv2_plan_and_preprocess", "-d", 901, "-pl", "FBPPlanner", "-npfp", 2)
        workspace.run("nnUNetv2_train", 901, "3d_fullres", 0, "-tr", "FBPTrainer", "--c")
        pack(workspace.folder / "results" / DATASET / "FBPTrainer__nnUNetPlans__3d_fullres")
    score(args.data, workspace.folder)


if __name__ == "__main__":
    main()
