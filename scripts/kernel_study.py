"""Kernel adaptation on real pairs, their mixtures and denoised forms, across doses, and on sixteen scanners."""

from argparse import Namespace
from collections import defaultdict
from itertools import product

import numpy as np
import SimpleITK as sitk
from common import (
    PAIRS,
    SLIVER_ML,
    body,
    halves,
    model_path,
    organ_dice,
    parser,
    read_organs,
    read_pair,
    rmse,
    run_parts,
    table,
    volumes_ml,
)
from scipy import fft, ndimage, optimize

import nnunet_fbp
from nnunet_fbp.adaptation.steps import filter_scan
from nnunet_fbp.kernel.filtering import KernelFilter
from nnunet_fbp.kernel.windows import WINDOWS
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.simulation.phantom import make_phantom
from nnunet_fbp.simulation.scanner import Protocol, project, reconstruct

SHARP, SOFT = ("LUNG", "BONE", "B50s", "B60f"), ("SOFT", "STANDARD", "B20s", "B30f")
# Other patients under the soft kernel of a pair, each on another scanner
OTHERS = {"ge": ("abdomen/ct.nii.gz", "dicom/feet_first", "scanners/*STANDARD*"), "siemens": ("scanners/*B40s*",)}
array = sitk.GetArrayFromImage


def best_errors(sharp: sitk.Image, soft: sitk.Image, mask: np.ndarray) -> tuple[float, float]:
    """Return the RMSE of the plain Gaussian and the plain radial filter that are best when the answer is known."""
    padded = np.pad(array(sharp).clip(-1024).astype(np.float32), ((0, 0), (16, 16), (16, 16)), "symmetric")
    spectra, truth, pixel_mm = fft.rfft2(padded), array(soft)[mask], sharp.GetSpacing()[0]
    radius = np.hypot(fft.fftfreq(padded.shape[1], pixel_mm)[:, None], fft.rfftfreq(padded.shape[2], pixel_mm))

    def filtered(gain: np.ndarray) -> np.ndarray:
        return fft.irfft2(spectra * gain.astype(np.float32))[:, 16:-16, 16:-16][mask]

    def error(values: np.ndarray) -> float:
        return float(np.sqrt(np.mean((values - truth) ** 2)))

    gaussian = optimize.minimize_scalar(
        lambda mm: error(filtered(np.exp(-2 * (np.pi * mm * radius) ** 2))), bounds=(0.2, 2), options={"xatol": 0.01}
    )
    knots = np.arange(0, 0.91, 0.05)
    first, *bands = (filtered(np.interp(radius, knots, row)) for row in np.eye(len(knots)))
    bands = np.array(bands, float)
    gains = np.linalg.lstsq(bands @ bands.T, bands @ (truth - first), rcond=1e-10)[0]
    return gaussian.fun, error(first + gains @ bands)


