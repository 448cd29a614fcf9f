"""Figures 5 and 6 of Huang et al., the patch size and the amount of air, and what the atlas and the crop add."""

import re
from argparse import Namespace

import numpy as np
from common import run_parts, table
from experiment import Experiment, experiment_parser, mean_dice, means, pooled

from nnunet_fbp.scans.finding import find_cases


def patch(args: Namespace) -> None:
    """As in the paper, nothing is adapted, and each size gets the same steps and batch."""
    experiment = Experiment.of(args)
    results = {f"{size}³": [experiment.scored(experiment.trained("none", 0, patch_size=size))] for size in args.patches}
    dice = means(pooled(results))
    table(["Patch", *next(iter(dice.values()))], [[size, *organs.values()] for size, organs in dice.items()])


def air(args: Namespace) -> None:
    """Each target scan is fitted alone to one source scan, from a limited amount of air in both."""
    experiment = Experiment.of(args)
    run, reference = experiment.trained("none", 0), find_cases(experiment.source.sample)[0]
    rows = [["not adapted", "-", "-", mean_dice(experiment.scored(run))]]
    for side in args.air_sides:
        folder, sigmas = experiment.workspace.folder / f"{experiment.target.folder.name} air {side}", []
        for case in find_cases(experiment.target.test[0]):
            line = folder.with_name(f"{folder.name} fits") / f"{case.name}.txt"
            if not line.exists():
                flags = "--reference", reference.sources[0], "--air-voxels", side**3, "-o", folder / case.file_name
                text = experiment.workspace.run("nnunet-fbp", "adapt", case.sources[0], *flags)
                line.parent.mkdir(exist_ok=True)
                line.write_text(text)
            found = re.search(r"σ = (\S+) mm", line.read_text())
            sigmas.append(float(found[1]) if found else 0)
        rows.append([f"{side}³", np.mean(sigmas), np.std(sigmas), mean_dice(experiment.scored(run, scans=folder))])
    table(["Air", "Mean σ (mm)", "Its spread", "Mean Dice"], rows)


def anatomy(args: Namespace) -> None:
    experiment = Experiment.of(args)
    run = experiment.trained("fbp" if experiment.source_is_sharper else "none", 0)
    ways = {"neither": ("--no-prior", "--no-crop"), "crop": ("--no-prior",), "atlas": ("--no-crop",), "both": ()}
    evaluation = pooled({way: [experiment.scored(run, "--adapt", *flags)] for way, flags in ways.items()})
    p = {
        t["method"]: t["p"]
        for t in evaluation.tests
        if (t["minus"], t["organ"], t["metric"]) == ("neither", "all", "dice")
    }
    columns = [means(evaluation, metric) for metric in ("dice", "surface_dice", "hd95_mm")]
    rows = [[way, *(column[way]["all"] for column in columns), f"{p[way]:.2g}" if way in p else "-"] for way in ways]
    table(["With", "Dice", "Surface Dice", "HD95 (mm)", "p of Dice against neither"], rows)


if __name__ == "__main__":
    arguments = experiment_parser(__doc__)
    arguments.add_argument("--patches", type=int, nargs="+", default=[16, 32, 48, 64, 128])
    arguments.add_argument("--air-sides", type=int, nargs="+", default=[5, 10, 30, 50, 80, 100])
    run_parts(arguments, anatomy, air, patch)
