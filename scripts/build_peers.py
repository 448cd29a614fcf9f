"""Make the models that the benchmarks and the studies run on. Those that are trained take a GPU.

With --minutes 0, `stock` and `stand_ins` get random weights, which serve for timing.

released: the starter of the last release. study: a U-Net at the paper's scale, 1.5 mm and 64³. Both are in git.
stock: nnU-Net's usual network, with 128³ patches at 1.5 mm. It has not seen `example`, `pairs/ge`, or three patients
of the cohort. Run build_starter.py's `first_labels` first.
instance_norm: the released starter, trained on with nnU-Net's instance norm. Its tiles span 192 mm, as stock's do.
stand_ins: TotalSegmentator's folders, with narrow networks that learnt its classes from `example` alone.
borrowed: its folders with the study model as each part and the starter as the coarse one. They know 8 classes.
real_size: the stand-ins within networks as wide as its own, which give the same output and take as long as its own.
"""

import subprocess
from argparse import Namespace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from build_starter import FINE, copies, training_cases, went_on
from common import LABELS, model_path, parser, run_parts, torso_folds
from training import Weights, prepared, random_weights, save_model, stock_plans, trained, weights_of

from nnunet_fbp._support.files import read_json, write_bytes
from nnunet_fbp.model.folder import CHECKPOINT, Model
from nnunet_fbp.model.parts import KNOWN
from nnunet_fbp.scans.grid import Grid

ROOT = Path(__file__).parents[1]
COMMITS = {"released": "48c48c3", "study": "030aff3^"}
WIDE, NARROW = (32, 64, 128, 256, 320, 320), (12, 24, 48, 64, 64, 64)
# Random logits are tiny. nnU-Net adds them up in float16, where they would vanish toward a tile's corners.
GAIN = 200
UNSEEN_BY_STOCK = "cohort_crlm1004", "cohort_lidc0001", "cohort_flt001"
TOTAL = read_json(KNOWN / "totalsegmentator.json")
# The folder, the spacing, the patch and the stages of each of TotalSegmentator's networks
TASKS = [
    ("Dataset291_TotalSegmentator_part1_organs_1559subj", 1.5, (128, 128, 128), 6),
    ("Dataset292_TotalSegmentator_part2_vertebrae_1532subj", 1.5, (128, 128, 128), 6),
    ("Dataset293_TotalSegmentator_part3_cardiac_1559subj", 1.5, (128, 128, 128), 6),
    ("Dataset294_TotalSegmentator_part4_muscles_1559subj", 1.5, (128, 128, 128), 6),
    ("Dataset295_TotalSegmentator_part5_ribs_1559subj", 1.5, (128, 128, 128), 6),
    ("Dataset297_TotalSegmentator_total_3mm_1559subj", 3.0, (112, 112, 128), 5),
]
NAMES = {name: name.replace("psoas", "iliopsoas").replace("lung", "lung_lower_lobe") for name in LABELS}
ENTRIES = [*TOTAL["parts"], TOTAL["coarse"][0]]


def from_history(args: Namespace) -> None:
    for model, commit in COMMITS.items():
        for name in ("plans.json", "dataset.json", f"fold_0/{CHECKPOINT}"):
            content = subprocess.check_output(["git", "show", f"{commit}:nnunet_fbp/starter/{name}"], cwd=ROOT)
            write_bytes(content, args.work / "models" / model / name)


def stock(args: Namespace) -> None:
    plans, torsos = stock_plans(1.5, (128,) * 3, WIDE, (-1000, 300)), torso_folds(args.data)[2]
    if not args.minutes:
        save_model(args.work / "models/stock", plans, LABELS, random_weights(plans, len(LABELS) + 1, GAIN))
        return
    base = save_model(args.work / "stock/untrained", plans, LABELS)
    given = args.data, torsos, FINE[:-1], args.work / "first_labels", 1.5
    workspace = prepared(args.work / "stock", lambda: training_cases(*given), {"base_model": str(base)})
    schedule = {"epochs": 20, "minutes": args.minutes, "learning_rate": 4e-3}
    model = trained(workspace, "Stock", schedule, copies=lambda case: copies(case) * (case not in UNSEEN_BY_STOCK))
    save_model(args.work / "models/stock", plans, LABELS, weights_of(model))


def instance_norm(args: Namespace) -> None:
    released = Model.open(model_path(args, "released"))
    plans = {key: value for key, value in released.plans.items() if key != "fbp"}
    configuration = plans["configurations"]["3d_fullres"]
    configuration["preprocessor_name"] = "DefaultPreprocessor"
    configuration["architecture"]["arch_kwargs"] |= {
        "norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
    }
    weights = weights_of(released.folder)
    weights = {key: weights[key] for key in random_weights(plans, len(LABELS) + 1)}
    base = save_model(args.work / "instance_norm/start", plans, LABELS, weights)
    model = went_on(args, "instance_norm", base, "first_labels")
    save_model(args.work / "models/instance_norm", plans, LABELS, weights_of(model))


