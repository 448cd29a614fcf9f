"""What fewer tiles cost a network that normalises each tile, on patients that it was not trained on."""

from collections import defaultdict

import numpy as np
from common import SLIVER_ML, labelled, model_path, organ_dice, parser, table, torso_folds, volumes_ml

from nnunet_fbp import Predictor

WAYS = {
    "nnU-Net's tiles, all": {"crop": False, "step_size": 0.5},
    "nnU-Net's tiles, cropped": {"step_size": 0.5},
    "0.625": {"step_size": 0.625},
    "0.75": {"step_size": 0.75},
    "0.9": {"step_size": 0.9},
}


def main(args) -> None:
    predictors = {way: Predictor(model_path(args, args.model), **options) for way, options in WAYS.items()}
    groups = {
        "fine": [args.data / f"pairs/ge/{kind}.nii.gz" for kind in ("sharp", "soft")],
        "torsos": [case / "ct.nii.gz" for case in torso_folds(args.data)[0]],
    }
    for group, paths in groups.items():
        results = defaultdict(list)
        for scan, truth in map(labelled, paths):
            found, in_view = {way: own.run(scan) for way, own in predictors.items()}, volumes_ml(truth) > SLIVER_ML
            for way, result in found.items():
                others = truth, next(iter(found.values())).labels
                dices = [np.nanmean(np.array(organ_dice(result.labels, other))[in_view]) for other in others]
                results[way].append([*dices, result.record["tiles"]["computed"]])
        first, rows = np.array(next(iter(results.values())))[:, 0], []
        for way, own in results.items():
            dices, agreement, tiles = np.transpose(own)
            change = dices - first
            error = change.std(ddof=1) / len(change) ** 0.5
            rows.append([way, int(tiles.sum()), dices.mean(), change.mean(), error, change.min(), agreement.mean()])
        table([f"{len(paths)} {group}", "Tiles", "Dice", "Change", "Its error", "Worst", "With the first"], rows, 4)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--model", choices=("instance_norm", "stock"), default="instance_norm")
    main(arguments.parse_args())
