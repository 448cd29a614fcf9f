"""FBPFingerprintExtractor: nnU-Net's fingerprint, from the same reading of each scan that FBPPlanner needs."""

from dataclasses import replace
from math import prod

import numpy as np
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.utilities.dataset_name_id_conversion import maybe_convert_to_dataset_name

from nnunet_fbp._support.files import Json, read_json, write_json
from nnunet_fbp.model.configuration import REORIENTING_READERS
from nnunet_fbp.model.dataset import Dataset
from nnunet_fbp.plugin import workspace
from nnunet_fbp.plugin.planning.measuring import fingerprint_cases, intensities

_READERS = dict.fromkeys(("None", "SimpleITKIO", "NibabelIO")) | REORIENTING_READERS


class FBPFingerprintExtractor:
    """Any planner can use its file. What is not CT, or has a reader of its own, is left to nnU-Net."""

    def __init__(self, dataset_name_or_id: str | int, num_processes: int = 8, verbose: bool = False) -> None:
        self.show_progress_bar = True
        self._name, self._workers = maybe_convert_to_dataset_name(dataset_name_or_id), num_processes

    def run(self, overwrite_existing: bool = False) -> Json:
        """Write dataset_fingerprint.json, unless one is to be kept."""
        path = workspace.preprocessed_folder(self._name) / "dataset_fingerprint.json"
        if path.exists() and not overwrite_existing:
            return read_json(path)
        dataset = Dataset.named(self._name)
        reader = dataset.description.get("overwrite_image_reader_writer", "None")
        if not dataset.ct_channels or reader not in _READERS:
            return dict(DatasetFingerprintExtractor(self._name, self._workers).run(overwrite_existing))
        scans = fingerprint_cases(dataset, self._workers, shown=self.show_progress_bar).values()
        cropped = (replace(scan.grid, shape_zyx=scan.cropped_zyx) for scan in scans)
        spacings, shapes = zip(*(grid.turned(_READERS[reader] or grid.orientation) for grid in cropped), strict=True)
        channels = zip(*(scan.samples for scan in scans), strict=True)
        fingerprint = {
            "foreground_intensity_properties_per_channel": {str(i): intensities(c) for i, c in enumerate(channels)},
            "median_relative_size_after_cropping": float(
                np.median([prod(scan.cropped_zyx) / prod(scan.grid.shape_zyx) for scan in scans])
            ),
            "shapes_after_crop": list(shapes),
            "spacings": list(spacings),
        }
        write_json(fingerprint, path)
        return fingerprint
