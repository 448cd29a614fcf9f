"""Print a trainer's mean seconds for a step on FBPPlanner's data and network, with its loading and augmentation."""

import os
import sys
import time

import torch
from nnunetv2.run.run_training import get_trainer_from_args

WARM_UP, STEPS = 2, 10

if __name__ == "__main__":
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    trainer = get_trainer_from_args("1", "3d_fullres", 0, sys.argv[1], "FBPPlans", device=torch.device("cpu"))
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    ends = []
    for _ in range(WARM_UP + STEPS):
        trainer.train_step(next(trainer.dataloader_train))
        ends.append(time.perf_counter())
    print((ends[-1] - ends[WARM_UP - 1]) / STEPS)
