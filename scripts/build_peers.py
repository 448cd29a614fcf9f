"""Make the models that the benchmark and the studies run on. None has seen `example`, `pairs/ge` or the first fold.

study: a U-Net at the paper's scale, 1.5 mm and 64³, whose weights are kept in this repository's history.
stock: what nnU-Net's own planner makes of the starter's scans, trained briefly and exported as a plain nnU-Net model.
large, many: the stock network on 128³ patches at 1.5 mm, with 9 and 118 classes, for measuring memory.
"""

import shutil
import subprocess
from argparse import Namespace
from pathlib import Path

import torch
from build_starter import COPIES, OPTIONS, training_cases
from common import DATASET, LABELS, parser, run_parts, torso_folds, train
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from nnunet_fbp.files import Json, read_json, write_bytes, write_json
from nnunet_fbp.predict.checkpoint import read_checkpoint
from nnunet_fbp.predict.model import CHECKPOINT
from nnunet_fbp.simulation.sites import Workspace

SPACING_MM, CLASSES = 3, 118
ROOT = Path(__file__).parents[1]


def study(args: Namespace) -> None:
    folder = "nnunet_fbp/starter"
    added = ["git", "log", "--diff-filter=A", "--format=%H", "--", f"{folder}/plans.json"]
    commit = subprocess.check_output(added, cwd=ROOT, text=True).split()[-1]
    for name in ("plans.json", "dataset.json", f"fold_0/{CHECKPOINT}"):
        content = subprocess.check_output(["git", "show", f"{commit}:{folder}/{name}"], cwd=ROOT)
        write_bytes(content, args.work / "models/study" / name)


def save_model(folder: Path, plans: Json, dataset: Json, weights: dict[str, torch.Tensor]) -> None:
    write_json(plans, folder / "plans.json")
    write_json(dataset, folder / "dataset.json")
    (folder / "fold_0").mkdir(exist_ok=True)
    content = {
        "network_weights": weights,
        "init_args": {"configuration": "3d_fullres"},
        "trainer_name": "nnUNetTrainer",
    }
    torch.save(content | {"inference_allowed_mirroring_axes": None}, folder / "fold_0" / CHECKPOINT)


def stock(args: Namespace) -> None:
    """nnU-Net's own trainer would take days on a CPU, so FBPTrainer trains its network from random weights."""
    workspace = Workspace(args.work / "stock")
    base, model = (workspace.folder / "untrained").resolve(), workspace.model(DATASET, "FBPPlans")
    if not (model / "plans.json").exists():
        schedule = {"epochs": 7, "steps_per_epoch": 50, "learning_rate": 6e-3, "base_model": str(base)}
        torsos = [case for fold in torso_folds(args.data)[1:3] for case in fold]
        cases = training_cases(args.data, torsos, [stem for stem in COPIES if stem != "example/ct"], SPACING_MM)
        raw = workspace.write_dataset(DATASET, cases, LABELS, OPTIONS | schedule)
        dataset = read_json(raw / "dataset.json") | {"overwrite_image_reader_writer": "SimpleITKIOWithReorient"}
        write_json(dataset, raw / "dataset.json")
        planning = "-gpu_memory_target", args.gpu_memory_gb, "-overwrite_target_spacing", *[SPACING_MM] * 3
        workspace.run("nnUNetv2_plan_and_preprocess", "-d", 1, "--no_pp", "-npfp", 1, *planning)
        plans = read_json(workspace.folder / "preprocessed" / DATASET / "nnUNetPlans.json")
        network = get_network_from_plans(*plans["configurations"]["3d_fullres"]["architecture"].values(), 1, 9)
        save_model(base, plans, dataset, network.state_dict())
        workspace.run("nnUNetv2_plan_and_preprocess", "-d", 1, "-pl", "FBPPlanner")
    train(workspace, model, "-pretrained_weights", base / "fold_0" / CHECKPOINT)
    shutil.rmtree(args.work / "models/stock", ignore_errors=True)
    workspace.run("nnunet-fbp", "export", "-m", model, "-o", args.work / "models/stock")


def large(args: Namespace) -> None:
    """For the many classes, each organ's head is copied with noise, so that the copies compete."""
    folder, heads = args.work / "models/stock", torch.tensor([0, *(i % len(LABELS) + 1 for i in range(CLASSES - 1))])
    weights, plans = (
        read_checkpoint(folder / "fold_0" / CHECKPOINT)["network_weights"],
        read_json(folder / "plans.json"),
    )
    plans["configurations"]["3d_fullres"] |= {"patch_size": [128] * 3, "spacing": [1.5] * 3}
    save_model(args.work / "models/large", plans, read_json(folder / "dataset.json"), weights)
    torch.manual_seed(0)
    for key in [key for key in weights if ".seg_layers." in key]:
        weights[key] = weights[key][heads] * (1 + 0.1 * torch.randn_like(weights[key][heads]))
    labels = {"background": 0} | {f"class {value}": value for value in range(1, CLASSES)}
    dataset = read_json(folder / "dataset.json") | {"labels": labels}
    save_model(args.work / "models/many", plans, dataset, weights)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--gpu-memory-gb", type=float, default=1.15, help="which nnU-Net sizes its patch by")
    run_parts(arguments, study, stock, large)
