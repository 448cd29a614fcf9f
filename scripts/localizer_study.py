"""Train a new localizer and the paper's ablations, and score them on patients left out."""

import json
import shutil
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from build_starter import FINE, seen, sound_labels
from common import LABELS, full_resolution, labelled, parser, run_parts, table, torso_folds, volumes_ml

from localizer import Design, Localizer, OrganBox
from localizer.boxes import boxes_of_labels, read_boxes
from localizer.model import SHIPPED
from localizer.training import Example, Recipe, mean_iou
from localizer.training import train as train_localizer
from nnunet_fbp._support.files import write_bytes
from nnunet_fbp._support.hardware import has_bf16
from nnunet_fbp.evaluation.pictures import draw_boxes
from nnunet_fbp.predict.devices.choosing import find_device
from nnunet_fbp.workflows.workspace import Workspace

ABLATION_STEPS = 300
ABLATIONS = {
    "default": ({}, "strong"),
    "one channel": ({"edges": None}, "strong"),
    "LoG": ({"edges": "log"}, "strong"),
    "Canny": ({"edges": "canny"}, "strong"),
    "the paper's augmentation": ({}, "paper"),
    "no augmentation": ({}, "none"),
    "AlexNet": ({"backbone": "alexnet"}, "strong"),
    "ResNet-34": ({"backbone": "resnet34"}, "strong"),
    "branches trained apart": ({"shared": False}, "strong"),
    "the paper's branches": ({"collapse": "convolution"}, "strong"),
}
CANDIDATES = "default", "AlexNet", "the paper's augmentation"
WHOLE_LUNG_ML = 1000
COLUMNS = ["IoU", "Wall (mm)", "Centroid (mm)", "Misses", "False boxes"]

Locate = Callable[[sitk.Image], dict[str, OrganBox]]


def trained(data: Path, work: Path, name: str, *options: object) -> Path:
    """Return a localizer's file, trained on all folds but the first unless it is there already."""
    scans, path = work / "scans", work / f"{''.join(filter(str.isalnum, name))}.safetensors"
    if not scans.exists():
        for case in (case for fold in torso_folds(data)[1:] for case in fold):
            shutil.copytree(case, scans / case.name, copy_function=shutil.copyfile)
    if not path.exists():
        Workspace(work).run("nnunet-fbp", "localizer", "train", scans, "-o", path, "--validation", "none", *options)
    return path


def scores(data: Path, locate: Locate) -> dict[str, list[float]]:
    """Return `COLUMNS` for each organ and for all. A miss counts as an IoU of 0."""
    cases = [(read_boxes(c / "boxes.json"), locate(sitk.ReadImage(c / "ct.nii.gz"))) for c in torso_folds(data)[0]]
    result = {}
    for organ in sorted({organ for truth, _ in cases for organ in truth}):
        ious = [truth[organ].iou(found[organ]) if organ in found else 0 for truth, found in cases if organ in truth]
        errors = np.array([f[organ].corners_mm - t[organ].corners_mm for t, f in cases if organ in t and organ in f])
        walls, centroids = np.abs(errors).ravel(), [np.linalg.norm(error.mean(0)) for error in errors]
        false = sum(organ in found and organ not in truth for truth, found in cases)
        result[organ] = [np.mean(ious), np.mean(walls), np.mean(centroids), len(ious) - len(errors), false]
    columns = np.array(list(result.values()))
    return result | {"all": [*np.nanmean(columns[:, :3], 0), *columns[:, 3:].sum(0).astype(int)]}


def scaled(locate: Locate, factor: float, scan: sitk.Image) -> dict[str, OrganBox]:
    """Return the boxes that are found in a smaller copy of a scan, at the scan's own size."""
    small = sitk.Image(scan)
    small.SetSpacing([factor * mm for mm in scan.GetSpacing()])
    small.SetOrigin([factor * mm for mm in scan.GetOrigin()])
    return {name: OrganBox.around(box.corners_mm / factor) for name, box in locate(small).items()}


def mean_boxes(data: Path) -> Locate:
    """Return the baseline: each organ's mean box as a share of the scan, if most scans have one."""

    def extent(scan: sitk.Image) -> tuple[np.ndarray, np.ndarray]:
        low, high = OrganBox.of_voxels(scan, (0, 0, 0), scan.GetSize()).corners_mm
        return low, high - low

    cases, shares = [case for fold in torso_folds(data)[1:] for case in fold], {}
    for case in cases:
        low, size = extent(sitk.ReadImage(case / "ct.nii.gz"))
        for organ, box in read_boxes(case / "boxes.json").items():
            shares.setdefault(organ, []).append((box.corners_mm - low) / size)
    means = {organ: np.mean(found, 0) for organ, found in shares.items() if len(found) > len(cases) / 2}
    return lambda scan: {
        organ: OrganBox.around(extent(scan)[0] + mean * extent(scan)[1]) for organ, mean in means.items()
    }


