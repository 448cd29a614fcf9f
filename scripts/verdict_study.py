"""The verdict, the organs' quality scores and the search for a model's orientation, on real scans.

The figures in the docs come from the patients that are held out. --development gives those on which thresholds are set.
"""

import shutil
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from atlas_study import ball
from common import cuts, labelled, model_path, organ_dice, parser, real_scans, run_parts, table
from scipy import ndimage
from scipy.stats import spearmanr

from atlas import body_mask
from nnunet_fbp import FBPError, Predictor
from nnunet_fbp._support.files import read_json, write_json
from nnunet_fbp.model.folder import Model
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.workflows.export import export_model

RIGHT = 0.9  # the mean Dice against the labels of the clean scan
rng = np.random.default_rng(0)
Spoil = Callable[[sitk.Image], sitk.Image]


def on_voxels(change: Callable[[np.ndarray], np.ndarray]) -> Spoil:
    return lambda scan: Grid.of(scan).image(np.ascontiguousarray(change(sitk.GetArrayFromImage(scan))))


def on_header(turn: np.ndarray | None = None, spacing: Callable[[np.ndarray], np.ndarray] = lambda mm: mm) -> Spoil:
    def spoil(scan: sitk.Image) -> sitk.Image:
        grid = Grid.of(scan)
        direction = (np.eye(3) if turn is None else turn) @ np.reshape(grid.direction, (3, 3))
        grid = replace(grid, direction=tuple(direction.ravel()), spacing_mm=tuple(spacing(np.array(grid.spacing_mm))))
        return grid.placed(sitk.Image(scan))

    return spoil


def middle(values: np.ndarray, share: float) -> slice:
    first = int(len(values) * rng.uniform(0.35, 0.6))
    return slice(first, first + max(1, round(share * len(values))))


def blanked(values: np.ndarray) -> np.ndarray:
    values[middle(values, 0.06)] = -1024
    return values


SPOILS: dict[str, Spoil] = {
    "feet first": on_header(np.diag([-1.0, 1, -1])),
    "slices in reverse": on_header(np.diag([1.0, 1, -1])),
    "front and back swapped": on_header(np.diag([1.0, -1, 1])),
    "prone": on_header(np.diag([-1.0, -1, 1])),
    "on one side": on_header(np.array([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]])),
    "rows and columns swapped": on_header(np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, 1]])),
    "mirrored": on_header(np.diag([-1.0, 1, 1])),
    "axial taken for coronal": on_header(np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])),
    "spacing reset to 1 mm": on_header(spacing=np.ones_like),
    "slice spacing doubled": on_header(spacing=lambda mm: mm * [1, 1, 2]),
    "slice spacing halved": on_header(spacing=lambda mm: mm * [1, 1, 0.5]),
    "zero outside the body": lambda scan: sitk.Mask(scan, body_mask(scan)),
    "intercept applied twice": on_voxels(lambda hu: hu - 1024),
    "intercept not applied": on_voxels(lambda hu: hu.clip(-1024) + 1024),
    "150 HU too high": on_voxels(lambda hu: hu + 150),
    "150 HU too low": on_voxels(lambda hu: hu - 150),
    "a fifth of the slices lost": on_voxels(lambda hu: np.delete(hu, middle(hu, 0.2), 0)),
    "blank slices": on_voxels(blanked),
    "slices sorted as text": on_voxels(lambda hu: hu[sorted(range(len(hu)), key=str)]),
    "slices shuffled": on_voxels(rng.permutation),
}


def scans(args: Namespace) -> tuple[list[Path], list[Path], list[Path]]:
    """Return the fine trunks, the coarse torsos and the limbs."""
    trunks, limbs = real_scans(args.data, held_out=not args.development)
    torsos = [path for path in trunks if "torso" in path.parent.name]
    return [path for path in trunks if path not in torsos], torsos, limbs


def name_of(path: Path) -> str:
    return f"{path.parent.name}/{path.name.removesuffix('.nii.gz')}"


