"""A raw dataset that is planned and trained in this process."""

import json

import torch
from nnunetv2.experiment_planning.plan_and_preprocess_api import plan_experiments, preprocess
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2


class Site:
    def __init__(self, folder):
        self.raw, self.preprocessed = (folder / root / "Dataset001_Test" for root in ("raw", "preprocessed"))

    def describe(self, **changes):
        content = json.loads((self.raw / "dataset.json").read_text())
        (self.raw / "dataset.json").write_text(json.dumps(content | changes))

    def plan(self, name=None, planner="FBPPlanner", *, prepare=False, **options):
        self.describe(fbp=options if "base_model" in options else {"patch_size": 16, "features": 2} | options)
        name = plan_experiments([1], planner, overwrite_plans_name=name)
        if prepare:
            preprocess([1], name, ["3d_fullres"], [1])
        return json.loads((self.preprocessed / f"{name}.json").read_text())

    def case(self, plans, name):
        folder = self.preprocessed / plans["configurations"]["3d_fullres"]["data_identifier"]
        data, labels, _, _ = nnUNetDatasetBlosc2(str(folder)).load_case(name)
        statistics = plans["foreground_intensity_properties_per_channel"]["0"]
        return data[0] * statistics["std"] + statistics["mean"], labels[:]


def trainer(plans="nnUNetPlans", name="FBPTrainer"):
    return get_trainer_from_args("1", "3d_fullres", 0, name, plans, device=torch.device("cpu"))
