"""A fold's atlas and its final validation, both from preprocessed data alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import SimpleITK as sitk
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from atlas import Atlas, build_atlas
from nnunet_fbp._support.floats import Floats
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.plugin import workspace
from nnunet_fbp.predict.inputs import InputScan, LoadedModel
from nnunet_fbp.predict.pipeline import run_pipeline
from nnunet_fbp.predict.writing import write_prediction
from nnunet_fbp.preprocessing.geometry import Geometry
from nnunet_fbp.scans.cases import Case, read_labels, volume_file
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.outputs import ResultFiles, record_path


@dataclass(frozen=True)
class Preprocessed:
    """The folder of one configuration's data, and the ending of the dataset's files."""

    folder: Path
    ending: str

    @property
    def truth_folder(self) -> Path:
        """Where nnU-Net keeps a copy of the label maps."""
        return self.folder.parent / "gt_segmentations"

    def survey_scan(self, name: str) -> sitk.Image:
        """Return a case's coarse copy in HU."""
        return volume_file(workspace.survey_file(self.folder, name)).read().image

    def atlas(self, names: Sequence[str], labels: dict[str, int]) -> Atlas:
        """Return the atlas of some cases."""

        def read(name: str) -> tuple[sitk.Image, sitk.Image]:
            truth = read_labels(self.truth_folder / f"{name}{self.ending}").image
            return self.survey_scan(name), Grid.of(truth).upright.image(sitk.GetArrayViewFromImage(truth))

        return build_atlas(map(read, names), labels)

    def predict(self, model: LoadedModel, name: str, output: Path) -> None:
        """Write a case's labels and record, and its probabilities if the model's settings keep them."""
        case = Case(name, (volume_file(self.truth_folder / f"{name}{self.ending}"),))
        truth = read_labels(case.paths[0])
        scan = _PreprocessedScan([truth.image], nifti_header=truth.nifti_header, data=self, name=name)
        files = ResultFiles.of(case, output / f"{name}{self.ending}", probabilities=model.settings.save_probabilities)
        files = replace(files, record=record_path(output / "records", name))
        write_prediction(run_pipeline(lambda: scan, lambda: model), model.configuration, case, files, {"case": name})


@dataclass(frozen=True, kw_only=True)
class _PreprocessedScan(InputScan):
    """A case whose scan need not be at hand. Its only channel is its label map, which gives the grid."""

    data: Preprocessed
    name: str
    has_voxels = False

    def coarse_copy(self, channel: int) -> sitk.Image:
        return self.data.survey_scan(self.name)

    def preprocess(self, configuration: Configuration) -> tuple[Floats, Geometry]:
        data, _, _, properties = nnUNetDatasetBlosc2(str(self.data.folder), [self.name]).load_case(self.name)
        crop = tuple(slice(*side) for side in properties["bbox_used_for_cropping"])
        return data[:], Geometry.on(Grid.of(self.channels[0]), configuration, crop)
