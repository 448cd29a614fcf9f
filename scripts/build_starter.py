"""Self-train a new starter, pack it, and score any starter on unseen patients.

The shipped weights are not from this recipe, which has not been run to its end. Their card names theirs.

`pairs/ge`, `hcc009`, three limbs and a fifth of the torso patients are never trained on, and no choice was made by
them. Choices are made on `example` and another fifth, which only the final run trains on. It takes a GPU.

first_labels: the starter of the last release labels the cohort.
teachers: a model for each spacing, which learns from those of the first labels that looked right.
second_labels: the teachers label the cohort together.
mend: their labels are put on the scans' edges and mended. Look at the pictures that this draws.
train: the final run goes on from the teacher of its spacing.
"""

import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from common import (
    DATASET,
    LABELS,
    SLIVER_ML,
    labelled,
    model_path,
    organ_dice,
    parser,
    refined,
    respaced,
    run_parts,
    table,
    torso_folds,
    volumes_ml,
)
from scipy import ndimage
from self_labels import LUNGS, carried, ensemble_labels, on_edges, with_vessels
from training import prepared, trained, weights_of

from nnunet_fbp import Predictor, profile
from nnunet_fbp._support.files import read_json, write_json
from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.evaluation.metrics import dice
from nnunet_fbp.evaluation.pictures import draw_labels
from nnunet_fbp.model.checkpoint import read_checkpoint
from nnunet_fbp.model.folder import ATLAS_KEY, CHECKPOINT, STARTER
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.simulation.sites import Labelled
from nnunet_fbp.workflows.workspace import Workspace

FINE = "abdomen/ct", "pairs/philips/soft", "pairs/siemens/soft", "example/ct"
NEVER_SEEN = "hcc009", "sts006", "sts010", "sts011"
MISLABELLED = "torso_05", "torso_22", "torso_69"  # Their spleen takes in stomach.
WRONG_AT_FIRST = "colon0518", "lidc0314", "lusc2605", "pancreas001", "hcc007_phase1"


def copies(case: str) -> int:
    """Give the fine scans three quarters of the patches, and most to the one with TotalSegmentator's labels."""
    return {"torso": 1, "limb": 2, "example": 14, "abdomen": 9}.get(case.split("_")[0], 6)


def training_cases(
    data: Path, torsos: list[Path], fine: tuple[str, ...], cohort: Path, spacing_mm: float
) -> dict[str, Labelled]:
    def upsampled(case: Path) -> Labelled:
        scan, truth, spacing = *labelled(case / "ct.nii.gz"), (spacing_mm,) * 3
        # Neither way of upsampling looks like a real scan, so the network is shown both.
        scan = refined(scan, spacing) if int(case.name[-2:]) % 3 else respaced(scan, spacing, sitk.sitkBSpline)
        return scan, respaced(truth, spacing, sitk.sitkLabelLinear)

    torsos = [case for case in torsos if case.name not in MISLABELLED]
    cases = dict(zip((case.name for case in torsos), thread_map(upsampled, torsos), strict=True))
    for stem in fine:
        scan, truth = labelled(data / f"{stem}.nii.gz")
        cases[Path(stem).parent.name] = scan, with_vessels(truth)
    for path in sorted(cohort.glob("*.nii.gz")):
        cases[f"cohort_{path.name[:-7]}"] = sitk.ReadImage(data / "cohort" / path.name), sitk.ReadImage(path)
    for path in seen(data / "limbs"):
        scan = sitk.ReadImage(path)
        cases[f"limb_{path.name[:-7]}"] = scan, Grid.of(scan).blank(np.uint8)[0]
    return cases


