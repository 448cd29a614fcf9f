"""What the study scripts share: their arguments, the real data and the split by patient."""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from nnunet_fbp.evaluation.metrics import dice
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.simulation.sites import Labelled

ORGANS = [
    f"{organ}{side}"
    for organ, sides in (("lung", 2), ("liver", 0), ("spleen", 0), ("kidney", 2), ("psoas", 2))
    for side in (("_left", "_right") if sides else ("",))
]
LABELS = {name: value for value, name in enumerate(ORGANS, start=1)}
DATASET = "Dataset001_Organs"
# The patients of cohort/ and limbs/ that neither the position network nor any threshold of the checks has seen.
HELD_OUT = "crlm1004", "hcc009", "lidc0001", "lung4d113", "lusc2605", "sts006", "sts010", "sts011"
SLIVER_ML = 10  # such as the kidneys' tips at the end of a chest, whose Dice turns on a few voxels
PAIRS = ("ge", "philips", "siemens")


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the arguments that every script takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the real CT data")
    parser.add_argument("--work", type=Path, default=Path("work"), help="where to keep what can be resumed")
    return parser


def model_path(args: argparse.Namespace, name: str) -> Path | str:
    """Return the starter, or a model that build_peers.py made."""
    return name if name == "starter" else args.work / "models" / name


def run_parts(arguments: argparse.ArgumentParser, *parts: Callable[[argparse.Namespace], None]) -> None:
    """Run the functions that --parts names, or all."""
    by_name = {part.__name__: part for part in parts}
    arguments.add_argument("--parts", nargs="+", choices=by_name, default=list(by_name))
    args = arguments.parse_args()
    for name in args.parts:
        by_name[name](args)


def torso_folds(data: Path) -> list[list[Path]]:
    """Return the torso scans in five folds, split by patient. No shipped weights have seen fold 0."""
    patients = json.loads((data / "torso/patients.json").read_text())
    fold_of = {patient: i % 5 for i, patient in enumerate(sorted(set(patients.values())))}
    return [[data / "torso" / case for case in patients if fold_of[patients[case]] == k] for k in range(5)]


def real_scans(data: Path, *, held_out: bool) -> tuple[list[Path], list[Path]]:
    """Return the trunks and the limbs that development may use, or those that it may not."""
    folds = torso_folds(data)
    trunks, limbs = (
        [path for path in sorted((data / part).glob("*.nii.gz")) if path.name.startswith(HELD_OUT) == held_out]
        for part in ("cohort", "limbs")
    )
    if held_out:
        return [*trunks, *(data / f"pairs/ge/{kind}.nii.gz" for kind in ("sharp", "soft"))] + [
            case / "ct.nii.gz" for case in folds[0]
        ], limbs
    fine = "abdomen/ct", "example/ct", "pairs/philips/sharp", "pairs/siemens/soft"
    torsos = [case / "ct.nii.gz" for fold in folds[1:] for case in fold]
    return [*trunks, *(data / f"{stem}.nii.gz" for stem in fine), *torsos], limbs


def read_organs(path: Path) -> sitk.Image:
    """Return a label file with only the eight organs."""
    return sitk.Threshold(sitk.Cast(sitk.ReadImage(path), sitk.sitkUInt8), 0, len(ORGANS))


def respaced(image: sitk.Image, spacing_mm: tuple[float, ...], interpolator: int) -> sitk.Image:
    """Return an image on another spacing, over the same extent."""
    size = [round(n * a / b) for n, a, b in zip(image.GetSize(), image.GetSpacing(), spacing_mm, strict=True)]
    first = [b / a / 2 - 0.5 for a, b in zip(image.GetSpacing(), spacing_mm, strict=True)]
    origin = image.TransformContinuousIndexToPhysicalPoint(first)
    grid = size, sitk.Transform(), interpolator, origin, spacing_mm, image.GetDirection()
    return sitk.Resample(image, *grid, 0, image.GetPixelID(), True)


def refined(scan: sitk.Image, spacing_mm: tuple[float, ...]) -> sitk.Image:
    """Return a coarse scan on a finer grid, with air, fat, soft tissue and bone meeting at sharp edges."""
    grid, hu = Grid.of(scan), sitk.GetArrayFromImage(scan).astype(np.float32)
    kinds, total, weights = np.digitize(hu, (-500, -30, 260)), 0, 0
    for kind in range(4):
        share, part = (respaced(grid.image((kinds == kind) * v), spacing_mm, sitk.sitkLinear) for v in (hu**0, hu))
        weight = sitk.GetArrayFromImage(share) ** 3
        total, weights = total + weight * sitk.GetArrayFromImage(part), weights + weight * sitk.GetArrayFromImage(share)
    return Grid.of(share).image(np.rint(total / weights).astype(np.int16))


def labelled(path: Path) -> Labelled:
    """Return a scan with the eight organs of the labels beside it."""
    return sitk.ReadImage(path), read_organs(path.with_name("labels.nii.gz"))


