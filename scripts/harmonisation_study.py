"""What harmonising does for the measurements that people make: densitometry, radiomics, and fine structures.

Each half of a chest is adapted with the other half's soft scan as its reference, so no slice sees its own answer.
`radiomics` needs mirp.
"""

import logging
from argparse import Namespace
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from common import LABELS, PAIRS, body, halves, parser, read_pair, rmse, run_parts, table
from scipy import ndimage

import nnunet_fbp
from nnunet_fbp.evaluation.metrics import dice
from nnunet_fbp.scans.grid import Grid

array = sitk.GetArrayFromImage
FIXED_SIGMA_MM = 0.7
LUNGS = LABELS["lung_left"], LABELS["lung_right"]
REGION = 24  # pixels across
AGREEING = 0.85


@cache
def versions(data: Path, name: str) -> dict[str, sitk.Image]:
    """Return a pair's soft scan, its labels, and its sharp scan in each way of harmonising it."""
    sharp, soft, labels = read_pair(data, name)
    a, b, other = halves(sharp), halves(soft), data / f"pairs/{PAIRS[PAIRS.index(name) - 1]}/soft.nii.gz"

    def joined(parts: list[sitk.Image]) -> sitk.Image:
        return Grid.of(soft).image(np.concatenate(list(map(array, parts))))

    return {
        "soft": soft,
        "labels": labels,
        "unadapted": sharp,
        "fixed Gaussian": nnunet_fbp.adapt(sharp, sigma_mm=FIXED_SIGMA_MM),
        "another patient and maker": nnunet_fbp.adapt(sharp, other),
        "adapted": joined([nnunet_fbp.adapt(a[i], b[1 - i]) for i in (0, 1)]),
        "calibrated": joined(
            [nnunet_fbp.adapt(a[i], calibration=nnunet_fbp.calibrate(a[1 - i], b[1 - i])) for i in (0, 1)]
        ),
    }


def ways(data: Path) -> list[str]:
    return list(versions(data, PAIRS[0]))[2:]


def densitometry(args: Namespace) -> None:
    rows = []
    for name in PAIRS:
        scans = versions(args.data, name)
        lungs = Grid.of(scans["labels"]).image(np.isin(array(scans["labels"]), LUNGS).astype(np.uint8))
        found = {way: nnunet_fbp.measure(scans[way], lungs)[0] for way in ("soft", *ways(args.data))}
        for key in ("laa950_percent", "perc15_hu", "mean_hu"):
            rows.append([name, key, *(found[way][key] - found["soft"][key] for way in ways(args.data))])
    table(["Pair", "Less the soft scan's", *ways(args.data)], rows, 1)


