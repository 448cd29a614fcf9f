"""Running a preprocessor that a model's plans name, in place of our own preprocessing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import SimpleITK as sitk

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.floats import Floats
from nnunet_fbp.model.configuration import Configuration, inherited
from nnunet_fbp.model.folder import Model
from nnunet_fbp.preprocessing.geometry import Geometry
from nnunet_fbp.preprocessing.inputs import previous_stage_masks
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.volumes import write_volume

_WAIVER = "If it changes nothing in prediction, give --default-preprocessing."


def with_custom_preprocessor(configuration: Configuration, model: Model) -> Configuration:
    """Return a configuration that runs its plans' own preprocessor, if they have one. It must be installed."""
    if (manager := model.plans.get("label_manager", "LabelManager")) != "LabelManager":
        raise FBPError(f"The plans name the label manager {manager}, which cannot be run. {_WAIVER}")
    values = inherited(model.plans["configurations"], model.folds[0].configuration_name)
    if (name := values.get("preprocessor_name")) in (None, "DefaultPreprocessor", "FBPPreprocessor"):
        return configuration
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    plans = PlansManager(model.plans)
    chosen = plans.get_configuration(model.folds[0].configuration_name)
    if chosen.preprocessor_class is None:
        raise FBPError(f"The plans name the preprocessor {name}, which is not installed in nnU-Net. {_WAIVER}")
    return replace(configuration, custom_preprocessor=partial(_preprocess, plans, chosen, model.dataset))


def _preprocess(
    plans: Any,
    chosen: Any,
    dataset: dict[str, Any],
    channels: Sequence[sitk.Image],
    configuration: Configuration,
    previous: sitk.Image | None,
) -> tuple[Floats, Geometry]:
    """Hand the scan over in files, as nnU-Net's own prediction does."""
    grid = Grid.of(channels[0])
    with TemporaryDirectory() as folder:
        paths = [Path(folder, f"case_{number:04}{dataset['file_ending']}") for number in range(len(channels))]
        for channel, path in zip(channels, paths, strict=True):
            write_volume(sitk.DICOMOrient(channel, configuration.orientation or grid.orientation), path)
        preprocessor = chosen.preprocessor_class(verbose=False)
        data, _, properties = preprocessor.run_case(list(map(str, paths)), None, plans, chosen, dataset)
    crop = tuple(slice(*map(int, side)) for side in properties["bbox_used_for_cropping"])
    geometry = Geometry.on(grid, configuration, crop, data.shape[1:])
    masks = [] if previous is None else previous_stage_masks(previous, geometry, configuration)
    return np.array([*np.asarray(data), *masks], np.float32), geometry
