"""FBPPreprocessor: adapts training scans on their own grid, then prepares them as prediction does."""

import shutil
from functools import partial
from pathlib import Path

import blosc2
import numpy as np
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.utilities.dataset_name_id_conversion import maybe_convert_to_dataset_name
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_fbp.batch import progress
from nnunet_fbp.datasets import Dataset
from nnunet_fbp.files import read_json
from nnunet_fbp.plugin import workspace
from nnunet_fbp.plugin.treatment import Treatment
from nnunet_fbp.predict.configuration import Configuration
from nnunet_fbp.predict.frame import Frame
from nnunet_fbp.predict.inputs import network_input, network_labels
from nnunet_fbp.predict.stock_files import stock_properties
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.coarse import coarse_copy
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.threads import thread_imap

_LOCATIONS = 2000  # for each class; the loader reads them anew for every patch


class FBPPreprocessor(DefaultPreprocessor):
    """Changes only `run`, which training data pass through. A scan to be predicted is never blurred here."""

    def run(
        self,
        dataset_name_or_id: int | str,
        configuration_name: str,
        plans_identifier: str,
        num_processes: int,
    ) -> None:
        """Preprocess every training case."""
        name = maybe_convert_to_dataset_name(dataset_name_or_id)
        dataset, plans = (
            Dataset.open(name),
            read_json(workspace.preprocessed_folder(name) / f"{plans_identifier}.json"),
        )
        manager = PlansManager(plans)
        values = manager.get_configuration(configuration_name).configuration
        folder = workspace.preprocessed_folder(name) / values["data_identifier"]
        for path in (workspace.survey_folder(folder), folder):
            if path.exists():
                shutil.rmtree(path)
            path.mkdir()
        labels = manager.get_label_manager(dataset.description)
        classes = labels.foreground_regions if labels.has_regions else labels.foreground_labels
        work = partial(
            self._save_case,
            dataset,
            Configuration.from_plans(plans, configuration_name, dataset.description),
            Treatment.model_validate(plans["fbp"]["adaptation"]),
            classes + [[-1, *labels.all_labels]] * labels.has_ignore_label,
            folder,
        )
        done = thread_imap(work, dataset.cases, num_processes)
        list(progress(done, "Preprocessing", len(dataset.cases), shown=self.show_progress_bar))
        workspace.mark_preprocessed(folder, workspace.data_digest(plans, values))

    def _save_case(
        self,
        dataset: Dataset,
        configuration: Configuration,
        treatment: Treatment,
        classes: list[object],
        folder: Path,
        case: Case,
    ) -> None:
        channels, labels = dataset.read(case)
        scan = channels[configuration.ct_channels[0]]
        # The atlas and the validation need HU, and a cluster often holds no raw scans.
        write_volume(coarse_copy(scan), workspace.survey_file(folder, case.name))
        for number in configuration.ct_channels:
            channels[number] = treatment.apply(channels[number])
        frame = Frame.of(channels, configuration)
        data = network_input(channels, frame, configuration)
        target = network_labels(labels, frame).astype(np.int16)[None]
        properties = stock_properties(frame, configuration)
        properties["class_locations"] = self._sample_foreground_locations(
            target, classes, min_num_samples=_LOCATIONS, min_percent_coverage=0
        )
        blocks, chunks = comp_blosc2_params(data.shape, configuration.patch_size, data.itemsize)
        shuffle = [blosc2.Filter.SHUFFLE]
        nnUNetDatasetBlosc2.save_case(
            data,
            target,
            properties,
            str(folder / case.name),
            chunks,
            blocks,
            clevel=5,
            codec=blosc2.Codec.LZ4,
            filters=shuffle,
            filters_seg=shuffle,
        )
