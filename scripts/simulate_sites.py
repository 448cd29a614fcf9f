"""Write the datasets of the experiments: real anatomy rescanned at a sharp and a soft site, and the real kernel pairs.

Both simulated sites scan the same patients, one scan of each, with independent noise. None to test is trained on.
"""

import json
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from common import LABELS, PAIRS, labelled, parser, refined, respaced, table, torso_folds
from scipy import ndimage

from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.simulation.scanner import Protocol, project, reconstruct
from nnunet_fbp.simulation.sites import Labelled
from nnunet_fbp.workflows.workspace import Workspace

SITES = {
    "Dataset011_Sharp": Protocol("edge-enhancing", 7e5),
    "Dataset012_Soft": Protocol("hamming", 9e5, cutoff_per_mm=0.5),
}
SPACING_MM, SIZE, SLICES = (1.3, 1.3, 6.0), 304, 50
TRAINING_PATIENTS = 20
ROLL_DEGREES = 8


def anatomy(path: Path) -> Labelled:
    """Return the slices around the upper abdomen, where all eight organs are, on the scanner's grid."""
    scan, truth = labelled(path)
    is_coarse = scan.GetSpacing()[0] > 4
    scan = refined(scan, SPACING_MM) if is_coarse else respaced(scan, SPACING_MM, sitk.sitkLinear)
    truth = respaced(truth, SPACING_MM, sitk.sitkLabelLinear)
    middle = int(ndimage.center_of_mass(sitk.GetArrayViewFromImage(truth) == LABELS["liver"])[0])
    first = max(0, min(middle - SLICES // 2, scan.GetDepth() - SLICES))
    corner = [(n - SIZE) // 2 for n in scan.GetSize()[:2]] + [first]
    grid = sitk.Image([SIZE, SIZE, min(SLICES, scan.GetDepth())], sitk.sitkUInt8)
    grid.SetSpacing(SPACING_MM)
    grid.SetDirection(scan.GetDirection())
    grid.SetOrigin(scan.TransformIndexToPhysicalPoint(corner))
    # Upsampled anatomy ripples along its rows, which would mark the scan as resampled. So it is turned.
    centre = grid.TransformContinuousIndexToPhysicalPoint([SIZE / 2, SIZE / 2, 0])
    roll = sitk.Euler3DTransform(centre, 0, 0, np.radians(ROLL_DEGREES))
    return sitk.Resample(scan, grid, roll, sitk.sitkLinear, -1000), sitk.Resample(
        truth, grid, roll, sitk.sitkNearestNeighbor
    )


def liver_noise_hu(scan: sitk.Image, truth: sitk.Image) -> float:
    hu = sitk.GetArrayFromImage(scan).astype(np.float32)
    window = (1, *[round(10 / scan.GetSpacing()[0])] * 2)
    inside = ndimage.minimum_filter(sitk.GetArrayViewFromImage(truth) == LABELS["liver"], window)
    return 1.48 * float(np.median(np.abs(hu - ndimage.uniform_filter(hu, window))[inside]))


def main() -> None:
    args = parser(__doc__).parse_args()
    patients = json.loads((args.data / "torso/patients.json").read_text())
    held_out, *others = ({patients[case.name]: case for case in fold}.values() for fold in torso_folds(args.data))
    test = [*held_out, args.data / "abdomen", args.data / "example"]
    training = [case for fold in others for case in fold][:TRAINING_PATIENTS]
    datasets = {name: {} for name in SITES}
    for number, case in enumerate(training + test):
        scan, truth = anatomy(case / "ct.nii.gz")
        sinograms = project(sitk.GetArrayFromImage(scan).astype(np.float32), SPACING_MM[0])
        for site, (name, protocol) in enumerate(SITES.items()):
            datasets[name][case.name] = Grid.of(scan).image(reconstruct(sinograms, protocol, 2 * number + site)), truth
    for name, kind in (("Dataset013_RealSharp", "sharp"), ("Dataset014_RealSoft", "soft")):
        datasets[name] = {pair: labelled(args.data / f"pairs/{pair}/{kind}.nii.gz") for pair in PAIRS}

    rows, training_names = [], {case.name for case in training}
    for name, cases in datasets.items():
        parts = [{key: case for key, case in cases.items() if (key in training_names) == wanted} for wanted in (1, 0)]
        Workspace(args.work / "sites").write_dataset(name, parts[0], LABELS, {}, test=parts[1])
        rows.append(
            [name, *map(len, parts), *np.percentile([liver_noise_hu(*c) for c in cases.values()], [0, 50, 100])]
        )
    table(["Site", "Training", "Test", "Least noise in the liver (HU)", "Median", "Most"], rows, 0)


if __name__ == "__main__":
    main()