def clean(args: Namespace) -> None:
    predictor, rows, shares, tiles = Predictor("starter"), [], [], Counter()
    for kind, paths in zip(("Fine trunks", "Coarse torsos", "Limbs"), scans(args), strict=True):
        records = [predictor.run(sitk.ReadImage(path)).record for path in paths]
        rows.append([kind, len(records), sum(record["verdict"] == "check" for record in records)])
        for path, record in zip(paths, records, strict=True):
            print(*[f"{name_of(path)}: {reason}\n" for reason in record["reasons"]], sep="", end="")
            shares.append(record["seconds"]["check"] / sum(record["seconds"].values()))
            tiles.update(record["tiles"])
    table(["Clean scans", "Count", "Verdict check"], rows)
    print(f"The check stage takes {np.median(shares):.1%} of the stages' time.")
    print(f"{tiles['computed']} tiles were computed, and {tiles['without_crop']} would be without the crop.")


def spoiled(args: Namespace) -> None:
    predictor, outcomes = Predictor("starter"), defaultdict(Counter)
    fine, torsos, _ = scans(args)
    for path in fine[:: 2 if args.development else 1] + torsos[:: len(torsos) // 4]:
        scan = sitk.DICOMOrient(sitk.ReadImage(path), "LPS")
        expected = predictor.run(scan)
        if expected.reasons:  # Any spoiling of it would count as caught.
            continue
        for name, spoil in SPOILS.items():
            try:
                result = predictor.run(spoil(scan))
            except FBPError:
                outcomes[name]["refused"] += 1
                continue
            # Under a wrong spacing, even the right labels give wrong volumes.
            is_alike = result.labels.GetSize() == scan.GetSize()
            is_alike &= abs(np.log(Grid.of(result.labels).voxel_ml / Grid.of(scan).voxel_ml)) < 0.1
            is_right = is_alike and np.nanmean(organ_dice(result.labels, expected.labels)) >= RIGHT
            outcome = ("right, " if is_right else "") + result.verdict
            outcomes[name][outcome] += 1
            if outcome == "ok":
                print(f"Missed: {name_of(path)}, {name}")
    outcomes["all"] = sum(outcomes.values(), Counter())
    kinds = "refused", "right, check", "check", "right, ok", "ok"
    rows = [[name, *(found[kind] for kind in kinds)] for name, found in outcomes.items()]
    table(["Spoiled", *kinds[:-1], "missed"], rows)


def quality(args: Namespace) -> None:
    fine, torsos, _ = scans(args)
    pairs = [labelled(path) for path in fine if path.with_name("labels.nii.gz").exists()]
    pairs += [images for path in torsos[:12] for images in cuts(*labelled(path)).values()]
    rows = []
    for model in ("starter", "study"):
        predictor, found = Predictor(model_path(args, model)), []
        for scan, truth in pairs:
            result = predictor.run(scan)
            for name, dice in zip(predictor.settings.organs, organ_dice(result.labels, truth), strict=True):
                if organ := result.record["organs"].get(name):
                    found.append((organ["quality"], np.nan_to_num(dice)))
        scores, dices = np.transpose(found)
        poor = dices < 0.7
        ranked = np.mean(scores[poor, None] < scores[~poor]) if poor.any() else np.nan
        rows.append([model, len(found), spearmanr(scores, dices).statistic, int(poor.sum()), ranked])
    table(["Model", "Organs", "Spearman's ρ with Dice", "Dice under 0.7", "AUC for those"], rows, 2)


def implanted(scan: sitk.Image, labels: np.ndarray, kind: str) -> tuple[sitk.Image, np.ndarray, str] | None:
    """Return a scan in LPS with a copy of one of its organs in an unusual place, that copy's mask, and its name."""
    hu, spacing = sitk.GetArrayFromImage(scan), np.array(scan.GetSpacing()[::-1])
    name, value = ("spleen", 4) if kind == "accessory spleen" else ("kidney_left", 5)
    if not all((labels == needed).any() for needed in (value, 6)):
        return None
    middle, right = (np.argwhere(labels == own).mean(0) for own in (value, 6))
    source, original = labels == value, hu.copy()
    if kind == "accessory spleen":
        gap_mm = ndimage.distance_transform_edt(~source, spacing)
        free = np.argwhere((abs(gap_mm - 25) < 2) & (labels == 0) & (ndimage.minimum_filter(hu, 3) > -200))
        target = free[np.linalg.norm((free - middle) * spacing - [-15, -25, -25], axis=1).argmin()]
        fat, mask = (ball(hu.shape, spacing, target * spacing, radius_mm) for radius_mm in (17, 11))
        hu[fat], hu[mask] = -100, np.median(original[source])
        return Grid.of(scan).image(hu), mask, name
    target = right + np.array([-150, -55, 10] if kind == "kidney graft" else [-95, -15, 5]) / spacing
    with_fat, shift = ndimage.binary_dilation(source, iterations=2), np.rint(target - middle)
    mask, bed, values = (ndimage.shift(array, shift, order=0) for array in (source, with_fat, original))
    natives = np.isin(labels, (5, 6))
    core = ndimage.distance_transform_edt(natives, spacing) > 8
    hu[natives & ~core if kind == "kidney graft" else source] = -100
    hu[bed] = values[bed]
    return (Grid.of(scan).image(hu), mask, name) if mask.sum() > 0.9 * source.sum() else None


def unusual(args: Namespace) -> None:
    """What the defaults keep of the organs that the starter finds with neither crop nor prior."""
    default, plain = Predictor("starter"), Predictor("starter", crop=False, prior=False)
    fine, torsos, _ = scans(args)
    found = defaultdict(list)
    for path in fine + torsos[:: len(torsos) // 8]:
        scan = sitk.DICOMOrient(sitk.ReadImage(path), "LPS")
        labels = sitk.GetArrayFromImage(default.predict(scan))
        smaller = {k: on_header(spacing=lambda mm, k=k: mm * k)(scan) for k in (0.5, 0.75)}
        cases = {f"body scaled to {k}": (image, labels > 0, "") for k, image in smaller.items()}
        lungs = np.flatnonzero(np.isin(labels, (1, 2)).any((1, 2)))
        if len(lungs) * scan.GetSpacing()[2] > 180:
            top = slice(int(lungs[-1] - 40 / scan.GetSpacing()[2]), None)
            cases["lung apices"] = scan[:, :, top], labels[top] > 0, ""
        for kind in ("kidney graft", "crossed kidney", "accessory spleen"):
            cases |= {kind: case} if (case := implanted(scan, labels, kind)) else {}
        for kind, (image, mask, name) in cases.items():
            result = default.run(image)
            ours, theirs = (sitk.GetArrayFromImage(own)[mask] for own in (result.labels, plain.predict(image)))
            if (right := np.isin(theirs, {"": range(1, 9), "spleen": [4]}.get(name, [5, 6]))).mean() > 0.3:
                found[kind].append([np.mean(ours[right] > 0), result.verdict == "check"])
                if found[kind][-1][0] < 0.9:
                    print(name_of(path), kind, found[kind][-1], result.record["prior"].get("removed_ml"))
    rows = [[k, len(v), sum(own >= 0.9 for own, _ in v), sum(own for _, own in v)] for k, v in found.items()]
    table(["Simulated", "Found by the plain network", "Nine tenths or more kept", "Verdict check"], rows)


def orientation(args: Namespace) -> None:
    folder, rows = args.work / "models/unoriented", []
    for names_known in (True, False):
        shutil.rmtree(folder, ignore_errors=True)
        export_model(Model.open("starter"), folder)
        plans, dataset = read_json(folder / "plans.json"), read_json(folder / "dataset.json")
        plans.pop("fbp", None)
        write_json(plans | {"image_reader_writer": "SimpleITKIO"}, folder / "plans.json")
        if not names_known:
            labels = {f"class {value}" if value else name: value for name, value in dataset["labels"].items()}
            write_json(dataset | {"labels": labels}, folder / "dataset.json")
        known, unknown, dices, seconds = Predictor(folder, model_orientation="RAS"), Predictor(folder), [], Counter()
        fine, torsos, _ = scans(args)
        for path in fine + torsos[:: len(torsos) // 4]:
            for code in ("LPS", "RAS", rng.choice(["LAS", "RPS", "LPI", "RAI", "LAI", "RPI", "RSA", "PIR"])):
                scan = sitk.DICOMOrient(sitk.ReadImage(path), str(code))
                result = unknown.run(scan)
                dices.append(np.nanmean(organ_dice(result.labels, known.predict(scan))))
                seconds.update(result.record["seconds"])
                if dices[-1] < 0.98:
                    print(name_of(path), code, result.record["orientation_search"], result.reasons)
        share = f"{seconds['orient'] / seconds.total():.0%}"
        rows.append([names_known, len(dices), int(np.sum(np.array(dices) >= 0.98)), np.mean(dices), share])
    table(["Labels have boxes", "Runs", "Dice ≥ 0.98", "Mean Dice", "The search's share of the time"], rows)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--development", action="store_true")
    run_parts(arguments, clean, spoiled, unusual, quality, orientation)
