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
from build_peers import NAMES, TOTAL
from common import (
    DATASET,
    LABELS,
    PAIRS,
    benchmark_torso,
    labelled,
    model_path,
    parser,
    run_parts,
    table,
)

import nnunet_fbp
from atlas import Prior
from localizer import Localizer
from nnunet_fbp._support.files import write_json
from nnunet_fbp._support.threads import cpu_count
from nnunet_fbp.evaluation.metrics import dice
from nnunet_fbp.model.folder import Model
from nnunet_fbp.predict.locating import compiled
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.sites import Labelled
from nnunet_fbp.workflows.export import export_model
from nnunet_fbp.workflows.workspace import Workspace

REAL = {"example": "example/ct", "abdomen": "abdomen/ct"} | {name: f"pairs/{name}/sharp" for name in PAIRS}
THICK = ["abdomen", *PAIRS]
PLANNERS = {"stock": ("-overwrite_target_spacing", 1.5, 1.5, 1.5), "nnunet-fbp": ("-pl", "FBPPlanner")}
FOLDER = 20
AS_TOTAL = {LABELS[ours]: TOTAL["labels"][theirs] for ours, theirs in NAMES.items()}


def entry_point(module: str, function: str) -> list[str]:
    """Return a command that needs only its package to be importable."""
    return [sys.executable, "-c", f"import sys; from {module} import {function}; sys.exit({function}())"]


OURS = entry_point("nnunet_fbp.cli.predict", "main")
STOCK = entry_point("nnunetv2.inference.predict_from_raw_data", "predict_entry_point_modelfolder")
TOTALSEGMENTATOR = [*entry_point("totalsegmentator.bin.TotalSegmentator", "main"), "--ml"]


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


def totalsegmentator_home(work: Path, weights: Path) -> dict[str, str]:
    """Return the variables under which TotalSegmentator runs on some weights, and reports its use to no one."""
    settings = {"totalseg_id": "none", "send_usage_stats": False, "prediction_counter": 0}
    write_json(settings | {"statistics_disclaimer_shown": True}, work / "totalsegmentator/config.json")
    return {
        "TOTALSEG_HOME_DIR": str(work.resolve() / "totalsegmentator"),
        "TOTALSEG_WEIGHTS_PATH": str(weights.resolve()),
    }


def agreement(found: sitk.Image, other: sitk.Image) -> tuple[float, float]:
    """Return the mean and the lowest Dice of the labels of which either map has a millilitre."""
    a, b = (sitk.GetArrayViewFromImage(image).ravel() for image in (found, other))
    sizes = np.bincount(a[a > 0], minlength=256) + np.bincount(b[b > 0], minlength=256)
    counted = sizes * np.prod(found.GetSpacing()) >= 2000
    dices = 2 * np.bincount(a[(a == b) & (a > 0)], minlength=256)[counted] / sizes[counted]
    return (float(dices.mean()), float(dices.min())) if len(dices) else (np.nan, np.nan)


def mean_dice(found: sitk.Image, truth: sitk.Image) -> float:
    """Return the mean Dice of the labels that the truth has."""
    a, b = (sitk.GetArrayViewFromImage(image) for image in (found, truth))
    return float(np.mean([dice(a == value, b == value) for value in np.unique(b[b > 0])]))


@cache
def case_of(data: Path, name: str) -> Labelled:
    return benchmark_torso(data) if name == "torso" else labelled(data / f"{REAL.get(name, REAL['example'])}.nii.gz")


def written(work: Path, name: str, scan: sitk.Image, count: int = 1) -> Path:
    for number in range(count):
        write_volume(scan, work / name / f"case{number}_0000.nii.gz")
    return work / name


def side_by_side(
    args: Namespace, title: str, commands: dict[str, list[object]], truth: sitk.Image | None, **variables: str
) -> None:
    """Print each command's median time, and how its labels compare with the first one's. The last is ours."""
    work, rows = args.work / "benchmark", []
    for way, command in commands.items():
        shutil.rmtree(output := work / "out", ignore_errors=True)
        output.mkdir(parents=True)
        target, runs = output / "case0.nii.gz" if way == "TotalSegmentator" else output, []
        while len(runs) < args.runs and sum(seconds for seconds, _ in runs) < args.seconds:
            runs.append(timed(work, *command, "-o", target, **variables))
        (seconds, peak), found = np.median(runs, 0), sitk.ReadImage(output / "case0.nii.gz")
        if not rows:
            first_s, first = seconds, found
        dices = [mean_dice(found, truth) if truth else np.nan, *agreement(found, first)]
        rows.append([way, len(runs), f"{seconds:.1f}", f"{first_s / seconds:.1f}x", f"{peak:.2f}", *dices])
        print(rows[-1], file=sys.stderr, flush=True)
    table([title, "Runs", "Seconds", "Speed", "Peak GB", "Dice with labels", "With the first", "Lowest"], rows)
    record = json.loads((output / "case0.json").read_text())
    print(f"Stages in seconds: {record['seconds']}. Tiles: {record['tiles']}.\n", flush=True)


