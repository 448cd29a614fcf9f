"""FBPPreprocessor: adapts training scans on their own grid, then prepares them as prediction does."""

import shutil

import blosc2
import numpy as np
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.utilities.dataset_name_id_conversion import maybe_convert_to_dataset_name
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from numpy.typing import NDArray

from nnunet_fbp._support.batch import progress
from nnunet_fbp._support.files import read_json
from nnunet_fbp._support.threads import thread_imap
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.model.dataset import Dataset
from nnunet_fbp.model.plans import PluginPlans
from nnunet_fbp.plugin import workspace
from nnunet_fbp.plugin.planning.measuring import fingerprint_cases
from nnunet_fbp.preprocessing.geometry import Geometry
from nnunet_fbp.preprocessing.inputs import network_input, network_labels
from nnunet_fbp.preprocessing.properties import stock_properties
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.coarse import coarse_copy
from nnunet_fbp.scans.volumes import write_volume

_LOCATIONS = 2000  # for each class; the loader reads them anew for every patch

Class = int | tuple[int, ...]  # a label, or a region's labels


class FBPPreprocessor(DefaultPreprocessor):
    """Changes only `run`, which training data pass through. A scan to be predicted is never blurred here."""

    def run(
        self, dataset_name_or_id: int | str, configuration_name: str, plans_identifier: str, num_processes: int
    ) -> None:
        """Preprocess every training case."""
        name = maybe_convert_to_dataset_name(dataset_name_or_id)
        dataset, plans = (
            Dataset.named(name),
            read_json(workspace.preprocessed_folder(name) / f"{plans_identifier}.json"),
        )
        manager, section = PlansManager(plans), PluginPlans.model_validate(plans["fbp"])
        adaptation = section.adaptation
        if section.base_model and section.base_model.added_labels:
            dataset = Dataset(dataset.folder, read_json(workspace.preprocessed_folder(name) / "dataset.json"))
        values = manager.get_configuration(configuration_name).configuration
        configuration = Configuration.from_plans(plans, configuration_name, dataset.description)
        folder = workspace.preprocessed_folder(name) / values["data_identifier"]
        for path in (workspace.survey_folder(folder), folder):
            if path.exists():
                shutil.rmtree(path)
            path.mkdir()
        names = manager.get_label_manager(dataset.description)
        classes = names.foreground_regions if names.has_regions else names.foreground_labels
        classes = classes + [(-1, *names.all_labels)] * names.has_ignore_label
        fingerprints = fingerprint_cases(dataset, num_processes, shown=self.show_progress_bar)

        def preprocess(case: Case) -> None:
            channels, labels = dataset.read(case)
            # The atlas and the validation need HU, and a cluster often holds no raw scans.
            write_volume(coarse_copy(channels[configuration.ct_channels[0]]), workspace.survey_file(folder, case.name))
            for number, measurement in fingerprints[case].kernels.items():
                filtered = adaptation.apply(channels[number], adaptation.filter_for(measurement))
                channels[number] = adaptation.match(filtered, measurement)
            geometry = Geometry.of(channels, configuration)
            data, target = network_input(channels, geometry, configuration), network_labels(labels, geometry)
            found = stock_properties(geometry, configuration) | {"class_locations": class_locations(target, classes)}
            blocks, chunks = comp_blosc2_params(data.shape, configuration.patch_size, data.itemsize)
            stored, shuffle = target.astype(np.int8 if target.max() < 128 else np.int16)[None], [blosc2.Filter.SHUFFLE]
            packing = {"clevel": 5, "codec": blosc2.Codec.LZ4, "filters": shuffle, "filters_seg": shuffle}
            nnUNetDatasetBlosc2.save_case(data, stored, found, str(folder / case.name), chunks, blocks, **packing)

        done = thread_imap(preprocess, dataset.cases, num_processes)
        list(progress(done, "Preprocessing", len(dataset.cases), shown=self.show_progress_bar))
        workspace.mark_preprocessed(folder, workspace.data_digest(plans, values))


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
