"""The plugin's files in nnUNet_preprocessed and nnUNet_results, and the checks that they belong together."""

from pathlib import Path

from nnunetv2.paths import nnUNet_preprocessed

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, digest, read_json, write_json

PLANS_NAME = "FBPPlans"
STOCK_PLANS_NAME = "nnUNetPlans"
_POINTER = "fbp_pointer"


def preprocessed_folder(dataset_name: str) -> Path:
    """Return a dataset's folder in nnUNet_preprocessed."""
    return Path(nnUNet_preprocessed, dataset_name)


def save_plans(plans: Json) -> Path:
    """Write the plans, and a stand-in for nnUNetPlans.json where there is none.

    nnUNetv2_train opens that file before any trainer exists. The stand-in has no configurations, so
    that a stock trainer cannot take adapted data for its own.
    """
    folder = preprocessed_folder(plans["dataset_name"])
    path, stock = folder / f"{plans['plans_name']}.json", folder / f"{STOCK_PLANS_NAME}.json"
    write_json(plans, path)
    if not stock.exists():
        note = "Lets FBPTrainer start without -p. Any other planner may overwrite this file."
        stand_in = {"dataset_name": plans["dataset_name"], "plans_name": STOCK_PLANS_NAME, "configurations": {}}
        write_json(stand_in | {_POINTER: note}, stock)
    return path


def check_plans_name(dataset_name: str, plans_name: str) -> None:
    """Refuse a name under which another planner keeps, or will keep, its plans and data."""
    path = preprocessed_folder(dataset_name) / f"{plans_name}.json"
    if plans_name == STOCK_PLANS_NAME or (path.exists() and "fbp" not in read_json(path)):
        raise FBPError(f"The name {plans_name} belongs to another planner. Give another -overwrite_plans_name.")


def plans_for_training(given: Json) -> Json:
    """Return FBPPlanner's plans, under the name that training was started with.

    That name is part of the results folder's, where prediction will look for it.
    """
    if "fbp" in given:
        return given
    path = preprocessed_folder(given["dataset_name"]) / f"{PLANS_NAME}.json"
    if given["plans_name"] != STOCK_PLANS_NAME:
        raise FBPError(f"{given['plans_name']} was not made by FBPPlanner. Leave -p out, or name plans that were.")
    if not path.exists():
        raise FBPError(
            f"FBPTrainer needs {path}. Run nnUNetv2_plan_and_preprocess -d ID -pl FBPPlanner, "
            "or give -p if you named the plans yourself."
        )
    return read_json(path) | {key: given[key] for key in ("plans_name", "continue_training")}


def note_base_model(plans: Json, checkpoint: Path) -> None:
    """Keep the place of a base model beside the plans, and out of them, as they travel to other people."""
    write_json({"version": 1, "checkpoint": str(checkpoint.absolute())}, _base_file(plans))


def base_checkpoint(plans: Json) -> Path | None:
    """Return what `note_base_model` kept, if the file is still there."""
    path = Path(read_json(note)["checkpoint"]) if (note := _base_file(plans)).exists() else None
    return path if path and path.is_file() else None


def _base_file(plans: Json) -> Path:
    return completed_folder(plans).with_name(f"{_data_name(plans)}_base_model.json")


def completed_folder(plans: Json) -> Path:
    """Return the folder of the label maps to which a base model has added its other organs."""
    return preprocessed_folder(plans["dataset_name"]) / f"{_data_name(plans)}_labels"


def _data_name(plans: Json) -> str:
    """Unlike the plans' own name, this stays as it was planned."""
    return str(next(iter(plans["configurations"].values()))["data_identifier"])


def survey_folder(data_folder: Path) -> Path:
    """Return the folder for what preprocessing keeps besides nnU-Net's arrays, which tolerate no company."""
    return data_folder.with_name(f"{data_folder.name}_survey")


def survey_file(data_folder: Path, case: str) -> Path:
    """Return the file of a case's coarse copy in HU."""
    return survey_folder(data_folder) / f"{case}.nii.gz"


def data_digest(plans: Json, configuration: Json) -> str:
    """Return a fingerprint of all in the plans that shapes the preprocessed data."""
    statistics = plans["foreground_intensity_properties_per_channel"]
    added = filter(None, [plans["fbp"].get("base_model", {}).get("added_labels")])
    return digest([plans["fbp"]["adaptation"], statistics, configuration["spacing"], *added])


def mark_preprocessed(data_folder: Path, fingerprint: str) -> None:
    """Record that preprocessing ran to its end."""
    write_json({"version": 1, "digest": fingerprint}, survey_folder(data_folder) / "complete.json")


def check_preprocessed(data_folder: Path, fingerprint: str) -> None:
    """Refuse data that are incomplete or were made under other plans."""
    mark = survey_folder(data_folder) / "complete.json"
    if not (data_folder.is_dir() and mark.exists() and read_json(mark)["digest"] == fingerprint):
        raise FBPError(
            f"{data_folder} is missing, incomplete or was made under other plans. "
            "Run nnUNetv2_plan_and_preprocess -d ID -pl FBPPlanner again."
        )


def check_same_plans(model_folder: Path, plans: Json) -> None:
    """Refuse to add to a model trained under other plans. All its folds share one plans.json."""
    stored = model_folder / "plans.json"
    if stored.exists() and any(model_folder.glob("fold_*/checkpoint_*")) and read_json(stored) != plans:
        raise FBPError(
            f"The model in {model_folder} was trained under other plans, and is left as it is. To train a "
            "second model, plan with -overwrite_plans_name NAME and train with -p NAME, or move that folder "
            "away. To continue the first, plan again with its options and target."
        )