def seen(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*.nii.gz")) if not path.name.startswith(NEVER_SEEN)]


def tuning_set(args: Namespace, spacing_mm: float) -> Workspace:
    """Return the dataset that leaves out the scans on which choices are made."""
    torsos = [case for fold in torso_folds(args.data)[2:] for case in fold]
    given = args.data, torsos, FINE[:-1], args.work / "first_labels", spacing_mm
    return prepared(args.work / f"tuning_{spacing_mm:g}", lambda: training_cases(*given), {"spacing_mm": spacing_mm})


def tuning_dice(data: Path, model: Path) -> list[float]:
    """Return the network's own mean Dice on `example`, and on the torsos for tuning."""
    predictor = Predictor(model, prior=False, crop=False)
    groups = [data / "example/ct.nii.gz"], [case / "ct.nii.gz" for case in torso_folds(data)[1]]
    return [float(np.mean([mean_dice(predictor, path) for path in paths])) for paths in groups]


def mean_dice(predictor: Predictor, path: Path) -> float:
    scan, truth = labelled(path)
    return float(np.mean(organ_dice(predictor.predict(scan), truth), where=volumes_ml(truth) > SLIVER_ML))


def first_labels(args: Namespace) -> None:
    predictor, folder = Predictor(args.work / "models/released", step_size=0.6), args.work / "first_labels"
    folder.mkdir(parents=True, exist_ok=True)
    for path in seen(args.data / "cohort"):
        if not path.name.startswith(WRONG_AT_FIRST):
            scan = sitk.ReadImage(path)
            sitk.WriteImage(on_edges(scan, mended(path.name, scan, predictor.predict(scan))), folder / path.name)


def mended(name: str, scan: sitk.Image, labels: sitk.Image) -> sitk.Image:
    """Take out what looked wrong in the pictures."""
    hu, array = sitk.GetArrayFromImage(scan), sitk.GetArrayFromImage(labels)
    if name.startswith("hcc005"):  # The stomach, full of contrast agent, touches the spleen.
        stomach = ndimage.binary_dilation(ndimage.binary_opening(hu > 200, iterations=2), iterations=2)
        array[stomach & (array == LABELS["spleen"])] = 0
    return Grid.of(labels).image(array)


def teacher(args: Namespace, spacing_mm: float) -> Path:
    schedule = {"epochs": 30, "minutes": args.minutes}
    return trained(tuning_set(args, spacing_mm), "Teacher", schedule, batch_size=8, copies=copies)


def teachers(args: Namespace) -> None:
    rows = [[f"{mm:g} mm", *tuning_dice(args.data, teacher(args, mm))] for mm in args.spacings_mm]
    table(["Mean Dice", "example", "Torsos"], rows)


def second_labels(args: Namespace) -> None:
    options = {"prior": False, "crop": False, "step_size": 0.5, "save_probabilities": True}
    predictors = [Predictor(teacher(args, mm), **options) for mm in args.spacings_mm]
    (folder := args.work / "second_labels").mkdir(parents=True, exist_ok=True)
    for path in seen(args.data / "cohort"):
        sitk.WriteImage(ensemble_labels(sitk.ReadImage(path), predictors), folder / path.name)


def mend(args: Namespace) -> None:
    """A visit's plain scan and earlier phases take the labels of its last one."""
    paths, folder = seen(args.data / "cohort"), args.work / "labels"
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        last = max(path.parent.glob(f"{path.name.split('_')[0]}_phase*"), default=path)
        scan, source = sitk.ReadImage(path), sitk.ReadImage(last)
        labels = mended(last.name, source, sitk.ReadImage(args.work / "second_labels" / last.name))
        labels = on_edges(scan, labels if last == path else carried(labels, source, scan))
        sitk.WriteImage(labels, folder / path.name)
        draw_labels(scan, {"mended": labels}, LABELS, args.work / f"mended_{path.name[:-7]}.png")


def train(args: Namespace) -> None:
    torsos, base = [case for fold in torso_folds(args.data)[1:] for case in fold], teacher(args, args.spacing_mm)
    given = args.data, torsos, FINE, args.work / "labels", args.spacing_mm
    workspace = prepared(args.work / "starter", lambda: training_cases(*given), {"base_model": str(base.resolve())})
    schedule = {"epochs": 40, "minutes": args.minutes, "learning_rate": 3e-3}
    trained(workspace, "FBPPlans", schedule, batch_size=16, copies=copies, atlas=True)


def pack(args: Namespace) -> None:
    """Copy what prediction needs, with the weights in half precision and the kernels of the fine scans."""
    model = Workspace(args.work / "starter").model(DATASET, "FBPPlans")
    content = read_checkpoint(model / "fold_0" / CHECKPOINT)
    packed = {key: content[key] for key in ("trainer_name", "inference_allowed_mirroring_axes")} | {
        "init_args": {key: content["init_args"][key] for key in ("configuration", ATLAS_KEY)},
        "network_weights": weights_of(model),
    }
    torch.save(packed, STARTER / "fold_0" / CHECKPOINT)
    shutil.copyfile(model / "dataset.json", STARTER / "dataset.json")
    plans = read_json(model / "plans.json")
    kernels = profile([sitk.ReadImage(args.data / f"{stem}.nii.gz") for stem in FINE[:-1]])
    plans["fbp"]["profile"] = kernels.model_copy(update={"orientation": None}).model_dump(mode="json")
    plans["fbp"]["adaptation"]["training"] = plans["fbp"]["profile"]
    del plans["fbp"]["base_model"]
    write_json(plans, STARTER / "plans.json")


def score(args: Namespace) -> None:
    predictor = Predictor(model_path(args, args.model), adapt=True)

    def dices(path: Path) -> list[float]:
        scan, truth = labelled(path)
        found = predictor.predict(scan)
        lungs = (np.isin(sitk.GetArrayViewFromImage(image), LUNGS) for image in (found, truth))
        return [*organ_dice(found, truth), dice(*lungs)]

    rows = [[f"ge {kind}", *dices(args.data / f"pairs/ge/{kind}.nii.gz")] for kind in ("sharp", "soft")]
    torsos = [dices(case / "ct.nii.gz") for case in torso_folds(args.data)[0]]
    table(["Dice", *LABELS, "lung"], [*rows, [f"{len(torsos)} torsos", *np.nanmean(torsos, 0)]])
    phases = sorted(args.data.glob("cohort/hcc009*.nii.gz"))
    limbs = [path for path in sorted(args.data.glob("limbs/*.nii.gz")) if path.name.startswith(NEVER_SEEN)]
    rows = [[path.name[:-7], *volumes_ml(predictor.predict(path))] for path in (*phases, *limbs)]
    table(["Volume (ml)", *LABELS], rows, 0)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--spacings-mm", type=float, nargs="+", default=[2.25, 3], help="of the teachers")
    arguments.add_argument("--spacing-mm", type=float, default=3, help="of the final run")
    arguments.add_argument("--minutes", type=float, default=5, help="of each run")
    arguments.add_argument("--model", default="starter", help="to score")
    run_parts(arguments, first_labels, teachers, second_labels, mend, train, pack, score)
