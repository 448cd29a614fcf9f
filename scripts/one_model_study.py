"""With no target site, which serves every kernel better: one common soft kernel, or kernel augmentation?

Both are fine-tuned from the starter, with equal budgets, on a mix of real sharp and soft scans. They are
scored on the real pair that neither has seen, and on a real abdomen rescanned through the simulator.
"""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
from common import LABELS, organ_dice, parser, read_organs, respaced, table, torso_folds

from nnunet_fbp import Predictor
from nnunet_fbp.predict.model import CHECKPOINT, STARTER
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.simulation.scanner import Protocol, project, reconstruct
from nnunet_fbp.simulation.sites import Labelled, Workspace

METHODS = "common", "augment"
OPTIONS = {"spacing_mm": 1.5, "epochs": 10, "steps_per_epoch": 50, "batch_size": 2, "seed": 0}
FINE = "pairs/philips/sharp", "pairs/siemens/sharp", "abdomen/ct"


def labelled(path: Path) -> Labelled:
    return sitk.ReadImage(path), read_organs(path.with_name("labels.nii.gz"))


def trained(data: Path, workspace: Workspace, number: int, method: str) -> Path:
    name = f"Dataset{number}_{method}"
    model = workspace.folder / "results" / name / "FBPTrainer__nnUNetPlans__3d_fullres"
    if not (model / "fold_0" / CHECKPOINT).exists():
        cases = {f"fine{i}_{copy}": labelled(data / f"{stem}.nii.gz") for i, stem in enumerate(FINE) for copy in "ab"}
        cases |= {case.name: labelled(case / "ct.nii.gz") for case in torso_folds(data)[1][:4]}
        workspace.write_dataset(name, cases, LABELS, OPTIONS | {"adaptation": method})
        workspace.run("nnUNetv2_plan_and_preprocess", "-d", number, "-pl", "FBPPlanner", "-npfp", 1)
        weights = STARTER / "fold_0" / CHECKPOINT
        workspace.run("nnUNetv2_train", number, "3d_fullres", 0, "-tr", "FBPTrainer", "-pretrained_weights", weights)
    return model


def test_scans(data: Path) -> dict[str, Labelled]:
    scans = {f"ge {kind}": labelled(data / f"pairs/ge/{kind}.nii.gz") for kind in ("soft", "sharp")}
    scan, truth = (image[:, :, 50:] for image in labelled(data / "example/ct.nii.gz"))
    fine = [respaced(scan, (1.3, 1.3, 6), sitk.sitkLinear), respaced(truth, (1.3, 1.3, 6), sitk.sitkLabelLinear)]
    rows = fine[0].GetWidth() - fine[0].GetHeight()
    scan, truth = (
        sitk.ConstantPad(image, (0, rows // 2, 0), (0, rows - rows // 2, 0), fill)
        for image, fill in zip(fine, (-1000, 0), strict=True)
    )
    sinograms = project(sitk.GetArrayFromImage(scan).astype(np.float32), 1.3)
    for kernel in ("hamming", "ram-lak", "edge-enhancing"):
        scans[f"simulated {kernel}"] = Grid.of(scan).image(reconstruct(sinograms, Protocol(kernel, 1e5), 0)), truth
    return scans


def main() -> None:
    args = parser(__doc__).parse_args()
    workspace = Workspace(args.work / "one_model")
    models = {method: trained(args.data, workspace, 911 + i, method) for i, method in enumerate(METHODS)}
    scans, rows = test_scans(args.data), []
    for method, model in models.items():
        for adapt in (False, True):
            predictor = Predictor(model, adapt=adapt)
            scores = [np.nanmean(organ_dice(predictor.predict(scan), truth)) for scan, truth in scans.values()]
            rows.append([f"`{method}`" + ", `--adapt`" * adapt, *scores, np.mean(scores)])
    table(["Mean Dice", *scans, "Mean"], rows)


if __name__ == "__main__":
    main()
