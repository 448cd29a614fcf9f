"""Tables 1 to 5 of Huang et al.: each way of adapting, per organ and with p-values.

Tables 3 and 4 take --network vnet, and table 5 the two datasets the other way round.
"""

from pathlib import Path

import numpy as np
from common import table
from experiment import Experiment, Site, experiment_parser, mean_dice, means, pooled

from nnunet_fbp._support.files import Json
from nnunet_fbp.adaptation.steps import filter_scan
from nnunet_fbp.kernel.filtering import KernelFilter
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.volumes import write_volume

NONE, FBP, MATCHED, MATCHED_ADAPTED = "no adaptation", "FBP", "own site", "own site, `--adapt`"


def blurred(experiment: Experiment, sigma_mm: float) -> Path:
    folder = experiment.workspace.folder / f"{experiment.target.folder.name} blurred by {sigma_mm:g}"
    for case in find_cases(experiment.target.test[0]):
        if not (folder / case.file_name).exists():
            write_volume(filter_scan(case.read()[0].image, KernelFilter.gaussian(sigma_mm)), folder / case.file_name)
    return folder


def one_seed(
    experiment: Experiment, seed: int, own: Site | None, network: str, blur_mm: float
) -> dict[str, list[Json]]:
    """Score every method. Both FBP and the fixed blur smooth whichever site is the sharper."""

    def trained(adaptation: str, **changes: object):
        return experiment.trained(adaptation, seed, network=network, **changes)

    plain, score = trained("none"), experiment.scored
    results = {NONE: score(plain), "histogram matching": score(trained("histogram"))}
    results["kernel augmentation"] = score(trained("augment"))
    results["kernel augmentation, `--adapt`"] = score(trained("augment"), "--adapt")
    if experiment.source_is_sharper:
        results["fixed blur"] = score(trained("blur", blur_sigma_mm=blur_mm))
        results["FBP without retraining"] = score(plain, "--adapt")
        results[FBP] = score(trained("fbp"), "--adapt")
    else:
        results["fixed blur"] = score(plain, scans=blurred(experiment, blur_mm))
        results[FBP] = score(plain, "--adapt")
    if own:
        results |= {MATCHED: score(plain, site=own), MATCHED_ADAPTED: score(plain, "--adapt", site=own)}
    return results


def report(results: dict[str, list[list[Json]]]) -> None:
    evaluation = pooled(results)
    dice, others = means(evaluation), [means(evaluation, metric) for metric in ("jaccard", "sensitivity")]
    organs = list(dice[FBP])
    rows = []
    for method, seeds in results.items():
        by_seed = [mean_dice(rows) for rows in seeds]
        spread = f"{min(by_seed):.3f} to {max(by_seed):.3f}" if seeds[1:] else "-"
        rows.append([method, *(dice[method][organ] for organ in organs), spread, *(o[method]["all"] for o in others)])
    table(["Dice", *organs, "Over seeds", "Jaccard", "Sensitivity"], rows)

    tests = {(t["minus"], t["method"], t["organ"]): t for t in evaluation.tests if t["metric"] == "dice"}
    baselines = list(results)[: list(results).index(FBP)]
    rows = [
        [name, *(f"{tests[name, FBP, organ]['mean']:+.3f} ({tests[name, FBP, organ]['p']:.2g})" for organ in organs)]
        for name in baselines
    ]
    table(["FBP's lead (p)", *organs], rows)
    if MATCHED in results:
        loss, gain = (dice[method]["all"] - dice[NONE]["all"] for method in (MATCHED, FBP))
        paired = tests[NONE, MATCHED, "all"]
        interval = "" if np.isnan(paired["low"]) else f" (95% interval {paired['low']:.4f} to {paired['high']:.4f})"
        print(f"Lost between the sites: {loss:.4f}{interval}. FBP wins back {gain:.4f}, or {gain / loss:.0%}.")
        print(f"--adapt at the own site: {dice[MATCHED_ADAPTED]['all'] - dice[MATCHED]['all']:+.4f}.\n")


def main() -> None:
    arguments = experiment_parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--network", choices=("unet", "vnet"), default="unet")
    arguments.add_argument("--blur-mm", type=float, default=0.7, help="σ of the fixed blur (default: %(default)s)")
    arguments.add_argument("--own-site", type=Path, help="a dataset with the source's kernel (default: its labelsTs)")
    args = arguments.parse_args()
    experiment = Experiment.of(args)
    own = Site(args.own_site.resolve()) if args.own_site else None
    own = own or (experiment.source if (experiment.source.folder / "labelsTs").is_dir() else None)
    seeds = [one_seed(experiment, seed, own, args.network, args.blur_mm) for seed in range(args.seeds)]
    report({method: [results[method] for results in seeds] for method in seeds[0]})


if __name__ == "__main__":
    main()