def full_resolution(data: Path) -> dict[str, tuple[Path, Path]]:
    """Return the scan and labels of each real scan that is not a torso."""
    cases = {name: (data / name / "ct.nii.gz", data / name / "labels.nii.gz") for name in ("abdomen", "example")}
    return cases | {name: (data / f"pairs/{name}/soft.nii.gz", data / f"pairs/{name}/labels.nii.gz") for name in PAIRS}


def cuts(scan: sitk.Image, labels: sitk.Image) -> dict[str, tuple[sitk.Image, sitk.Image]]:
    """Return a torso whole, cut to its abdomen and, if it has one, cut to its chest."""
    array, step_mm = sitk.GetArrayViewFromImage(labels), scan.GetSpacing()[2]
    lungs, upper_belly = (np.flatnonzero(np.isin(array, values).any((1, 2))) for values in ((1, 2), (3, 4, 5, 6)))
    slack = round(20 / step_mm)
    spans = {"whole": slice(None), "abdomen": slice(max(upper_belly[0] - slack, 0), upper_belly[-1] + slack)}
    if len(lungs) * step_mm > 150:
        spans["chest"] = slice(max(lungs[0] - slack, 0), None)
    return {name: (scan[:, :, span], labels[:, :, span]) for name, span in spans.items()}


def organ_dice(found: sitk.Image, truth: sitk.Image) -> list[float]:
    """Return each organ's Dice, or NaN where the truth does not hold it."""
    a, b = sitk.GetArrayViewFromImage(found), sitk.GetArrayViewFromImage(truth)
    return [dice(a == value, mask) if (mask := b == value).any() else np.nan for value in LABELS.values()]


def volumes_ml(labels: sitk.Image) -> np.ndarray:
    """Return each organ's volume."""
    counts = np.bincount(sitk.GetArrayViewFromImage(labels).ravel(), minlength=len(LABELS) + 1)
    return counts[1:] * Grid.of(labels).voxel_ml


def benchmark_torso(data: Path, slices: int = 300, thickness_mm: float = 2.0) -> tuple[sitk.Image, sitk.Image]:
    """Return example/ with its labels, mirrored along the body to the length wanted, with pixels of 0.98 mm.

    Noise with a sharp kernel's spectrum is added, without which there would be no kernel to adapt.
    """
    images = []
    for name, interpolator, fill in (("ct", sitk.sitkBSpline, -1000), ("labels", sitk.sitkLabelLinear, 0)):
        image = read_organs(data / "example/labels.nii.gz") if fill == 0 else sitk.ReadImage(data / "example/ct.nii.gz")
        fine = respaced(image, (0.98, 0.98, thickness_mm), interpolator)
        array = sitk.GetArrayFromImage(fine)
        array = np.pad(
            array, [(0, 0), *(((512 - n) // 2, (513 - n) // 2) for n in array.shape[1:])], constant_values=fill
        )
        array = np.pad(array, [(max(0, slices - len(array)), 0), (0, 0), (0, 0)], "reflect")[-slices:]
        if name == "ct":
            rng, radius = np.random.default_rng(0), np.hypot(np.fft.fftfreq(512)[:, None], np.fft.rfftfreq(512))
            for plane in array:
                noise = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((512, 512), np.float32)) * np.sqrt(radius))
                plane[:] = np.maximum(plane + np.rint(30 * noise), -1024)
        images.append(replace(Grid.of(fine), shape_zyx=array.shape).image(array))
    return images[0], images[1]


def read_pair(data: Path, name: str) -> tuple[sitk.Image, sitk.Image, sitk.Image]:
    """Return a pair's sharp and soft scan, and its labels."""
    sharp, soft = (sitk.ReadImage(data / f"pairs/{name}/{kind}.nii.gz") for kind in ("sharp", "soft"))
    return sharp, soft, read_organs(data / f"pairs/{name}/labels.nii.gz")


def halves(scan: sitk.Image) -> list[sitk.Image]:
    """Return a scan's lower and upper half."""
    return [scan[:, :, : scan.GetDepth() // 2], scan[:, :, scan.GetDepth() // 2 :]]


def body(scan: sitk.Image) -> np.ndarray:
    """Return the paper's mask: above -500 HU, largest component, holes filled in each slice."""
    parts, _ = ndimage.label(sitk.GetArrayViewFromImage(scan) > -500)
    return np.array([ndimage.binary_fill_holes(plane) for plane in parts == np.bincount(parts[parts > 0]).argmax()])


def rmse(found: list[sitk.Image], truth: list[sitk.Image], masks: list[np.ndarray]) -> float:
    """Return the root mean square difference within some masks."""
    view = sitk.GetArrayViewFromImage
    errors = [view(a)[mask].astype(float) - view(b)[mask] for a, b, mask in zip(found, truth, masks, strict=True)]
    return float(np.sqrt(np.mean(np.concatenate(errors) ** 2)))


def table(header: list[str], rows: list[list[object]], digits: int = 3) -> None:
    """Print a Markdown table."""
    for row in [header, ["---"] * len(header), *rows]:
        cells = [
            ("-" if np.isnan(c) else f"{c:.{digits}f}") if isinstance(c, float | np.floating) else str(c) for c in row
        ]
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