def classes_of(number: int) -> dict[str, int]:
    names = {value: name for name, value in TOTAL["labels"].items()}
    return {names[value]: own for own, value in enumerate(ENTRIES[number]["values"], 1)}


def save_part(
    root: Path, number: int, features: tuple[int, ...], weights: Weights | None, spacing_mm: float = 0
) -> None:
    (name, own_mm, patch, stages), run = TASKS[number], ENTRIES[number]["model"].split("/")[1]
    plans = stock_plans(spacing_mm or own_mm, patch, features[:stages], (-1000, 1000))
    weights = weights or random_weights(plans, len(classes_of(number)) + 1, GAIN)
    save_model(root / name / run, plans, classes_of(number), weights, run.split("__")[0])


def stand_in(args: Namespace, number: int) -> None:
    scan, truth = (sitk.ReadImage(args.data / f"example/{name}.nii.gz") for name in ("ct", "labels_117"))
    values, table = ENTRIES[number]["values"], np.zeros(256, np.uint8)
    table[values] = range(1, len(values) + 1)
    cases = {"example": (scan, Grid.of(scan).image(table[sitk.GetArrayViewFromImage(truth).astype(np.uint8)]))}
    folder, (_, spacing_mm, _, stages) = args.work / f"stand_in_{number}", TASKS[number]
    plans = stock_plans(spacing_mm, (96,) * 3, NARROW[:stages], (-1000, 1000))
    options = {"base_model": str(save_model(folder / "untrained", plans, classes_of(number)))}
    schedule = {"epochs": 12, "minutes": args.minutes, "learning_rate": 1.5e-2}
    model = trained(prepared(folder, lambda: cases, options, classes_of(number)), "Part", schedule)
    save_part(args.work / "models/stand_ins", number, NARROW, weights_of(model))


def stand_ins(args: Namespace) -> None:
    for number in range(len(TASKS)):
        if args.minutes:
            stand_in(args, number)
        else:
            save_part(args.work / "models/stand_ins", number, NARROW, None)


def borrowed(args: Namespace) -> None:
    for number, (name, spacing_mm, _, _) in enumerate(TASKS):
        model, classes = Model.open(model_path(args, "study" if spacing_mm < 3 else "starter")), classes_of(number)
        plans, weights = {key: value for key, value in model.plans.items() if key != "fbp"}, weights_of(model.folder)
        plans["configurations"]["3d_fullres"]["preprocessor_name"] = "DefaultPreprocessor"
        own = {0: 0} | {classes[theirs]: LABELS[ours] for ours, theirs in NAMES.items() if theirs in classes}
        for key in (key for key in weights if ".seg_layers." in key):
            rows = torch.full((len(classes) + 1, *weights[key].shape[1:]), -100.0 * key.endswith("bias"))
            rows[list(own)] = weights[key][list(own.values())].float()
            weights[key] = rows
        run = ENTRIES[number]["model"].split("/")[1]
        save_model(args.work / "models/borrowed" / name / run, plans, classes, weights, "nnUNetTrainer")


def real_size(args: Namespace) -> None:
    for number, (name, spacing_mm, patch, stages) in enumerate(TASKS):
        narrow = weights_of(next((args.work / "models/stand_ins" / name).iterdir()))
        wide = random_weights(stock_plans(spacing_mm, patch, WIDE[:stages], (0, 1)), len(classes_of(number)) + 1)
        for key, values in wide.items():
            embed(narrow[key], values, is_join=key.startswith("decoder.stages") and ".convs.0." in key, key=key)
        save_part(args.work / "models/real_size", number, WIDE, wide)


def embed(narrow: torch.Tensor, wide: torch.Tensor, *, is_join: bool, key: str) -> None:
    """Put a layer into the first channels of a wider one, and let no other channel reach those."""
    if wide.ndim == 1:
        wide[: len(narrow)] = narrow
        return
    narrow, wide = (own.transpose(0, 1) if "transpconvs" in key else own for own in (narrow, wide))
    wide[: len(narrow)] = 0
    for source, target in zip(narrow.chunk(1 + is_join, 1), wide.chunk(1 + is_join, 1), strict=True):
        target[: len(source), : source.shape[1]] = source


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--minutes", type=float, default=3, help="of each run")
    run_parts(arguments, from_history, stock, instance_norm, stand_ins, borrowed, real_size)
