"""What fine-tuning on three scans gains, when they have two of the base's labels under other values.

The scans are of patients whom the base has not seen, and the scores are on other such patients. The site is simulated
from the real torsos: `as scanned` leaves them alone, and `no contrast` takes the contrast agent out of their organs.
"""

from argparse import Namespace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from common import LABELS, labelled, model_path, organ_dice, parser, table, torso_folds
from training import prepared, trained

from nnunet_fbp import Predictor
from nnunet_fbp.simulation.sites import Labelled

OWN = {"Spleen": 1, "Liver": 2}
TO_OWN = {LABELS[name.lower()]: value for name, value in OWN.items()}
SCANS = 3


def case_of(folder: Path, site: str) -> Labelled:
    scan, truth = labelled(folder / "ct.nii.gz")
    if site == "no contrast":
        hu = sitk.Cast(scan, sitk.sitkFloat32)
        scan = sitk.Cast(hu - 0.9 * (sitk.Clamp(hu, lowerBound=40, upperBound=220) - 40), sitk.sitkInt16)
    return scan, truth


def scores(predictor: Predictor, cases: list[Labelled], values: dict[int, int]) -> list[float]:
    dices = [organ_dice(sitk.ChangeLabel(predictor.predict(scan), values), truth) for scan, truth in cases]
    return [np.mean(dices, 0)[value - 1] for value in TO_OWN]


def rows_of(args: Namespace, site: str) -> list[list[object]]:
    cases, base = [case_of(folder, site) for folder in torso_folds(args.data)[0]], model_path(args, args.base)
    relabelled = dict.fromkeys(LABELS.values(), 0) | TO_OWN
    own = {f"case{n}": (scan, sitk.ChangeLabel(truth, relabelled)) for n, (scan, truth) in enumerate(cases[:SCANS])}
    options = {"base_model": str(base if base == "starter" else base.resolve()), "augmentation": "standard"}
    workspace = prepared(args.work / f"finetuning_{args.base}_{site.replace(' ', '_')}", lambda: own, options, OWN)
    rows = [[site, "base", *scores(Predictor(base), cases[SCANS:], {})]]
    for steps in args.steps:
        model = trained(workspace, f"Steps{steps}", {"epochs": 1, "steps_per_epoch": steps}, atlas=True)
        rows.append([site, steps, *scores(Predictor(model), cases[SCANS:], {b: a for a, b in TO_OWN.items()})])
    return rows


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--base", default="starter")
    arguments.add_argument("--steps", type=int, nargs="+", default=[1, 100])
    arguments.add_argument("--site", choices=("as scanned", "no contrast"), default="no contrast")
    given = arguments.parse_args()
    table(["Site", "Steps", *OWN], rows_of(given, given.site))
