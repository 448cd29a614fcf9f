"""A model, ready to label scans."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from atlas import Atlas
from nnunet_fbp.adaptation import Decision, decide, measure, measured_profile, profile
from nnunet_fbp.errors import FBPError, naming
from nnunet_fbp.files import digest
from nnunet_fbp.kernel.profile import Profile
from nnunet_fbp.memory import return_freed_memory
from nnunet_fbp.predict.cache import file_digest
from nnunet_fbp.predict.conversion import Network
from nnunet_fbp.predict.engines import find_device, load_engine
from nnunet_fbp.predict.ensemble import Ensemble
from nnunet_fbp.predict.frame import Frame
from nnunet_fbp.predict.inputs import network_input
from nnunet_fbp.predict.locating import organ_locator
from nnunet_fbp.predict.model import CHECKPOINT, Model
from nnunet_fbp.predict.pipeline import Pipeline, Prediction, Survey, chosen_organs
from nnunet_fbp.predict.record import Record
from nnunet_fbp.predict.resample import Floats
from nnunet_fbp.predict.settings import Settings
from nnunet_fbp.scans.cases import check_channel
from nnunet_fbp.scans.coarse import coarse_copy
from nnunet_fbp.scans.grid import Grid, check_orientation

log = logging.getLogger(__name__)


@dataclass
class Prepared:
    """A scan that is ready for the network. `data` is dropped once it has been used."""

    data: Floats | None
    frame: Frame
    survey: Survey
    record: Record


class Predictor:
    """Labels CT scans with any nnU-Net v2 model.

    Args:
        model: A model folder, or "starter".
        folds: By default, every fold that is trained.
        checkpoint: The file to load in each fold's folder.
        options: The fields of `Settings`, such as `adapt=True`.

    Example:
        labels = Predictor("starter", adapt=True).predict(sitk.ReadImage("scan.nii.gz"))
    """

    def __init__(
        self,
        model: Path | str,
        *,
        folds: Sequence[int | str] | None = None,
        checkpoint: str = CHECKPOINT,
        **options: Any,
    ) -> None:
        self.settings = settings = Settings(**options)
        self.model = Model.open(model, folds, checkpoint)
        self.reference = self._reference()
        orientation = self.model.configuration.orientation
        if settings.model_orientation:
            given = check_orientation(settings.model_orientation)
            if orientation not in (None, given):
                raise FBPError(
                    f"The model's plans fix its orientation as {orientation}. Leave --model-orientation out."
                )
            orientation = given
        orientation = orientation or (self.reference.orientation if self.reference else None)
        self.configuration = replace(self.model.configuration, orientation=orientation)
        self.organs = chosen_organs(self.configuration, settings)
        self.ct_channels = self.configuration.ct_channels
        self.atlases = [Atlas.load(settings.atlas)] if settings.atlas else self.model.atlases
        for atlas in self.atlases:
            check_atlas_labels(atlas, self.configuration.labels.by_name)

    def _reference(self) -> Profile | None:
        if self.settings.reference is not None:
            if self.settings.adapt:
                return measured_profile(self.settings.reference, "The reference")
            log.warning("Without --adapt, the reference gives only the model's orientation.")
            return profile(self.settings.reference)
        if self.settings.adapt and self.model.profile is None:
            raise FBPError(
                "This model does not record its kernel. Give --reference: its training scans, their profile, or soft."
            )
        return self.model.profile

    @cached_property
    def pipeline(self) -> Pipeline:
        """The stages after reading. The networks are loaded on first use."""
        model, settings, configuration = self.model, self.settings, self.configuration
        device = find_device(settings.device)
        shape = configuration.input_count, *configuration.patch_size
        engines = [
            load_engine(
                Network(
                    partial(model.network, fold),
                    shape,
                    [fold.digest, configuration.architecture, len(configuration.labels.names)],
                ),
                device,
                exact=settings.exact,
            )
            for fold in model.folds
        ]
        ensemble = Ensemble(engines, model.folds[0].mirror_axes if settings.mirrors else (), len(shape) == 3)
        locate = (
            organ_locator(model, settings, self.organs, self.atlases) if settings.crop and not settings.exact else None
        )
        return_freed_memory()  # Compiling leaves over 100 MB.
        return Pipeline(configuration, ensemble, settings, self.atlases, locate)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the weights and of every option that can change a result."""
        ignored = ("reference", "atlas", "localizer", "device", "show_progress", "save_probabilities")
        options = {f.name: getattr(self.settings, f.name) for f in fields(Settings) if f.name not in ignored}
        files = [file_digest(Path(path)) if path else None for path in (self.settings.atlas, self.settings.localizer)]
        reference = self.reference.model_dump(mode="json") if self.reference else None
        weights = [fold.digest for fold in self.model.folds]
        return digest([weights, self.model.plans, self.model.dataset, options, files, reference])

    def predict(self, scan: sitk.Image | Sequence[sitk.Image], previous_stage: sitk.Image | None = None) -> sitk.Image:
        """Return the labels of a scan, or of its channels, on its own grid. A cascade needs `previous_stage`."""
        return self.run(scan, previous_stage).labels

    def run(self, scan: sitk.Image | Sequence[sitk.Image], previous_stage: sitk.Image | None = None) -> Prediction:
        """Return the labels together with the record of what was measured and done."""
        channels = [scan] if isinstance(scan, sitk.Image) else list(scan)
        if len(channels) != len(self.configuration.channels):
            raise FBPError(f"The model takes {len(self.configuration.channels)} channels, not {len(channels)}.")
        with naming("The scan"):
            for number, image in enumerate(channels + ([] if previous_stage is None else [previous_stage])):
                check_channel(image, channels[0], is_ct=number in self.ct_channels)
        return self.complete(self.prepare(channels, previous_stage, Record()))

    def prepare(self, channels: Sequence[sitk.Image], previous_stage: sitk.Image | None, record: Record) -> Prepared:
        """Survey, adapt and resample a scan that has been checked."""
        if bool(self.configuration.previous_stage) != (previous_stage is not None):
            raise FBPError("-prev_stage_predictions is needed by a cascade's last stage, and taken by no other model.")
        pipeline = self.pipeline
        record.update(fingerprint=self.fingerprint, model_orientation=self.configuration.orientation or "as stored")
        record["reference"] = self.reference.model_dump(mode="json") if self.reference else None
        if self.model.postprocessing:
            record["stock_postprocessing"] = "not applied: run nnUNetv2_apply_postprocessing on these results"

        def survey() -> Survey:
            with record.timing("survey"):
                return pipeline.survey(coarse_copy(channels[self.ct_channels[0]]), Grid.of(channels[0]), record)

        with ThreadPoolExecutor(1) as beside:  # Most of the survey can use only one core.
            surveyed = beside.submit(survey)
            with record.timing("adapt"):
                adapted, decisions = self._adapted(channels)
            with record.timing("resample"):
                frame = Frame.of(adapted, self.configuration)
                data = network_input(adapted, frame, self.configuration, previous_stage)
        entries = [decision.as_json() for decision in decisions]
        record["adaptation"] = (
            entries[0] if entries else {"sigma_mm": 0.0, "filter": "none", "summary": "not asked for"}
        )
        if entries[1:]:
            record["adaptation_of_other_channels"] = entries[1:]
        record.flags += [doubt for decision in decisions for doubt in decision.doubts]
        return Prepared(data, frame, surveyed.result(), record)

    def complete(self, prepared: Prepared) -> Prediction:
        """Segment a prepared scan, apply the prior and export."""
        assert prepared.data is not None
        with prepared.record.timing("segment"):
            scores = self.pipeline.segment(prepared.data, prepared.frame, prepared.survey.search, prepared.record)
        prepared.data = None
        return self.pipeline.finish(scores, prepared.frame, prepared.survey.prior, prepared.record)

    def _adapted(self, channels: Sequence[sitk.Image]) -> tuple[list[sitk.Image], list[Decision]]:
        adapted, decisions = list(channels), []
        if self.settings.adapt and self.reference:
            for number in self.ct_channels:
                decisions.append(decide(measure(channels[number]), self.reference, gaussian=self.settings.gaussian))
                adapted[number] = decisions[-1].apply(channels[number])
        return adapted, decisions


def check_atlas_labels(atlas: Atlas, labels: dict[str, int]) -> None:
    """Refuse an atlas whose values mean other organs, which it would erase."""
    names = {value: name for name, value in labels.items()}
    for organ in atlas.organs:
        if names.get(organ.value, organ.name).casefold() != organ.name.casefold():
            raise FBPError(
                f"Label {organ.value} is {organ.name} in the atlas but {names[organ.value]} in the model. "
                "Build the atlas from a dataset with the model's labels."
            )