def regions(labels: np.ndarray, values: tuple[int, ...], count: int) -> list[tuple[int, slice, slice]]:
    """Return squares that lie wholly in an organ, in different slices."""
    inside = ndimage.minimum_filter(np.isin(labels, values), (1, REGION + 4, REGION + 4))
    rng, heights = np.random.default_rng(0), np.flatnonzero(inside.any((1, 2)))
    chosen = heights[np.linspace(0, len(heights) - 1, min(count, len(heights))).astype(int)]
    centres = [(z, *rng.choice(np.argwhere(inside[z])) - REGION // 2) for z in chosen]
    return [(z, slice(y, y + REGION), slice(x, x + REGION)) for z, y, x in centres]


def features(patch: np.ndarray) -> np.ndarray:
    """Return IBSI's statistics, histogram and texture features, in bins of 25 HU."""
    from mirp import extract_features

    logging.disable()

    families = ["statistics", "intensity_histogram", "glcm", "glrlm", "glszm", "ngtdm", "ngldm"]
    bins = {"base_discretisation_method": "fixed_bin_size", "base_discretisation_bin_width": 25.0}
    image, options = patch[None].astype(float), {"by_slice": True, "image_modality": "ct", "verbose": False}
    [found] = extract_features(
        image=image, mask=np.ones(image.shape, bool), base_feature_families=families, **bins, **options
    )
    return found.filter(regex="^(stat|ih|cm|rlm|szm|ngt|ngl)_").to_numpy(float)[0]


def concordance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return Lin's coefficient of each column."""
    shared = ((a - a.mean(0)) * (b - b.mean(0))).mean(0)
    return 2 * shared / np.maximum(a.var(0) + b.var(0) + (a.mean(0) - b.mean(0)) ** 2, 1e-30)


def radiomics(args: Namespace) -> None:
    found, rows = defaultdict(list), []
    for name in PAIRS:
        scans = {way: array(scan) for way, scan in versions(args.data, name).items()}
        for organ, values in (("lung", LUNGS), ("liver", (LABELS["liver"],))):
            for region in regions(scans["labels"], values, args.regions):
                for way in ("soft", *ways(args.data)):
                    found[organ, way].append(features(scans[way][region]))
    for organs in (["lung"], ["liver"], ["lung", "liver"]):
        soft, *others = (np.concatenate([found[organ, way] for organ in organs]) for way in ("soft", *ways(args.data)))
        varies = np.isfinite(soft).all(0) & (np.ptp(soft, axis=0) > 0)
        shares = [f"{np.mean(concordance(own, soft)[varies] >= AGREEING):.0%}" for own in others]
        rows.append([" and ".join(organs), len(soft), varies.sum(), *shares])
    table(["Features that agree", "Regions", "Features", *ways(args.data)], rows)


def fine_labels(soft: np.ndarray, lungs: np.ndarray) -> np.ndarray:
    """Label a soft scan by rule: 1 for vessels, and 2 for regions of low density."""
    return np.select([soft > -600, ndimage.uniform_filter(soft.astype(float), (1, 3, 3)) < -880], [1, 2]) * lungs


def fine_network(scans: list[dict[str, np.ndarray]], *, varies_blur: bool) -> torch.nn.Module:
    """Train a small 2-D network on soft scans, with or without nnU-Net's blur and noise."""
    torch.manual_seed(0)
    rng, layers = np.random.default_rng(0), [torch.nn.Conv2d(1, 16, 3, padding=1)]
    for width in (16, 16, 3):
        layers += [torch.nn.LeakyReLU(), torch.nn.Conv2d(16, width, 3, padding=1)]
    network, steps = torch.nn.Sequential(*layers), 800
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    places = [np.argwhere(own["lungs"][:, 16:-16, 16:-16]) for own in scans]
    for _ in range(steps):
        images, targets = [], []
        for number in rng.integers(len(scans), size=16):
            z, y, x = places[number][rng.integers(len(places[number]))]
            image, truth, lungs = (scans[number][key][z, y : y + 32, x : x + 32] for key in ("soft", "truth", "lungs"))
            if varies_blur:
                image = ndimage.gaussian_filter(image.astype(float), rng.uniform(0.5, 1) * (rng.random() < 0.2))
                image += rng.normal(0, rng.uniform(0, 0.1) * 400, image.shape) * (rng.random() < 0.1)
            images.append(image)
            targets.append(np.where(lungs, truth, -100))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(scaled(np.array(images))), torch.tensor(np.array(targets))).backward()
        optimizer.step()
        schedule.step()
    return network


def scaled(hu: np.ndarray) -> torch.Tensor:
    return torch.tensor((hu[:, None].clip(-1024, 0) + 800) / 150, dtype=torch.float32)


def fine_structures(args: Namespace) -> None:
    """Each patient is scored by networks that learnt from the two others."""
    scans, rows = (
        {name: {way: array(scan)[::3] for way, scan in versions(args.data, name).items()} for name in PAIRS},
        [],
    )
    for own in scans.values():
        own["lungs"] = ndimage.minimum_filter(np.isin(own["labels"], LUNGS), (1, 5, 5))
        own["truth"] = fine_labels(own["soft"], own["lungs"])
    for name, own in scans.items():
        plain, blurred = (fine_network([scans[o] for o in PAIRS if o != name], varies_blur=on) for on in (False, True))
        runs = (plain, "soft"), (plain, "unadapted"), (blurred, "unadapted"), (plain, "another patient and maker")
        with torch.no_grad():
            results = [network(scaled(own[way])).argmax(1).numpy() * own["lungs"] for network, way in runs]
        for value, structure in ((1, "vessels"), (2, "low density")):
            rows.append([name, structure, *(dice(result == value, own["truth"] == value) for result in results)])
    table(["Dice", "", "Soft", "Sharp", "Sharp, blur augmentation", "Sharp, adapted"], rows)


def thickness_and_noise(args: Namespace) -> None:
    """The thick slices are means of the real thin ones, and the low dose is a soft scan with noise added."""
    thin, rows = sitk.ReadImage(next((args.data / "thin").glob("*.nii.gz"))), []
    for count in (3, 5):
        thick = sitk.BinShrink(thin, (1, 1, count))
        matched = nnunet_fbp.adapt(thin, thick, sigma_mm=0, match=["thickness"])
        errors = [
            rmse([own[:, :, count // 2 :: count][:, :, : thick.GetDepth()]], [thick], [body(thick)])
            for own in (thin, matched)
        ]
        rows.append([f"RMSE of 1 mm slices against {count} mm", *errors])
    for name in PAIRS:
        _, soft, labels = read_pair(args.data, name)
        noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=array(soft).shape), (0, 0.8, 0.8))
        low = Grid.of(soft).image(np.rint(array(soft) + 30 * noise / noise.std()).clip(-1024).astype(np.int16))
        lungs = np.isin(array(labels), LUNGS)
        for title, scan, target in (("low to full dose", low, soft), ("full to low dose", soft, low)):
            matched = nnunet_fbp.adapt(scan, target, sigma_mm=0, match=["noise"])
            shares = [100 * np.mean(array(own)[lungs] < -950) for own in (scan, matched, target)]
            rows.append([f"Error in LAA-950, {name}, {title}", shares[0] - shares[2], shares[1] - shares[2]])
    table(["", "Before", "Matched"], rows, 1)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--regions", type=int, default=12, help="of each organ and patient")
    run_parts(arguments, densitometry, fine_structures, thickness_and_noise, radiomics)
