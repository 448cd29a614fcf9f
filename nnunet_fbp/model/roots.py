"""Finding datasets and models under nnU-Net's root folders, without importing nnU-Net."""

import os
from pathlib import Path

from nnunet_fbp._support.errors import FBPError


def dataset_folder(variable: str, dataset: str) -> Path:
    """Return a dataset's folder under one of nnU-Net's roots, from its number or name."""
    if not (root := os.environ.get(variable)):
        raise FBPError(f"Set {variable} to look datasets up, or give a folder.")
    found = sorted(Path(root).glob(f"Dataset{int(dataset):03}_*")) if dataset.isdecimal() else [Path(root, dataset)]
    if len(found) != 1 or not found[0].is_dir():
        raise FBPError(f"{root} must hold exactly one folder for the dataset {dataset}.")
    return found[0]


def names_folder(dataset: Path | str) -> bool:
    """Tell a folder from a dataset's number or name. If there is a dataset 1, a folder called 1 is ./1."""
    if isinstance(dataset, str) and (root := os.environ.get("nnUNet_raw")):  # noqa: SIM112
        if dataset.isdecimal() and any(Path(root).glob(f"Dataset{int(dataset):03}_*")):
            return False
        if Path(dataset).name == dataset and Path(root, dataset).is_dir():
            return Path(dataset, "imagesTr").is_dir()
    return Path(dataset).is_dir()


def results_folder(dataset: str, configuration: str, trainer: str | None, plans: str | None) -> Path:
    """Return the model folder that nnU-Net's flags name. Those left out take its defaults, or the only match."""
    parent = dataset_folder("nnUNet_results", dataset)
    stock = parent / f"{trainer or 'nnUNetTrainer'}__{plans or 'nnUNetPlans'}__{configuration}"
    matches = sorted(parent.glob(f"{trainer or '*'}__{plans or '*'}__{configuration}"))
    if stock in matches or len(matches) == 1:
        return stock if stock in matches else matches[0]
    names = ", ".join(path.name for path in sorted(parent.glob("*__*__*"))) or "none"
    raise FBPError(f"-tr, -p and -c must pick one of the models in {parent}: {names}.")
