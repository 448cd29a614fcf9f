"""Check and time the GPU beside stock nnU-Net and TotalSegmentator, in under ten minutes.

It needs nothing else: without --data it simulates a torso, and without the models of build_peers.py it takes random
weights, which are right for timing whole scans but give the crop nothing to find. TotalSegmentator is left out
unless it is installed. Each time is a whole command's.
"""

import json
import os
import sys
import time
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from benchmark import OURS, STOCK, TOTALSEGMENTATOR, agreement, timed, totalsegmentator_home, written
from build_peers import TASKS, WIDE, save_part
from common import LABELS, benchmark_torso, parser, run_parts, table
from nnunetv2.run.run_training import get_trainer_from_args
from training import prepared, save_model, stock_plans

from localizer import Design
from localizer.boxes import boxes_of_labels
from localizer.training import Example, Recipe, mean_iou, train
from nnunet_fbp import Predictor
from nnunet_fbp.model.folder import Model
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.simulation import phantom
from nnunet_fbp.simulation.sites import Labelled
from nnunet_fbp.workflows.export import export_model


def simulated(shape: tuple[int, int, int], seed: int = 0) -> Labelled:
    made = phantom.make_phantom(shape, seed)
    grid = Grid(shape, (400 / shape[2], 400 / shape[1], 600 / shape[0]), (0, 0, 0), tuple(np.eye(3).ravel()))
    return grid.image(made.hu.astype(np.int16)), grid.image(made.labels)


def scan_folder(args: Namespace) -> Path:
    if not (folder := args.work / "gpu/scan").exists():
        written(
            folder.parent,
            "scan",
            benchmark_torso(args.data)[0] if args.data.exists() else simulated((300, 512, 512))[0],
        )
    return folder


def stock_model(args: Namespace) -> Path:
    folder = args.work / "models/stock"
    return folder if folder.exists() else save_model(folder, stock_plans(1.5, (128,) * 3, WIDE, (-1000, 300)), LABELS)


def compare(args: Namespace, title: str, peers: dict[str, list[object]], model: object, **variables: str) -> None:
    """Run each command on the scan. Ours fills its cache under --exact, which is to give the peer's labels."""
    work, results = args.work / "gpu", {}
    ours = [*OURS, "-i", scan_folder(args), "-m", model, "-device", args.device, "--overwrite"]
    for way, command in (peers | {"ours, --exact, first run": [*ours, "--exact"], "ours": ours}).items():
        output = work / f"{title} {way}"
        target = output / "case0.nii.gz" if way == "TotalSegmentator" else output
        output.mkdir(parents=True, exist_ok=True)
        seconds = [
            timed(work, *command, "-o", target, **variables)[0] for _ in range(args.runs if way == "ours" else 1)
        ]
        results[way] = np.median(seconds), sitk.ReadImage(output / "case0.nii.gz")
    peer_s, peer_labels = next(iter(results.values()))
    rows = [
        [way, f"{s:.1f}", f"{peer_s / s:.1f}x", *agreement(labels, peer_labels)] for way, (s, labels) in results.items()
    ]
    table([title, "Seconds", "Speed", "Mean Dice with the first", "Lowest"], rows, 4)
    record = json.loads((output / "case0.json").read_text())
    print(record["engine"], record["tiles"], record["seconds"], flush=True)


def prediction(args: Namespace) -> None:
    if not (starter := args.work / "gpu/exported").exists():
        export_model(Model.open("starter"), starter)
    for title, own, plain in (("starter", "starter", starter), ("128³", stock_model(args), stock_model(args))):
        stock = [*STOCK, "-i", scan_folder(args), "-m", plain, "-f", 0, "-device", args.device, "--disable_tta"]
        compare(args, title, {"stock": stock}, own)


def parts(args: Namespace) -> None:
    if not (weights := args.work / "models/real_size").exists():
        for number in range(len(TASKS)):
            save_part(weights, number, WIDE, None)
    peer = [*TOTALSEGMENTATOR, "-i", scan_folder(args) / "case0_0000.nii.gz", "-d", args.device.replace("cuda", "gpu")]
    peers = {"TotalSegmentator": peer} if find_spec("totalsegmentator") else {}
    compare(args, "five parts", peers, "totalsegmentator", **totalsegmentator_home(args.work, weights))


def memory(args: Namespace) -> None:
    """117 classes with all the memory, and with so little that the scores must go to the host."""
    os.environ.update(totalsegmentator_home(args.work, args.work / "models/real_size"))
    scan, rows, results = sitk.ReadImage(next(scan_folder(args).iterdir())), [], []
    total = torch.cuda.get_device_properties(0).total_memory
    for limit_gb in (total / 1e9, 3.0):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit_gb * 1e9 / total))
        start = time.perf_counter()
        results.append(Predictor("totalsegmentator-fast", device=args.device).run(scan))
        seconds, peak_gb = time.perf_counter() - start, torch.cuda.max_memory_allocated() / 1e9
        rows.append(
            [
                limit_gb,
                peak_gb,
                seconds,
                results[-1].record["engine"],
                agreement(results[-1].labels, results[0].labels)[0],
            ]
        )
    torch.cuda.set_per_process_memory_fraction(1.0)
    table(["Allowed, GB", "Peak, GB", "Seconds", "Engine", "Mean Dice with the first"], rows)


def training_step(args: Namespace) -> None:
    organs, rows = {name: value for name, value in phantom.LABELS.items() if value}, []
    cases = {f"case{seed}": simulated((100, 128, 128), seed) for seed in range(5)}
    prepared(args.work / "gpu/training", lambda: cases, {"spacing_mm": 3, "batch_size": 8}, organs)
    os.environ["nnUNet_compile"] = "false"  # noqa: SIM112
    torch.backends.cudnn.benchmark = True
    for name in ("nnUNetTrainer", "FBPTrainer"):
        trainer, losses, ends = (
            get_trainer_from_args("1", "3d_fullres", 0, name, "FBPPlans", False, torch.device(args.device)),
            [],
            [],
        )
        trainer.on_train_start()
        trainer.on_train_epoch_start()
        for _ in range(args.steps):
            losses.append(float(trainer.train_step(next(trainer.dataloader_train))["loss"]))
            ends.append(time.perf_counter())
        trainer.on_train_end()
        rows.append([name, 1000 * np.diff(ends)[args.steps // 3 :].mean(), losses[0], np.mean(losses[-5:])])
    table(["8 patches of 64³", "ms a step", "First loss", "Last loss"], rows, 2)


def localizer(args: Namespace) -> None:
    organs = {name: (value,) for name, value in phantom.LABELS.items() if value}
    scans = [simulated((100, 64, 64), seed) for seed in range(5)]
    examples, start = (
        [Example.of(scan, boxes_of_labels(labels, organs), Design()) for scan, labels in scans],
        time.perf_counter(),
    )
    trained = train(
        examples[1:], Design(), Recipe(steps=4 * args.steps, batch_size=4), device=args.device, bf16=True, loaders=8
    )
    table(
        ["Localizer's steps", "Seconds", "IoU, simulated"],
        [[4 * args.steps, time.perf_counter() - start, mean_iou(trained, examples[:1])]],
    )


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--device", default="cuda")
    arguments.add_argument("--runs", type=int, default=3, help="of our command, whose median counts")
    arguments.add_argument("--steps", type=int, default=90, help="of training")
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU", sys.version, torch.__version__)
    run_parts(arguments, prediction, parts, memory, training_step, localizer)
