"""Self-train a new starter, pack it, and score any starter on unseen patients.

The shipped weights are not from this recipe, which has not been run at full length. Their card names theirs.

`pairs/ge`, `hcc009`, three limbs and a fifth of the torso patients are never trained on, and no choice was made by
them. Training takes a GPU. Run build_peers.py's `from_history` first, and look at the pictures of each set of labels.

first_labels: the starter of version 0.1.0 labels the cohort.
teacher: it goes on training, with those of the first labels that looked right.
second_labels: the teacher labels the cohort again, at several sizes.
train: the teacher goes on training, with those of the second labels that looked right.
"""

from argparse import Namespace
from collections.abc import Callable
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

from nnunet_fbp import Predictor
from nnunet_fbp._support.files import read_json, write_json
from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.evaluation.metrics import dice
from nnunet_fbp.evaluation.pictures import draw_labels
from nnunet_fbp.model.checkpoint import read_checkpoint
from nnunet_fbp.model.folder import CHECKPOINT, STARTER
from nnunet_fbp.predict.devices.choosing import find_device
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.simulation.sites import Labelled
from nnunet_fbp.workflows.workspace import Workspace

FINE = "abdomen/ct", "pairs/philips/soft", "pairs/siemens/soft", "example/ct"
NEVER_SEEN = "hcc009", "sts006", "sts010", "sts011"
MISLABELLED = "torso_05", "torso_22", "torso_69"  # Their spleen takes in stomach.
LOOKED_WRONG = {"first_labels": ("colon0518", "lidc0314", "lusc2605", "pancreas001"), "second_labels": ()}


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
    for path in sound_labels(cohort):
        cases[f"cohort_{path.name[:-7]}"] = sitk.ReadImage(data / "cohort" / path.name), sitk.ReadImage(path)
    for path in seen(data / "limbs"):
        scan = sitk.ReadImage(path)
        cases[f"limb_{path.name[:-7]}"] = scan, Grid.of(scan).blank(np.uint8)[0]
    return cases


def sound_labels(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*.nii.gz")) if not path.name.startswith(LOOKED_WRONG[folder.name])]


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


def label_cohort(args: Namespace, name: str, label: Callable[[sitk.Image], sitk.Image]) -> None:
    """A visit's plain scan and earlier phases take the labels of its last phase."""
    (folder := args.work / name).mkdir(parents=True, exist_ok=True)
    for path in seen(args.data / "cohort"):
        last = max(path.parent.glob(f"{path.name.split('_')[0]}_phase*"), default=path)
        scan, source = sitk.ReadImage(path), sitk.ReadImage(last)
        labels = mended(last.name, source, label(source))
        labels = on_edges(scan, labels if last == path else carried(labels, source, scan))
        draw_labels(scan, {name: labels}, LABELS, folder / f"{path.name[:-7]}.png")
        sitk.WriteImage(labels, folder / path.name)


def first_labels(args: Namespace) -> None:
    label_cohort(args, "first_labels", Predictor(model_path(args, "released"), step_size=0.6).predict)


def mended(name: str, scan: sitk.Image, labels: sitk.Image) -> sitk.Image:
    """Take out what looked wrong in the pictures."""
    hu, array = sitk.GetArrayFromImage(scan), sitk.GetArrayFromImage(labels)
    if name.startswith("hcc005"):  # The stomach, full of contrast agent, touches the spleen.
        stomach = ndimage.binary_dilation(ndimage.binary_opening(hu > 200, iterations=2), iterations=2)
        array[stomach & (array == LABELS["spleen"])] = 0
    return Grid.of(labels).image(array)


def went_on(args: Namespace, name: str, base: Path, labels: str) -> Path:
    """Return a model that started from another, and learnt from all scans but those held out."""
    given = args.data, [case for fold in torso_folds(args.data)[1:] for case in fold], FINE, args.work / labels, 3
    workspace = prepared(args.work / name, lambda: training_cases(*given), {"base_model": str(base.resolve())})
    schedule = {"epochs": 30, "minutes": args.minutes, "learning_rate": 2e-3}
    return trained(workspace, "FBPPlans", schedule, batch_size=2 if find_device(None) == "cpu" else 8, copies=copies)


def teacher(args: Namespace) -> Path:
    return went_on(args, "teacher", model_path(args, "released"), "first_labels")


def second_labels(args: Namespace) -> None:
    predictor = Predictor(teacher(args), prior=False, crop=False, step_size=0.5, save_probabilities=True)
    label_cohort(args, "second_labels", lambda scan: ensemble_labels(scan, [predictor]))


def train(args: Namespace) -> None:
    went_on(args, "starter", teacher(args), "second_labels")


def pack(args: Namespace) -> None:
    """Replace the weights, in half precision. The atlas and the kernels are of scans that all runs share."""
    model, path = Workspace(args.work / "starter").model(DATASET, "FBPPlans"), STARTER / "fold_0" / CHECKPOINT
    torch.save(read_checkpoint(path) | {"network_weights": weights_of(model)}, path)
    plans = read_json(STARTER / "plans.json")
    plans["fbp"]["schedule"] = read_json(model / "plans.json")["fbp"]["schedule"]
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
    found = {path.name[:-7]: predictor.predict(path) for path in (*phases, *limbs)}
    first, last = (path.name[:-7] for path in phases)
    # The first phase is the shorter, so both are measured on its grid.
    found[last] = sitk.Resample(found[last], found[first], interpolator=sitk.sitkNearestNeighbor)
    rows = [[name, *volumes_ml(labels)] for name, labels in found.items()]
    table(["Volume (ml)", *LABELS], rows, 0)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--minutes", type=float, default=5, help="of each run")
    arguments.add_argument("--model", default="starter", help="to score")
    run_parts(arguments, first_labels, teacher, second_labels, train, pack, score)
