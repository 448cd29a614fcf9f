"""A fold's atlas and its final validation, both from preprocessed data alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import SimpleITK as sitk
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from atlas import Atlas, build_atlas
from nnunet_fbp.files import write_json
from nnunet_fbp.plugin import workspace
from nnunet_fbp.predict.frame import Frame
from nnunet_fbp.predict.pipeline import Pipeline
from nnunet_fbp.predict.record import Record, record_path
from nnunet_fbp.predict.stock_files import write_probabilities
from nnunet_fbp.scans.cases import read_labels, volume_file
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.volumes import write_volume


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

    def predict(self, pipeline: Pipeline, name: str, output: Path) -> None:
        """Write a case's labels and record, and its probabilities if the pipeline keeps them."""
        data, _, _, properties = nnUNetDatasetBlosc2(str(self.folder), [name]).load_case(name)
        truth, record = read_labels(self.truth_folder / f"{name}{self.ending}"), Record()
        crop = tuple(slice(*side) for side in properties["bbox_used_for_cropping"])
        frame = Frame.on(Grid.of(truth.image), pipeline.configuration, crop)
        survey = pipeline.survey(self.survey_scan(name), frame.grid, record)
        prediction = pipeline.finish(
            pipeline.segment(data[:], frame, survey.search, record), frame, survey.prior, record
        )
        write_volume(prediction.labels, output / f"{name}{self.ending}", truth.nifti_header)
        if prediction.probabilities is not None:
            write_probabilities(prediction.probabilities, frame, pipeline.configuration, output, name)
        write_json(record, record_path(output / "records", name))