def real_pairs(args: Namespace) -> None:
    rows = []
    for name in PAIRS:
        sharp, soft, _ = read_pair(args.data, name)
        mask, a, b = body(soft), halves(sharp), halves(soft)
        masks = np.split(mask, [len(mask) // 2])
        before, best = rmse(a, b, masks), best_errors(sharp, soft, mask)
        down, gaussian = (
            rmse([nnunet_fbp.adapt(a[i], b[1 - i], gaussian=g) for i in (0, 1)], b, masks) for g in (False, True)
        )
        up = rmse([nnunet_fbp.adapt(b[i], a[1 - i]) for i in (0, 1)], a, masks)
        calibrations = [nnunet_fbp.calibrate(a[1 - i], b[1 - i]) for i in (0, 1)]
        calibrated = rmse([nnunet_fbp.adapt(a[i], calibration=calibrations[i]) for i in (0, 1)], b, masks)
        rows.append([name, before, down, f"{1 - down / before:.0%}", gaussian, best[0], calibrated, best[1], up])
    header = ["Pair", "Unadapted", "Adapted", "Removed", "`--filter gaussian`", "Best Gaussian"]
    table([*header, "Calibrated", "Best radial", "Soft to sharp"], rows, 1)


def other_patients(args: Namespace) -> None:
    rows = []
    for name in PAIRS:
        sharp, soft, _ = read_pair(args.data, name)
        mask = body(soft)
        references = {path.name.split(".")[0]: path for p in OTHERS.get(name, ()) for path in sorted(args.data.glob(p))}
        rest = [args.data / f"pairs/{other}/soft.nii.gz" for other in PAIRS if other != name]
        before = rmse([sharp], [soft], [mask])
        for title, reference in (references | {f"{path.parent.name}, another kernel": path for path in rest}).items():
            after = rmse([nnunet_fbp.adapt(sharp, reference)], [soft], [mask])
            rows.append([name, title, after, f"{1 - after / before:.0%}"])
    table(["Pair", "Reference", "RMSE", "Removed"], rows, 1)


def denoised(scan: sitk.Image, domain_mm: float, range_hu: float) -> sitk.Image:
    planes = [array(sitk.Bilateral(scan[:, :, z], domain_mm, range_hu)) for z in range(scan.GetDepth())]
    return Grid.of(scan).image(np.array(planes))


def variants(sharp: sitk.Image, soft: sitk.Image) -> dict[str, sitk.Image]:
    """Return one acquisition under five kernels, and under three denoisers."""
    grid = Grid.of(soft)
    found = {
        f"{w:g}": grid.image(np.rint(w * array(sharp) + (1 - w) * array(soft)).astype(np.int16)) for w in np.r_[0:1:5j]
    }
    median = grid.image(ndimage.median_filter(array(soft), (1, 3, 3)))
    return found | {
        "bilateral": denoised(soft, 0.7, 30),
        "diffusion": denoised(found["0.5"], 1.0, 50),
        "median": median,
    }


def harm(args: Namespace) -> None:
    """Every variant toward every other, on slices that the fit was not developed on."""
    found = defaultdict(list)
    for name in PAIRS:
        sharp, soft, _ = read_pair(args.data, name)
        parts = [
            variants(sharp[:, :, first : first + 12], soft[:, :, first : first + 12])
            for first in (3, soft.GetDepth() - 15)
        ]
        profiles = [{kind: nnunet_fbp.profile(scan) for kind, scan in part.items()} for part in parts]
        for own, other, (ours, theirs) in product((0, 1), (0, 1), product(parts[0], repeat=2)):
            if not (profiles[own][ours].groups and profiles[other][theirs].groups):
                continue
            scan, truth = parts[own][ours][:, :, 2::7], parts[own][theirs][:, :, 2::7]
            fit, mask = nnunet_fbp.compare(profiles[own][ours], profiles[other][theirs]), body(truth)
            result = filter_scan(scan, fit.filter or KernelFilter.gaussian(0))
            before, after = (rmse([image], [truth], [mask]) for image in (scan, result))
            kind = "mixtures" if ours[0].isdigit() and theirs[0].isdigit() else "a side denoised"
            found[kind, "the same slices" if own == other else "other slices"].append((before, after))
            if after > before + 0.5:
                print(f"{name}, part {own} to {other}, {ours} to {theirs}: {before:.1f} to {after:.1f} HU")
    rows = []
    for key, errors in found.items():
        before, after = np.transpose(errors)
        rows.append(
            [
                *key,
                len(errors),
                f"{1 - after.sum() / before.sum():.0%}",
                int((after > before + 0.5).sum()),
                max(after - before),
            ]
        )
    table(["Scans", "Reference", "Count", "Removed", "Made worse", "By at most (HU)"], rows, 1)


def same_kernel(args: Namespace) -> None:
    data = args.data
    cases = {}
    sinograms = [project(make_phantom((8, 256, 256), seed).hu, 0.8) for seed in (0, 1)]
    grid = Grid((8, 256, 256), (0.8, 0.8, 3.0), (0, 0, 0), tuple(np.eye(3).ravel()))
    for kernel in WINDOWS:
        doses = enumerate((Protocol(kernel, 1e4), Protocol(kernel, 4e4)))
        cases[f"simulated {kernel}, dose 4x"] = [grid.image(reconstruct(sinograms[i], dose, i)) for i, dose in doses]
    for path in [*sorted(data.glob("pairs/*/s*.nii.gz")), data / "abdomen/ct.nii.gz"]:
        cases[f"halves of {path.relative_to(data)}"] = halves(sitk.ReadImage(path))
    rows = []
    for name, (a, b) in cases.items():
        fit = nnunet_fbp.compare(a, b)
        changed = rmse([nnunet_fbp.adapt(a, b)], [a], [body(a)])
        rows.append([name, fit.fitted.sigma_mm, fit.sigma_mm, changed])
    table(["One kernel", "Fitted σ (mm)", "Applied σ", "Change (HU RMSE)"], rows, 2)


def scanners(args: Namespace) -> None:
    data = args.data
    profiles = {path.name.split(".")[0]: nnunet_fbp.profile(path) for path in sorted(data.glob("scanners/*"))}
    table(["Scanner", "Profile"], [[name, profile.describe()[0]] for name, profile in profiles.items()])
    sharp, soft = ([name for name in profiles if name.endswith(kernels)] for kernels in (SHARP, SOFT))
    rows = [[b, *(nnunet_fbp.compare(profiles[a], profiles[b]).fitted.sigma_mm for a in sharp)] for b in soft]
    table(["σ (mm) from each sharp kernel to", *sharp], rows, 2)


def study_model(args: Namespace) -> None:
    data = args.data
    predictors = {
        "unadapted": nnunet_fbp.Predictor(model_path(args, "study")),
        "`--adapt`": nnunet_fbp.Predictor(model_path(args, "study"), adapt=True),
    }
    rows = []
    for name in PAIRS:
        truth = read_organs(data / f"pairs/{name}/labels.nii.gz")
        scans = [sitk.ReadImage(data / f"pairs/{name}/{kind}.nii.gz") for kind in ("sharp", "soft")]
        in_view, apart = volumes_ml(truth) > SLIVER_ML, []
        for way, predictor in predictors.items():
            sharp, soft = map(predictor.predict, scans)
            agreement = np.nanmean(np.array(organ_dice(sharp, soft))[in_view])
            apart.append(1 - agreement)
            scores = [np.mean(organ_dice(found, truth), where=in_view) for found in (sharp, soft)]
            rows.append(
                [
                    name if name == "ge" else f"{name} (trained on)",
                    way,
                    agreement,
                    f"{1 - apart[-1] / apart[0]:.0%}",
                    *scores,
                ]
            )
    table(
        ["Pair", "", "Dice between kernels", "Disagreement gone", "Sharp against labels", "Soft against labels"],
        rows,
        4,
    )


if __name__ == "__main__":
    run_parts(parser(__doc__), real_pairs, other_patients, harm, same_kernel, scanners, study_model)
