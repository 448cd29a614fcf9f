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
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import SimpleITK as sitk
from common import (
    DATASET,
    LABELS,
    PAIRS,
    benchmark_torso,
    labelled,
    model_path,
    organ_dice,
    parser,
    run_parts,
    table,
)

import nnunet_fbp
from atlas import Prior
from localizer import Localizer
from nnunet_fbp._support.threads import cpu_count
from nnunet_fbp.model.folder import Model
from nnunet_fbp.predict.locating import compiled
from nnunet_fbp.predict.settings import FAST_STEP, STOCK_STEP
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.sites import Labelled, Workspace

REAL = {"example": "example/ct", "abdomen": "abdomen/ct"} | {name: f"pairs/{name}/sharp" for name in PAIRS}
THICK = ["abdomen", *PAIRS]
PLANNERS = {"stock": ("-overwrite_target_spacing", 1.5, 1.5, 1.5), "nnunet-fbp": ("-pl", "FBPPlanner")}
FOLDER = 20
TUNED = "tuned", "tuned, step 0.75"


def timed(work: Path, *command: object, **variables: str) -> tuple[float, float]:
    """Return a command's seconds, and the peak GB of its largest process. A sum would count forks twice."""
    environment = Workspace(work).environment | {"NNUNET_FBP_CACHE": str(work / "cache")} | variables
    work.mkdir(parents=True, exist_ok=True)
    with (work / "commands.log").open("a") as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                peak = max(peak, *(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            time.sleep(0.03)
    if ended[1]:
        raise subprocess.CalledProcessError(ended[1], command)
    return time.perf_counter() - start, peak / 1e9


@cache
def case_of(data: Path, name: str) -> Labelled:
    return benchmark_torso(data) if name == "torso" else labelled(data / f"{REAL.get(name, REAL['example'])}.nii.gz")


def written(work: Path, name: str, scan: sitk.Image, count: int = 1) -> Path:
    for number in range(count):
        write_volume(scan, work / name / f"case{number}_0000.nii.gz")
    return work / name


def ours(args: Namespace, model: str, scans: Path, output: Path) -> list[object]:
    """A stock model has no kernel to adapt to, and is to give stock's labels."""
    path = model_path(args, model)
    return [
        "nnUNetv2_predict_fbp",
        "-i",
        scans,
        "-o",
        output,
        "-m",
        path,
        *["--adapt"] * bool(Model.open(path).profile),
    ]


def commands(args: Namespace) -> None:
    work = args.work / "benchmark"
    installed = work / "results/Dataset001_Model/Any__Any__any"
    shutil.rmtree(installed, ignore_errors=True)
    shutil.copytree(Model.open(model_path(args, args.model)).folder, installed)
    tuned = sys.executable, Path(__file__).with_name("tuned_peer.py"), installed
    flags = "-d", 1, "-tr", "Any", "-p", "Any", "-c", "any", "-f", 0, "-device", "cpu", "--disable_tta"
    peer_cache = {"NNUNET_FBP_CACHE": str(work / "peer cache")}
    timed(
        work,
        *tuned,
        written(work, "empty", case_of(args.data, "example")[0][:8, :8, :8]),
        work / "out",
        1,
        **peer_cache,
    )
    for name in args.cases:
        scan, truth = case_of(args.data, name)
        scans, output = written(work, name, scan, FOLDER if name == "folder" else 1), work / f"{name} out"
        shutil.rmtree(work / "cache", ignore_errors=True)
        results = {}
        for way in ("nnunet-fbp, first run", "nnunet-fbp"):
            measured = timed(work, *ours(args, args.model, scans, output))
            results[way] = *measured, sitk.ReadImage(output / "case0.nii.gz")
        record = json.loads((output / "case0.json").read_text())
        peers = {
            "nnunet-fbp, step 0.75": [*ours(args, args.model, scans, output), "-step_size", FAST_STEP],
            "stock": ["nnUNetv2_predict", "-i", scans, "-o", output, *flags],
            "tuned": [*tuned, scans, output, STOCK_STEP],
            "tuned, step 0.75": [*tuned, scans, output, FAST_STEP],
        }
        faster = [] if record["tiles"]["step_size"] == FAST_STEP else ["nnunet-fbp, step 0.75"]
        for way in (*faster, "stock", *args.tuned):
            variables = {} if way in faster else peer_cache
            results[way] = *timed(work, *peers[way], **variables), sitk.ReadImage(output / "case0.nii.gz")
        stock_s, _, stock_labels = results["stock"]
        rows = []
        for way, (seconds, peak, found) in results.items():
            scores = [np.nanmean(organ_dice(found, other)) for other in (truth, stock_labels)]
            rows.append([way, f"{seconds:.1f}", f"{stock_s / seconds:.1f}x", f"{peak:.2f}", *scores])
        title = f"{args.model} on {name}, {'×'.join(map(str, scan.GetSize()))}"
        table([title, "Seconds", "Speed", "Peak GB", "Dice against labels", "Against stock"], rows)
        print(f"Stages in seconds: {record['seconds']}. Tiles: {record['tiles']}.\n", flush=True)


def scaling(args: Namespace) -> None:
    """Models are already compiled, but for those marked as first runs."""
    work, torso = args.work / "benchmark", case_of(args.data, "torso")[0]
    short, small = written(work, "torso", torso), case_of(args.data, "example")[0][40:80, 30:70, 60:80]
    thin, long = (written(work, f"{mm} mm", benchmark_torso(args.data, 3000, mm)[0]) for mm in (0.2, 2))
    shutil.rmtree(work / "cache", ignore_errors=True)
    jobs = {
        "large, 118 classes, first run": ("many", short, {}),
        "large, 118 classes": ("many", short, {}),
        "study, first run": ("study", short, {}),
        "study": ("study", short, {}),
        "study, with AVX2 only": ("study", short, {"ONEDNN_MAX_CPU_ISA": "AVX2"}),
        "study, 3,000 slices of 0.2 mm": ("study", thin, {}),
        "study, 3,000 slices of 2 mm": ("study", long, {}),
        "study, no crop": ("study", short, {}, "--no-crop"),
        "study, no crop, 3,000 slices of 2 mm": ("study", long, {}, "--no-crop"),
    }
    jobs |= {f"study, {n} small scans": ("study", written(work, f"{n} small", small, n), {}) for n in args.counts}
    rows = []
    for name, (model, scans, variables, *flags) in jobs.items():
        output = work / f"{name} out"
        measured = timed(work, *ours(args, model, scans, output), *flags, **variables)
        record = json.loads((output / "case0.json").read_text())
        rows.append([name, *measured, record["tiles"]["computed"], record["engine"]])
    table(["Job", "Seconds", "Peak GB", "Tiles", "Engine"], rows, 2)


def report(args: Namespace) -> None:
    """The torsos' own labels stand in for predictions. A picture's size does not depend on the scan's."""
    work, torsos = args.work / "benchmark/report", sorted(args.data.glob("torso/*/ct.nii.gz"))
    shutil.rmtree(work, ignore_errors=True)
    for folder, name in (("scans", "ct.nii.gz"), ("labels", "labels.nii.gz")):
        (work / folder).mkdir(parents=True)
        for number in range(1000):
            (work / folder / f"case{number}.nii.gz").symlink_to(torsos[number % len(torsos)].with_name(name).resolve())
    measured = timed(work, "nnunet-fbp", "report", work / "labels", "--scans", work / "scans")
    table(
        ["Report", "Seconds", "Peak GB", "MB"],
        [["1,000 torsos", *measured, (work / "labels/report.html").stat().st_size / 1e6]],
        1,
    )


def plan(args: Namespace, names: list[str], way: str) -> tuple[Workspace, tuple[float, float]]:
    """Both planners make one configuration at 1.5 mm, and ours also smooths the sharp scans."""
    workspace = Workspace(args.work / "benchmark/training")
    shutil.rmtree(workspace.folder, ignore_errors=True)
    cases = {f"{name}{number}": case_of(args.data, name) for number, name in enumerate(names)}
    workspace.write_dataset(DATASET, cases, LABELS, {"target": "soft", "spacing_mm": 1.5, "batch_size": 2})
    flags = "-d", 1, "-c", "3d_fullres", "-npfp", cpu_count(), "-np", cpu_count(), *PLANNERS[way]
    return workspace, timed(workspace.folder, "nnUNetv2_plan_and_preprocess", *flags)


def planning(args: Namespace) -> None:
    rows = []
    for title, names in {"8 real scans": THICK * 2, "24 real scans": THICK * 6, "6 torsos": ["torso"] * 6}.items():
        stock, own = (plan(args, names, way)[1] for way in PLANNERS)
        rows.append([title, stock[0], own[0], f"{stock[0] / own[0]:.1f}x", stock[1], own[1]])
    table(["Planning and preprocessing", "Stock, s", "Ours, s", "Speed", "Stock, GB", "Ours, GB"], rows, 1)


def training(args: Namespace) -> None:
    workspace, _ = plan(args, THICK * 2, "nnunet-fbp")
    step = sys.executable, Path(__file__).with_name("training_step.py")
    stock, own = (float(workspace.run(*step, trainer).split()[-1]) for trainer in ("nnUNetTrainer", "FBPTrainer"))
    table(["Stock, s", "Ours, s", "Speed"], [[stock, own, f"{stock / own:.1f}x"]], 2)


def stages(args: Namespace) -> None:
    (scan, truth), work = case_of(args.data, "torso"), args.work / "benchmark"
    atlases, locate = Model.open("starter").atlases, compiled(Localizer.load())
    predictor = nnunet_fbp.Predictor("starter", adapt=True)
    calls: dict[str, Callable[[], object]] = {
        "`nnunet_fbp.adapt`: profile and filter": lambda: nnunet_fbp.adapt(scan, "soft"),
        "`Prior.of(...).review`: mask, registration and product": lambda: Prior.of(scan, atlases).review(truth),
        "`Localizer.locate`, as the command runs it": lambda: locate(scan),
        "`Localizer.locate` on torch": lambda: Localizer.load().locate(scan),
        "`Predictor.predict`, with the starter": lambda: predictor.predict(scan),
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

    write_volume(scan, ct := work / "stages/ct.nii.gz")
    write_volume(truth, labels := work / "stages/labels.nii.gz")
    output = work / "stages/out.nii.gz"
    lines = {
        "--help": ["--help"],
        "profile": ["profile", ct],
        "adapt": ["adapt", ct, "--reference", "soft", "-o", output],
        "atlas apply": ["atlas", "apply", ct, labels, "-m", "starter", "-o", output],
        "locate": ["locate", ct],
        "evaluate --no-report": ["evaluate", labels, output, "-o", work / "stages/scores", "--no-report"],
        "report": ["report", work / "stages/scores", "--scans", ct],
    }
    rows = [
        [f"`nnunet-fbp {name}`", *min(timed(work, "nnunet-fbp", *line) for _ in "12")] for name, line in lines.items()
    ]
    table(["512×512×300 on disk", "Seconds", "Peak GB"], rows, 2)


if __name__ == "__main__":
    arguments = parser(__doc__)
    cases = ["torso", *REAL, "folder"]
    arguments.add_argument("--cases", nargs="+", choices=cases, default=cases, help=f"folder is {FOLDER} of example")
    arguments.add_argument("--model", choices=("starter", "study", "stock", "large"), default="starter")
    arguments.add_argument("--tuned", nargs="*", choices=TUNED, default=TUNED, help="the peers besides stock")
    arguments.add_argument("--counts", type=int, nargs="*", default=[50, 500], help="of small scans, for scaling")
    run_parts(arguments, stages, commands, scaling, report, planning, training)