def commands(args: Namespace) -> None:
    """Both caches are filled first, on a scan of one tile. The tuned peer takes our step."""
    work, model = args.work / "benchmark", Model.open(model_path(args, args.model))
    plain, step = (
        work / "plain" / args.model if model.profile else model.folder,
        nnunet_fbp.Predictor(model.folder).settings.step_size,
    )
    if model.profile:
        shutil.rmtree(plain, ignore_errors=True)
        export_model(model, plain)
    for name in ["empty", *args.cases]:
        scan, truth = case_of(args.data, name)
        scans = written(
            work, name, scan[50:70, 40:60, 60:80] if name == "empty" else scan, FOLDER if name == "folder" else 1
        )
        ways = {
            "stock": [*STOCK, "-i", scans, "-m", plain, "-f", 0, "-device", "cpu", "--disable_tta"],
            "tuned": [sys.executable, Path(__file__).with_name("tuned_peer.py"), plain, scans, step],
            "nnunet-fbp": [*OURS, "-i", scans, "-m", model.folder, *["--adapt"] * bool(model.profile)],
        }
        if name == "empty":
            for way in ("tuned", "nnunet-fbp"):
                timed(work, *ways[way], "-o", work / f"empty {way} {args.model}")
        else:
            side_by_side(args, f"{args.model} on {name}, {'×'.join(map(str, scan.GetSize()))}", ways, truth)


def totalsegmentator(args: Namespace) -> None:
    """Its own command beside ours, on stand-in weights. On two cores, the full model's takes an hour for the torso."""
    work, model = args.work / "benchmark", "totalsegmentator" + "-fast" * args.fast
    for name in args.cases:
        scans = written(work, name, case_of(args.data, name)[0])
        peer, own = (
            [*TOTALSEGMENTATOR, "-i", scans / "case0_0000.nii.gz", "-d", "cpu", *["--fast"] * args.fast],
            [*OURS, "-i", scans, "-m", model],
        )
        ways = {"TotalSegmentator": peer, "nnunet-fbp --exact": [*own, "--exact"], "nnunet-fbp": own}
        home = totalsegmentator_home(args.work, args.work / "models" / args.weights)
        truth = sitk.ChangeLabel(case_of(args.data, name)[1], AS_TOTAL) if args.weights == "borrowed" else None
        side_by_side(
            args, f"{model} on {name}", {way: ways[way] for way in ways if way not in args.skip}, truth, **home
        )


def scaling(args: Namespace) -> None:
    """The starter on very long scans, and on many small ones. Its cache is filled first."""
    work, example = args.work / "benchmark", case_of(args.data, "example")[0]
    jobs = {
        "first run": written(work, "example", example),
        "one scan": work / "example",
        f"{FOLDER} scans": written(work, "folder", example, FOLDER),
        "3,000 slices of 0.2 mm": written(work, "thin", benchmark_torso(args.data, 3000, 0.2)[0]),
    }
    shutil.rmtree(work / "cache", ignore_errors=True)
    rows = [
        [name, *timed(work, *OURS, "-i", scans, "-o", work / f"{name} out", "-m", "starter", "--adapt")]
        for name, scans in jobs.items()
    ]
    table(["Job", "Seconds", "Peak GB"], rows, 2)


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
        "`nnunet_fbp.compare`: measure and fit": lambda: nnunet_fbp.compare(scan, "soft"),
        "`nnunet_fbp.measure`": lambda: nnunet_fbp.measure(scan, truth),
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
    output = work / "stages/labels_out.nii.gz"
    lines = {
        "--help": ["--help"],
        "profile": ["profile", ct],
        "adapt": ["adapt", ct, "--reference", "soft", "-o", work / "stages/adapted.nii.gz"],
        "atlas apply": ["atlas", "apply", ct, labels, "-m", "starter", "-o", output],
        "locate": ["locate", ct],
        "measure": ["measure", ct, labels, "-o", work / "stages/table.csv"],
        "measure --reference": ["measure", ct, labels, "-o", work / "stages/harmonised.csv", "--reference", "soft"],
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
    arguments.add_argument("--model", choices=("starter", "stock"), default="starter")
    arguments.add_argument("--runs", type=int, default=3, help="of each command, whose median counts")
    arguments.add_argument("--seconds", type=float, default=600, help="after which a command is not run again")
    arguments.add_argument("--weights", choices=("real_size", "stand_ins", "borrowed"), default="real_size")
    arguments.add_argument("--fast", action="store_true", help="TotalSegmentator's model at 3 mm")
    arguments.add_argument("--skip", nargs="*", default=[], help="rows of TotalSegmentator's table")
    run_parts(arguments, stages, commands, totalsegmentator, scaling, report, planning, training)