def annotation(labels: sitk.Image, organs: set[str]) -> dict[str, OrganBox | None]:
    """Return the boxes of a label map. The others are unknown, and so are lungs of which only a part is in view."""
    boxes, ml = (
        boxes_of_labels(labels, {name: (v,) for name, v in LABELS.items()}),
        dict(zip(LABELS, volumes_ml(labels), strict=True)),
    )
    return {
        name: boxes[name] if ml.get(name, 0) > (WHOLE_LUNG_ML if "lung" in name else 50) else None for name in organs
    }


def candidate(args: Namespace, name: str) -> None:
    """Train on the torsos, the cohort's first labels and the limbs. Of several candidates, six torsos choose."""
    (design, augmentation), folds = ABLATIONS[name], torso_folds(args.data)
    design, unseen = Design(**design), folds[1][: 6 * (len(args.candidates) > 1)]
    boxed = {
        case: (sitk.ReadImage(case / "ct.nii.gz"), read_boxes(case / "boxes.json")) for f in folds[1:] for case in f
    }
    cases, organs = [boxed[case] for case in boxed if case not in unseen], set(Localizer.load().organs)
    for path in sound_labels(args.work / "first_labels"):
        cases.append((sitk.ReadImage(args.data / "cohort" / path.name), annotation(sitk.ReadImage(path), organs)))
    for scan, labels in (labelled(args.data / f"{stem}.nii.gz") for stem in FINE):
        cases.append((scan, annotation(labels, organs)))
    cases += [(sitk.ReadImage(path), {}) for path in seen(args.data / "limbs")]
    device, recipe = find_device(None), Recipe(steps=args.steps, batch_size=args.batch_size, augmentation=augmentation)
    how = {"device": device, "bf16": has_bf16(torch.device(device)), "loaders": args.loaders}
    localizer = train_localizer([Example.of(*case, design) for case in cases], design, recipe, **how)
    iou = mean_iou(localizer, [Example.of(*boxed[case], design) for case in unseen]) if unseen else 0
    print(f"| {name} | {iou:.3f} |", flush=True)
    write_bytes(localizer.to_bytes(), args.work / f"localizer/candidate_{iou:.3f}.safetensors")


def train(args: Namespace) -> None:
    for name in args.candidates:
        candidate(args, name)


def pack(args: Namespace) -> None:
    shutil.copyfile(max(args.work.glob("localizer/candidate_*")), SHIPPED)


def score(args: Namespace) -> None:
    data, work = args.data, args.work / "localizer"
    localizer = Localizer.load()
    rows = scores(data, localizer.locate) | {"mean box, all": scores(data, mean_boxes(data))["all"]}
    table(["Organ", *COLUMNS], [[name, *row] for name, row in rows.items()])
    for path in sorted(set(args.data.glob("limbs/*.nii.gz")) - set(seen(args.data / "limbs"))):
        print(f"{path.name}: {len(localizer.locate(sitk.ReadImage(path)))} boxes")
    table(
        ["Body scaled to", *COLUMNS],
        [[k, *scores(data, partial(scaled, localizer.locate, k))["all"]] for k in (0.75, 0.5)],
    )
    for name, (path, _) in full_resolution(data).items():
        boxes = localizer.locate(scan := sitk.ReadImage(path))
        draw_boxes(scan, boxes, work / f"{name}.png")
        print(f"{name}:", ", ".join(f"{organ} {box.confidence:.2f}" for organ, box in boxes.items()))


def ablations(args: Namespace) -> None:
    data, work = args.data, args.work / "localizer"
    rows = []
    for name, (design, augmentation) in ABLATIONS.items():
        options = "--steps", ABLATION_STEPS, "--design", json.dumps(design), "--augmentation", augmentation
        rows.append([name, *scores(data, Localizer.load(trained(data, work, name, *options)).locate)["all"]])
    table([f"{ABLATION_STEPS} steps", *COLUMNS], rows)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--steps", type=int, default=5000, help="of each candidate")
    arguments.add_argument("--candidates", nargs="+", choices=ABLATIONS, default=CANDIDATES)
    arguments.add_argument("--batch-size", type=int, default=8)
    arguments.add_argument("--loaders", type=int, default=2)
    run_parts(arguments, train, pack, score, ablations)
