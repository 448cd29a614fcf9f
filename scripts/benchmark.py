"""Whole commands side by side: wall time, peak memory, time per stage and agreement. Run it on an idle machine."""

import json
import os
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import SimpleITK as sitk
from common import benchmark_torso, organ_dice, parser, read_organs, run_parts, table

import nnunet_fbp
from atlas import Prior
from localizer import Localizer
from nnunet_fbp.predict.locating import compiled
from nnunet_fbp.predict.model import Model
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.sites import Labelled, Workspace

REAL = {"example": "example/ct", "abdomen": "abdomen/ct", "ge": "pairs/ge/sharp"}


def timed(work: Path, *command: object) -> tuple[float, float]:
    """Return a command's seconds, and the peak GB of its largest process. A sum would count forks twice."""
    environment = Workspace(work).environment | {"NNUNET_FBP_CACHE": str(work / "cache")}
    work.mkdir(parents=True, exist_ok=True)
    with (work / "commands.log").open("a") as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                peak = max(peak, *(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            time.sleep(0.05)
    if ended[1]:
        raise subprocess.CalledProcessError(ended[1], command)
    return time.perf_counter() - start, peak / 1e9


def case_of(data: Path, name: str) -> Labelled:
    if name == "torso":
        return benchmark_torso(data)
    path = data / f"{REAL[name]}.nii.gz"
    return sitk.ReadImage(path), read_organs(path.with_name("labels.nii.gz"))


def ours(args: Namespace, scans: Path, output: Path) -> list[object]:
    reference = [] if Model.open(args.model).profile else ["--reference", "soft"]
    return ["nnUNetv2_predict_fbp", "-i", scans, "-o", output, "-m", args.model, "-f", 0, "--adapt", *reference]


def commands(args: Namespace) -> None:
    work, model = args.work, Model.open(args.model, [0])
    installed = work / "results/Dataset001_Model" / "Any__Any__any"
    shutil.copytree(model.folder, installed, dirs_exist_ok=True)
    peer = sys.executable, Path(__file__).with_name("tuned_peer.py"), installed
    for name in args.cases:
        scan, truth = case_of(args.data, name)
        scans, output = work / name, work / f"{name}_out"
        write_volume(scan, scans / "case_0000.nii.gz")
        shutil.rmtree(work / "cache", ignore_errors=True)
        stock = "-d", 1, "-tr", "Any", "-p", "Any", "-c", "any", "-f", 0, "-device", "cpu", "--disable_tta"
        runs = {
            "stock": ["nnUNetv2_predict", "-i", scans, "-o", output, *stock],
            "unreported, to fill the peer's cache": [*peer, work / "empty", output, 1],
            "tuned, step 0.5": [*peer, scans, output, 0.5],
            "tuned, step 0.75": [*peer, scans, output, 0.75],
            "nnunet-fbp, first run": ours(args, scans, output),
            "nnunet-fbp": ours(args, scans, output),
        }
        write_volume(scan[:8, :8, :8], work / "empty/case_0000.nii.gz")
        results = {}
        for way, command in runs.items():
            if way.endswith("first run"):
                shutil.rmtree(work / "cache")
            measured = timed(work, *command)
            if not way.startswith("unreported"):
                results[way] = *measured, sitk.ReadImage(output / "case.nii.gz")
        stock_s, _, stock_labels = results["stock"]
        rows = [
            [
                way,
                f"{seconds:.1f}",
                f"{stock_s / seconds:.1f}x",
                f"{peak:.2f}",
                *(np.nanmean(organ_dice(found, t)) for t in (truth, stock_labels)),
            ]
            for way, (seconds, peak, found) in results.items()
        ]
        size = "×".join(map(str, scan.GetSize()))
        table([f"{name}, {size}", "Seconds", "Speed", "Peak GB", "Dice against labels", "Against stock"], rows)
        record = json.loads((output / "case.json").read_text())
        print(f"Stages in seconds: {record['seconds']}. Tiles: {record['tiles']}.\n")


def scaling(args: Namespace) -> None:
    jobs = {f"{slices} slices": (benchmark_torso(args.data, slices)[0], 1) for slices in (300, 3000)}
    small = case_of(args.data, "example")[0][40:80, 30:70, 60:80]
    jobs |= {f"{count} small scans": (small, count) for count in (50, 500)}
    rows = []
    for name, (scan, count) in jobs.items():
        scans = args.work / name
        for i in range(count):
            write_volume(scan, scans / f"case{i}.nii.gz")
        rows.append([name, *timed(args.work, *ours(args, scans, args.work / f"{name} out"))])
    table(["Job", "Seconds", "Peak GB"], rows, 2)


def stages(args: Namespace) -> None:
    scan, truth = benchmark_torso(args.data)
    atlases, locate = Model.open("starter").atlases, compiled(Localizer.load())
    predictor = nnunet_fbp.Predictor("starter", adapt=True)
    calls: dict[str, Callable[[], object]] = {
        "`nnunet_fbp.adapt`: profile and filter": lambda: nnunet_fbp.adapt(scan, "soft"),
        "`Prior.of(...).review`: mask, registration and product": lambda: Prior.of(scan, atlases).review(truth),
        "`Localizer.locate`, as the command runs it": lambda: locate(scan),
        "`Localizer.locate` on torch": lambda: Localizer.load().locate(scan),
        "`Predictor.predict`": lambda: predictor.predict(scan),
    }
    rows = []
    for name, call in calls.items():
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        rows.append([name, np.median(seconds)])
    table(["512×512×300 in memory", "Seconds"], rows, 2)

    write_volume(scan, ct := args.work / "stages/ct.nii.gz")
    write_volume(truth, labels := args.work / "stages/labels.nii.gz")
    output = args.work / "stages/out.nii.gz"
    lines = {
        "--help": ["--help"],
        "profile": ["profile", ct],
        "adapt": ["adapt", ct, "--reference", "soft", "-o", output],
        "atlas apply": ["atlas", "apply", ct, labels, "-m", "starter", "-o", output],
        "locate": ["locate", ct],
    }
    rows = [
        [f"`nnunet-fbp {name}`", *min(timed(args.work, "nnunet-fbp", *line) for _ in "12")]
        for name, line in lines.items()
    ]
    table(["512×512×300 on disk", "Seconds", "Peak GB"], rows, 2)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--cases", nargs="+", choices=["torso", *REAL], default=["torso", *REAL])
    arguments.add_argument("--model", default="starter", help="a model with the starter's labels and a fold 0")
    arguments.set_defaults(work=Path("work/benchmark"))
    run_parts(arguments, stages, commands, scaling)
