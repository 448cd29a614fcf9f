"""Turning one of our models into one that plain nnU-Net runs."""

from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import write_json
from nnunet_fbp.model.checkpoint import VNET, read_checkpoint, write_checkpoint
from nnunet_fbp.model.folder import Model
from nnunet_fbp.scans.outputs import check_new_folder

LOST = (
    "--adapt: filter scans first, with nnunet-fbp adapt --reference kernel_profile.json",
    "the atlas prior, so strays and swapped sides stay: nnunet-fbp atlas apply -m with the original model mends them",
    "the crop and the fast engine",
    "the optimiser's state, so training cannot be continued",
)


def export_model(model: Model, folder: Path) -> None:
    """Write a model folder that names only nnU-Net's own classes."""
    if model.profile is None:
        raise FBPError(f"{model.folder} was not trained by FBPTrainer, and needs no export.")
    if model.configuration.architecture["network_class_name"] == VNET:
        raise FBPError(f"{model.folder} is a V-Net, which plain nnU-Net does not have.")
    check_new_folder(folder)
    plans = deepcopy({key: value for key, value in model.plans.items() if key != "fbp"})
    plans["experiment_planner_used"] = "ExperimentPlanner"
    for configuration in plans["configurations"].values():
        configuration["preprocessor_name"] = "DefaultPreprocessor"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
        partial = Path(scratch, "model")
        write_json(plans, partial / "plans.json")
        write_json(model.dataset, partial / "dataset.json")
        model.profile.save(partial / "kernel_profile.json")
        for fold in model.folds:
            content = {
                "network_weights": read_checkpoint(fold.path)["network_weights"],
                "init_args": {"configuration": fold.configuration_name},
                "trainer_name": "nnUNetTrainer",
                "inference_allowed_mirroring_axes": None,
            }
            write_checkpoint(content, partial / fold.path.parent.name / fold.path.name)
        partial.replace(folder)
