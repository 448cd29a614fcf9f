"""Kernel adaptation on real pairs, across doses, and on sixteen scanners. No fit sees a slice on both sides."""

from argparse import Namespace

import numpy as np
import SimpleITK as sitk
from common import PAIRS, model_path, organ_dice, parser, read_organs, run_parts, table
from scipy import fft, ndimage, optimize

import nnunet_fbp
from nnunet_fbp.adaptation.decision import filter_scan
from nnunet_fbp.kernel.filtering import FILTER_FREQUENCIES, KernelFilter
from nnunet_fbp.kernel.windows import WINDOWS
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.simulation.phantom import make_phantom
from nnunet_fbp.simulation.scanner import Protocol, project, reconstruct

SHARP, SOFT = ("LUNG", "BONE", "B50s", "B60f"), ("SOFT", "STANDARD", "B20s", "B30f")


def halves(scan: sitk.Image) -> list[sitk.Image]:
    return [scan[:, :, : scan.GetDepth() // 2], scan[:, :, scan.GetDepth() // 2 :]]


def body(scan: sitk.Image) -> np.ndarray:
    """The paper's mask: above -500 HU, largest component, holes filled in each slice."""
    parts, _ = ndimage.label(sitk.GetArrayViewFromImage(scan) > -500)
    return np.array([ndimage.binary_fill_holes(plane) for plane in parts == np.bincount(parts[parts > 0]).argmax()])


def rmse(found: list[sitk.Image], truth: list[sitk.Image], masks: list[np.ndarray]) -> float:
    view = sitk.GetArrayViewFromImage
    errors = [view(a)[mask].astype(float) - view(b)[mask] for a, b, mask in zip(found, truth, masks, strict=True)]
    return float(np.sqrt(np.mean(np.concatenate(errors) ** 2)))


def best_filters(sharp: sitk.Image, soft: sitk.Image, mask: np.ndarray) -> tuple[KernelFilter, KernelFilter]:
    """Return the Gaussian and the radial filter that are best when the answer is known."""
    sharp, soft, mask = sharp[:, :, ::4], soft[:, :, ::4], mask[::4]
    sigma_mm = optimize.minimize_scalar(
        lambda s: rmse([filter_scan(sharp, KernelFilter.gaussian(s))], [soft], [mask]),
        bounds=(0.2, 2),
        options={"xatol": 0.01},
    ).x
    spectra = fft.rfft2(np.maximum(sitk.GetArrayViewFromImage(sharp), -1024).astype(np.float32))
    radius = np.hypot(fft.fftfreq(512, sharp.GetSpacing()[1])[:, None], fft.rfftfreq(512, sharp.GetSpacing()[0]))
    knots = np.arange(0, 0.91, 0.05)
    bands = [fft.irfft2(spectra * np.interp(radius, knots, row).astype(np.float32))[mask] for row in np.eye(len(knots))]
    gains = np.linalg.lstsq(np.transpose(bands[1:]), sitk.GetArrayViewFromImage(soft)[mask] - bands[0], rcond=1e-4)[0]
    return KernelFilter.gaussian(sigma_mm), KernelFilter(
        "radial", sigma_mm, np.interp(FILTER_FREQUENCIES, knots, [1, *gains])
    )


def real_pairs(args: Namespace) -> None:
    data = args.data
    rows = []
    for name in PAIRS:
        sharp, soft = (sitk.ReadImage(data / f"pairs/{name}/{kind}.nii.gz") for kind in ("sharp", "soft"))
        mask, a, b = body(soft), halves(sharp), halves(soft)
        masks = np.split(mask, [len(mask) // 2])
        before = rmse(a, b, masks)
        down, gaussian = (
            rmse([nnunet_fbp.adapt(a[i], b[1 - i], gaussian=g) for i in (0, 1)], b, masks) for g in (False, True)
        )
        up = rmse([nnunet_fbp.adapt(b[i], a[1 - i]) for i in (0, 1)], a, masks)
        best = [rmse([filter_scan(sharp, found)], [soft], [mask]) for found in best_filters(sharp, soft, mask)]
        sigmas = ", ".join(f"{nnunet_fbp.compare(a[i], b[1 - i]).sigma_mm:.2f}" for i in (0, 1))
        ratios = f"{1 - down / before:.0%}", f"{down / best[0]:.2f}"
        rows.append([name, before, down, *ratios, sigmas, gaussian, *best, up, f"{1 - up / before:.0%}"])
    header = ["Pair", "Unadapted", "Adapted", "Removed", "Over best Gaussian", "σ (mm)", "`--filter gaussian`"]
    table([*header, "Best Gaussian", "Best radial", "Soft to sharp", "Removed"], rows, 1)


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
        rows.append([name, fit.fitted.sigma_mm, fit.tolerance_mm, fit.sigma_mm, changed])
    table(["One kernel", "Fitted σ (mm)", "Tolerance", "Applied σ", "Change (HU RMSE)"], rows, 2)


def scanners(args: Namespace) -> None:
    data = args.data
    profiles = {path.name.split(".")[0]: nnunet_fbp.profile(path) for path in sorted(data.glob("scanners/*"))}
    table(["Scanner", "Profile"], [[name, profile.describe()[0]] for name, profile in profiles.items()])
    sharp, soft = ([name for name in profiles if name.endswith(kernels)] for kernels in (SHARP, SOFT))
    rows = [[b, *(nnunet_fbp.compare(profiles[a], profiles[b]).sigma_mm for a in sharp)] for b in soft]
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
        in_view, apart = np.isfinite(organ_dice(truth, truth)), []
        for way, predictor in predictors.items():
            sharp, soft = map(predictor.predict, scans)
            agreement = np.nanmean(np.array(organ_dice(sharp, soft))[in_view])
            apart.append(1 - agreement)
            scores = [np.nanmean(organ_dice(found, truth)) for found in (sharp, soft)]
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
    run_parts(parser(__doc__), real_pairs, same_kernel, scanners, study_model)
