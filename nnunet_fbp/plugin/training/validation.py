"""A fold's atlas and its final validation, both from preprocessed data alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from atlas import Atlas, build_atlas
from nnunet_fbp._support.floats import Floats
from nnunet_fbp.evaluation.metrics import dice
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.model.labels import same_name
from nnunet_fbp.plugin import workspace
from nnunet_fbp.predict.inputs import InputScan, LoadedModel
from nnunet_fbp.predict.pipeline import run_pipeline
from nnunet_fbp.predict.writing import ResultFiles, write_prediction
from nnunet_fbp.preprocessing.geometry import Geometry
from nnunet_fbp.scans.cases import Case, read_labels, volume_file
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.outputs import record_path

_NOTICEABLE_DICE = 0.005


@dataclass(frozen=True)
class Preprocessed:
    """The folder of one configuration's data, the files' ending, and the folder of any labels that a base completed."""

    folder: Path
    ending: str
    completed_folder: Path | None = None

    @property
    def truth_folder(self) -> Path:
        """Where nnU-Net keeps a copy of the label maps."""
        return self.folder.parent / "gt_segmentations"

    @property
    def names(self) -> list[str]:
        """The cases."""
        return sorted(nnUNetDatasetBlosc2.get_identifiers(str(self.folder)))

    def survey_scan(self, name: str) -> sitk.Image:
        """Return a case's coarse copy in HU."""
        return volume_file(workspace.survey_file(self.folder, name)).read().image

    def atlas(self, names: Sequence[str], labels: dict[str, int]) -> Atlas:
        """Return the atlas of some cases."""

        def read(name: str) -> tuple[sitk.Image, sitk.Image]:
            truth = read_labels((self.completed_folder or self.truth_folder) / f"{name}{self.ending}").image
            return self.survey_scan(name), Grid.of(truth).upright.image(sitk.GetArrayViewFromImage(truth))

        return build_atlas(map(read, names), labels)

    def predict(self, model: LoadedModel, name: str, output: Path) -> None:
        """Write a case's labels and record, and its probabilities if the model's settings keep them."""
        case, scan = Case(name, (volume_file(self.truth_folder / f"{name}{self.ending}"),)), self._scan(name)
        files = ResultFiles.of(case, output / f"{name}{self.ending}", probabilities=model.settings.save_probabilities)
        files = replace(files, record=record_path(output / "records", name))
        write_prediction(run_pipeline(lambda: scan, lambda: model), model.configuration, case, files, {"case": name})

    def compare(self, base: LoadedModel, tuned: LoadedModel, names: Sequence[str]) -> Iterator[str]:
        """Say whether fine-tuning gained, on the organs that both models know."""
        truth, means = tuned.labels.organs, []
        shared = {name: own for name in truth if (own := same_name(name, base.labels.organs))}
        for model, own_names in ((base, shared.values()), (tuned, shared.keys())):
            organs = [(truth[name], model.labels.organs[own]) for name, own in zip(shared, own_names, strict=True)]
            if not (scores := [score for name in names for score in self._dice(model, name, organs)]):
                return
            means.append(float(np.mean(scores)))
        figures = f"mean Dice {means[1]:.3f}, and the base model {means[0]:.3f}"
        yield f"On the {len(names)} held-out cases, the fine-tuned model has {figures}."
        if means[1] < means[0] - _NOTICEABLE_DICE:
            yield "WARNING: Fine-tuning made the model worse. Keep the base model, or add cases."

    def _dice(
        self, model: LoadedModel, name: str, organs: Sequence[tuple[tuple[int, ...], tuple[int, ...]]]
    ) -> list[float]:
        """Return a model's Dice for each organ that a case has. Each is given by its true values and the model's."""
        scan = self._scan(name)
        found = sitk.GetArrayFromImage(run_pipeline(lambda: scan, lambda: model).labels)
        masks = ((np.isin(sitk.GetArrayViewFromImage(scan.channels[0]), true), own) for true, own in organs)
        return [dice(np.isin(found, own), mask) for mask, own in masks if mask.any()]

    def _scan(self, name: str) -> InputScan:
        truth = read_labels(self.truth_folder / f"{name}{self.ending}")
        return _PreprocessedScan([truth.image], nifti_header=truth.nifti_header, data=self, name=name)


@dataclass(frozen=True, kw_only=True)
class _PreprocessedScan(InputScan):
    """A case whose scan need not be at hand. Its only channel is its label map, which gives the grid."""

    data: Preprocessed
    name: str
    has_voxels = False

    def coarse_copy(self, channel: int) -> sitk.Image:
        return self.data.survey_scan(self.name)

    def preprocess(self, configuration: Configuration) -> tuple[Floats, Geometry]:
        dataset = nnUNetDatasetBlosc2(str(self.data.folder), [self.name])
        data, _, _, *rest = dataset.load_case(self.name)
        properties = rest[0] if rest else dataset.get_properties(self.name)  # nnU-Net 2.9 loads them apart.
        crop = tuple(slice(*side) for side in properties["bbox_used_for_cropping"])
        return data[:], Geometry.on(Grid.of(self.channels[0]), configuration, crop)
