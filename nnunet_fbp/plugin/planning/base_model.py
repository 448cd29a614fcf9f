"""Planning from a model that is to be fine-tuned: what it passes on, and its labels for organs that a dataset lacks."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_fbp._support.batch import progress
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.model.dataset import Dataset
from nnunet_fbp.model.folder import Model
from nnunet_fbp.model.labels import Labels, same_name
from nnunet_fbp.model.plans import FineTuning
from nnunet_fbp.predict.predictor import Predictor
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.volumes import write_volume


def fine_tuning(base: Model, dataset: Dataset, *, keep_base_labels: bool) -> FineTuning:
    """Match a dataset's labels to the base's by name, whatever their values."""
    theirs, own, added = base.configuration.labels, dataset.labels, {}
    if keep_base_labels:
        if theirs.has_regions or own.has_regions or "ignore" in dataset.description["labels"]:
            raise FBPError('"keep_base_labels" works with plain labels, but not with regions or an ignore label.')
        others = [name for name in theirs.by_name if not same_name(name, own.names)]
        added = dict(zip(others, (value for value in count(1) if value not in own.values), strict=False))
        own = Labels.from_dataset(dataset.with_labels(added).description)
    matches = [same_name(name, theirs.names) if own.has_regions == theirs.has_regions else None for name in own.names]
    heads = [theirs.names.index(name) if name else None for name in matches]
    return FineTuning(same_labels=own == theirs, heads=tuple(heads), added_labels=added)


def joined_profile(seen: Profile, base: Profile | None) -> Profile:
    """Return the kernels of the new scans, and after them those that the base has learnt."""
    own = {group.kernel for group in seen.groups}
    earlier = tuple(group for group in (base.groups if base else ()) if group.kernel not in own)
    return seen.model_copy(update={"groups": seen.groups + earlier})


def complete_labels(dataset: Dataset, base: Model, added: Mapping[str, int], folder: Path) -> Dataset:
    """Write each case's labels into a folder, with the base's prediction of the `added` ones in their background."""
    predictor = Predictor(base.folder, folds=[base.folds[0].name], organs=list(added))
    values, listed = base.configuration.labels.by_name, {}
    table = np.zeros(max(values.values()) + 1, np.uint16)
    table[[values[name] for name in added]] = list(added.values())
    for case in progress(dataset.cases, "Labelling the base's other organs"):
        channels, labels = dataset.read(case)
        given, found = sitk.GetArrayViewFromImage(labels), sitk.GetArrayFromImage(predictor.predict(channels))
        path = folder / f"{case.name}{dataset.description['file_ending']}"
        write_volume(Grid.of(labels).image(np.where(given > 0, given, table[found]).astype(np.uint16)), path)
        listed[case.name] = {"images": [str(own.absolute()) for own in case.paths], "label": str(path.absolute())}
    extended = dataset.with_labels(added)
    return replace(extended, description=extended.description | {"dataset": listed})
