"""Planning and training the only dataset under nnU-Net's roots, in a process of its own. `distill` runs this."""

import sys
import time

from nnunet_fbp.plugin import discovery

_AROUND_EPOCHS_S = 8  # to build the network and the atlas


def plan_and_train(device: str, started: float) -> None:
    """Train fold 0, or go on with it. The time since `started` is taken off the schedule's minutes."""
    import torch
    from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints, plan_experiments, preprocess
    from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

    from nnunet_fbp._support.cores import cpu_count
    from nnunet_fbp._support.files import read_json, write_json
    from nnunet_fbp.model.dataset import Dataset
    from nnunet_fbp.plugin import workspace

    dataset = Dataset.named("1")
    folder = workspace.preprocessed_folder(dataset.folder.name)
    if not (split := folder / "splits_final.json").exists():
        extract_fingerprints([1], "FBPFingerprintExtractor", cpu_count())
        preprocess([1], plan_experiments([1], "FBPPlanner"), ["3d_fullres"], [cpu_count()])
        plans, names = read_json(folder / f"{workspace.PLANS_NAME}.json"), [case.name for case in dataset.cases]
        schedule, spent = plans["fbp"]["schedule"], (time.time() - started + _AROUND_EPOCHS_S) / 60
        schedule["minutes"] = max(schedule["minutes"] - spent, schedule["minutes"] / 2)
        workspace.save_plans(plans)
        write_json([{"train": names, "val": names[:1]}], split)
    trainer = get_trainer_from_args(
        "1", "3d_fullres", 0, "FBPTrainer", workspace.PLANS_NAME, True, torch.device(device)
    )
    maybe_load_checkpoint(trainer, True, False)
    torch.backends.cudnn.benchmark = True
    trainer.run_training()


if __name__ == "__main__":
    discovery.install()
    plan_and_train(sys.argv[1], time.time())
