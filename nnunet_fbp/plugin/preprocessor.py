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
from numpy.typing import NDArray

from nnunet_fbp.batch import progress
from nnunet_fbp.datasets import Dataset
from nnunet_fbp.files import read_json
from nnunet_fbp.plugin import workspace
from nnunet_fbp.plugin.census import Facts, take_census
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

Class = int | tuple[int, ...]  # a label, or a region's labels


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
        treatment = Treatment.model_validate(plans["fbp"]["adaptation"])
        census = take_census(dataset, num_processes, shown=self.show_progress_bar)
        work = partial(
            self._save_case,
            dataset,
            Configuration.from_plans(plans, configuration_name, dataset.description),
            treatment,
            census,
            classes + [(-1, *labels.all_labels)] * labels.has_ignore_label,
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
        census: dict[Case, Facts],
        classes: list[Class],
        folder: Path,
        case: Case,
    ) -> None:
        channels, labels = dataset.read(case)
        scan = channels[configuration.ct_channels[0]]
        # The atlas and the validation need HU, and a cluster often holds no raw scans.
        write_volume(coarse_copy(scan), workspace.survey_file(folder, case.name))
        for number, measurement in census[case].kernels.items():
            channels[number] = treatment.apply(channels[number], treatment.filter_for(measurement))
        frame = Frame.of(channels, configuration)
        data = network_input(channels, frame, configuration)
        target = network_labels(labels, frame)
        properties = stock_properties(frame, configuration) | {"class_locations": class_locations(target, classes)}
        blocks, chunks = comp_blosc2_params(data.shape, configuration.patch_size, data.itemsize)
        shuffle = [blosc2.Filter.SHUFFLE]
        nnUNetDatasetBlosc2.save_case(
            data,
            target.astype(np.int8 if target.max() < 128 else np.int16)[None],
            properties,
            str(folder / case.name),
            chunks,
            blocks,
            clevel=5,
            codec=blosc2.Codec.LZ4,
            filters=shuffle,
            filters_seg=shuffle,
        )


def class_locations(labels: NDArray[np.integer], classes: list[Class]) -> dict[Class, NDArray[np.intp]]:
    """Return random voxels of each class as rows of (0, z, y, x), on which nnU-Net's loader centres patches."""
    rng, flat = np.random.default_rng(0), labels.ravel()
    labelled = np.flatnonzero(flat > 0)
    values, result = flat[labelled], {}
    for key in classes:
        members = [value for value in np.atleast_1d(key).tolist() if value >= 0]
        found = np.concatenate([labelled[values == v] if v else np.flatnonzero(flat == 0) for v in members])
        chosen = rng.choice(found, min(len(found), _LOCATIONS), replace=False)
        result[key] = np.column_stack(np.unravel_index(chosen, (1, *labels.shape)))
    return result
