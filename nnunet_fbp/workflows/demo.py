"""The demo: a model trained at a simulated soft-kernel site meets the scans of a sharp one."""

import logging
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_fbp.evaluation.metrics import dice
from nnunet_fbp.evaluation.pictures import draw_labels
from nnunet_fbp.scans.cases import read_labels
from nnunet_fbp.scans.outputs import check_new_folder
from nnunet_fbp.simulation.phantom import LABELS
from nnunet_fbp.simulation.scanner import Protocol
from nnunet_fbp.simulation.sites import scan_phantom
from nnunet_fbp.workflows.workspace import Workspace

log = logging.getLogger(__name__)

_SOFT, _SHARP = Protocol("hamming", photons=6e3), Protocol("edge-enhancing", photons=6e3)
_SHAPE_ZYX, _SPACING_MM = (40, 160, 160), (1.0, 1.0, 3.0)
_TRAINING_SCANS, _TARGET_SCANS = 8, 4


@dataclass(frozen=True)
class DemoResult:
    """The mean Dice of each organ for each way of predicting, and the picture."""

    dice: dict[str, dict[str, float]]
    picture: Path


def run_demo(folder: Path, epochs: int) -> DemoResult:
    """Simulate both sites into an empty folder, and run the plugin's three commands on them."""
    check_new_folder(folder)
    log.info("Simulating %d labelled soft scans and %d unlabelled sharp ones.", _TRAINING_SCANS, _TARGET_SCANS)
    soft = {f"soft_{i}": scan_phantom(_SOFT, _SHAPE_ZYX, _SPACING_MM, i) for i in range(_TRAINING_SCANS)}
    sharp = {f"sharp_{i}": scan_phantom(_SHARP, _SHAPE_ZYX, _SPACING_MM, 100 + i) for i in range(_TARGET_SCANS)}
    workspace = Workspace(folder)
    options = {"epochs": epochs, "steps_per_epoch": 50, "patch_size": 32, "spacing_mm": [2.0, 2.0, 3.0], "seed": 0}
    dataset = workspace.write_dataset("Dataset001_Demo", soft, LABELS, options, test=sharp)

    outputs = {"without --adapt": folder / "unadapted", "with --adapt": folder / "adapted"}
    predict = "nnUNetv2_predict_fbp", "-i", dataset / "imagesTs", "-d", 1, "-tr", "FBPTrainer", "-o"
    for command in (
        ("nnUNetv2_plan_and_preprocess", "-d", 1, "-pl", "FBPPlanner", "-npfp", 1),
        ("nnUNetv2_train", 1, "3d_fullres", 0, "-tr", "FBPTrainer"),
        (*predict, outputs["without --adapt"]),
        (*predict, outputs["with --adapt"], "--adapt"),
    ):
        log.info("$ %s", shlex.join(map(str, command)))
        workspace.run(*command)

    results = {way: {name: read_labels(out / f"{name}.nii.gz").image for name in sharp} for way, out in outputs.items()}
    view = sitk.GetArrayViewFromImage
    scores = {
        way: {
            organ: float(
                np.mean([dice(view(found[name]) == value, view(truth) == value) for name, (_, truth) in sharp.items()])
            )
            for organ, value in LABELS.items()
            if value
        }
        for way, found in results.items()
    }
    name, (scan, truth) = next(iter(sharp.items()))
    shown = {"truth": truth} | {way: found[name] for way, found in results.items()}
    draw_labels(scan, shown, {organ: value for organ, value in LABELS.items() if value}, folder / "overlay.png")
    return DemoResult(scores, folder / "overlay.png")
