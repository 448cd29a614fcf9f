"""Make the models that the benchmark and the studies run on. None has seen `example`, `pairs/ge` or the first fold.

study: a U-Net at the paper's scale, 1.5 mm and 64³, whose weights are kept in this repository's history.
stock: what nnU-Net's own planner makes of the starter's scans, trained briefly and exported as a plain nnU-Net model.
large: the stock network, trained on with 128³ patches at 1.5 mm, which are common in published models.
many: the large model with 118 classes, for measuring memory.
"""

import shutil
import subprocess
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import torch
from build_starter import COPIES, OPTIONS, training_cases
from common import DATASET, LABELS, parser, run_parts, torso_folds, train
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from nnunet_fbp._support.files import Json, read_json, write_bytes, write_json
from nnunet_fbp.model.checkpoint import read_checkpoint
from nnunet_fbp.model.folder import CHECKPOINT
from nnunet_fbp.simulation.sites import Workspace

CLASSES = 118
ROOT = Path(__file__).parents[1]

Weights = dict[str, torch.Tensor]


def study(args: Namespace) -> None:
    folder = "nnunet_fbp/starter"
    added = ["git", "log", "--diff-filter=A", "--format=%H", "--", f"{folder}/plans.json"]
    commit = subprocess.check_output(added, cwd=ROOT, text=True).split()[-1]
    for name in ("plans.json", "dataset.json", f"fold_0/{CHECKPOINT}"):
        content = subprocess.check_output(["git", "show", f"{commit}:{folder}/{name}"], cwd=ROOT)
        write_bytes(content, args.work / "models/study" / name)


def save_model(folder: Path, plans: Json, dataset: Json, weights: Weights) -> None:
    write_json(plans, folder / "plans.json")
    write_json(dataset, folder / "dataset.json")
    (folder / "fold_0").mkdir(exist_ok=True)
    content = {
        "network_weights": weights,
        "init_args": {"configuration": "3d_fullres"},
        "trainer_name": "nnUNetTrainer",
    }
    torch.save(content | {"inference_allowed_mirroring_axes": None}, folder / "fold_0" / CHECKPOINT)


def read_model(folder: Path) -> tuple[Json, Json, Weights]:
    weights = read_checkpoint(folder / "fold_0" / CHECKPOINT)["network_weights"]
    return read_json(folder / "plans.json"), read_json(folder / "dataset.json"), weights


def train_plain(
    args: Namespace, name: str, spacing_mm: float, options: Json, start: Callable[[Workspace], tuple[Json, Weights]]
) -> None:
    """nnU-Net's own trainer would take days on a CPU, so FBPTrainer trains the plans and weights that `start` gives."""
    workspace = Workspace(args.work / name)
    base, model = (workspace.folder / "untrained").resolve(), workspace.model(DATASET, "FBPPlans")
    if not (model / "plans.json").exists():
        torsos = [case for fold in torso_folds(args.data)[1:3] for case in fold]
        cases = training_cases(args.data, torsos, [stem for stem in COPIES if stem != "example/ct"], spacing_mm)
        raw = workspace.write_dataset(DATASET, cases, LABELS, OPTIONS | options | {"base_model": str(base)})
        dataset = read_json(raw / "dataset.json") | {"overwrite_image_reader_writer": "SimpleITKIOWithReorient"}
        write_json(dataset, raw / "dataset.json")
        plans, weights = start(workspace)
        save_model(base, plans, dataset, weights)
        workspace.run("nnUNetv2_plan_and_preprocess", "-d", 1, "-pl", "FBPPlanner", "-npfp", 1)
    train(workspace, model, "-pretrained_weights", base / "fold_0" / CHECKPOINT)
    shutil.rmtree(args.work / "models" / name, ignore_errors=True)
    workspace.run("nnunet-fbp", "export", "-m", model, "-o", args.work / "models" / name)


def stock(args: Namespace) -> None:
    def start(workspace: Workspace) -> tuple[Json, Weights]:
        planning = "-gpu_memory_target", args.gpu_memory_gb, "-overwrite_target_spacing", 3, 3, 3
        workspace.run("nnUNetv2_plan_and_preprocess", "-d", 1, "--no_pp", "-npfp", 1, *planning)
        plans = read_json(workspace.folder / "preprocessed" / DATASET / "nnUNetPlans.json")
        network = get_network_from_plans(*plans["configurations"]["3d_fullres"]["architecture"].values(), 1, 9)
        return plans, network.state_dict()

    train_plain(args, "stock", 3, {"epochs": 7, "steps_per_epoch": 50, "learning_rate": 6e-3}, start)


def large(args: Namespace) -> None:
    plans, _, weights = read_model(args.work / "models/stock")
    plans["configurations"]["3d_fullres"] |= {"patch_size": [128] * 3, "spacing": [1.5] * 3}
    options = {"epochs": 5, "steps_per_epoch": 19, "learning_rate": 3e-3, "augmentation": "standard"}
    train_plain(args, "large", 1.5, options, lambda _: (plans, weights))


def many(args: Namespace) -> None:
    """Each organ's head is copied with noise, so that the copies compete."""
    plans, dataset, weights = read_model(args.work / "models/large")
    heads = torch.tensor([0, *(i % len(LABELS) + 1 for i in range(CLASSES - 1))])
    torch.manual_seed(0)
    for key in [key for key in weights if ".seg_layers." in key]:
        weights[key] = weights[key][heads] * (1 + 0.1 * torch.randn_like(weights[key][heads]))
    labels = {"background": 0} | {f"class {value}": value for value in range(1, CLASSES)}
    save_model(args.work / "models/many", plans, dataset | {"labels": labels}, weights)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--gpu-memory-gb", type=float, default=1.15, help="which nnU-Net sizes its patch by")
    run_parts(arguments, study, stock, large, many)
