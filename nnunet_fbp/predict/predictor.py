"""A model, ready to label scans."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from atlas import Atlas
from nnunet_fbp._support.cache import file_digest
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import digest
from nnunet_fbp._support.memory import return_freed_memory
from nnunet_fbp.adaptation.decision import Target
from nnunet_fbp.adaptation.measuring import profile
from nnunet_fbp.model.configuration import REORIENTING_READERS
from nnunet_fbp.model.folder import CHECKPOINT, Model
from nnunet_fbp.model.trainers import installed_trainers
from nnunet_fbp.predict.engines.conversion import Network
from nnunet_fbp.predict.engines.ensemble import Ensemble
from nnunet_fbp.predict.engines.loading import find_device, load_engine
from nnunet_fbp.predict.inputs import InputScan, LoadedModel
from nnunet_fbp.predict.locating import organ_locator
from nnunet_fbp.predict.pipeline import Prediction, run_pipeline
from nnunet_fbp.predict.settings import Options
from nnunet_fbp.preprocessing.custom import with_custom_preprocessor
from nnunet_fbp.scans.given import GivenScan, as_scan, in_kind_of, is_one_scan
from nnunet_fbp.scans.grid import check_orientation
from nnunet_fbp.scans.scan import Scan

log = logging.getLogger(__name__)


class Predictor:
    """Labels CT scans with any nnU-Net v2 model.

    Args:
        model: A model folder, or "starter".
        folds: By default, every fold that is trained.
        checkpoint: The file to load in each fold's folder.
        options: The flags of nnUNetv2_predict_fbp under the names in docs/reference.md, such as `adapt=True`.

    Raises:
        FBPError: If the folder is no model, or the options do not fit it.

    Example:
        >>> predictor = Predictor("starter", organs=["lung_left", "lung_right"])
        >>> predictor.predict(scan).GetSize() == scan.GetSize()
        True
        >>> list(predictor.run(scan).record["volumes_ml"])
        ['lung_left', 'lung_right']
    """

    def __init__(
        self,
        model: Path | str,
        *,
        folds: Sequence[int | str] | None = None,
        checkpoint: str = CHECKPOINT,
        **options: Any,
    ) -> None:
        self.options = Options(**options)
        self.model = Model.open(model, folds, checkpoint)
        self.settings = self.options.resolve(self.model.configuration)
        self.reference = self.model.profile if self.options.reference is None else profile(self.options.reference)
        self.target = self._target()
        self.configuration = replace(self.model.configuration, orientation=self._orientation())
        if not self.options.default_preprocessing:
            self.configuration = with_custom_preprocessor(self.configuration, self.model)
        self.atlases = [Atlas.load(self.options.atlas)] if self.options.atlas else self.model.atlases
        for atlas in self.atlases:
            self.configuration.labels.check_atlas(atlas, "the model")

    def _target(self) -> Target | None:
        """Return what scans are adapted to. A calibration, a σ or anything to match implies `adapt`."""
        options = self.options
        has_filter = options.calibration is not None or options.sigma_mm is not None
        if not (options.adapt or has_filter or options.match):
            if options.reference is not None:
                log.warning("Without --adapt, the reference gives only the model's orientation.")
            return None
        if self.reference is None and not has_filter:
            raise FBPError(
                "This model does not record its kernel. Give --reference: its training scans, their profile, or soft."
            )
        chosen = {name: getattr(options, name) for name in ("calibration", "sigma_mm", "match", "gaussian")}
        return Target.of(self.reference, **chosen)

    def _orientation(self) -> str | None:
        """Return the orientation of the training scans. A reference tells it only if the model does not."""
        if not self.options.model_orientation:
            return self.model.configuration.orientation or (self.reference.orientation if self.reference else None)
        given = check_orientation(self.options.model_orientation)
        if (fixed := REORIENTING_READERS.get(self.model.plans["image_reader_writer"], given)) != given:
            raise FBPError(f"The model's plans fix its orientation as {fixed}. Leave --model-orientation out.")
        return given

    @cached_property
    def loaded(self) -> LoadedModel:
        """The model as the pipeline takes it. The networks are compiled on first use."""
        model, settings, configuration = self.model, self.settings, self.configuration
        device, shape = find_device(self.options.device), (configuration.input_count, *configuration.patch_size)
        layers = configuration.architecture, len(configuration.labels.names), installed_trainers()
        networks = (Network(partial(model.network, fold), shape, [fold.digest, *layers]) for fold in model.folds)
        engines = [load_engine(network, device, full_precision=settings.full_precision) for network in networks]
        ensemble = Ensemble(engines, model.folds[0].mirror_axes if settings.mirror else (), len(shape) == 3)
        locate = organ_locator(model, self.options, settings.organs)
        return_freed_memory()  # Compiling leaves over 100 MB.
        about = self.reference, self.fingerprint, model.postprocessing is not None
        mirrors = model.folds[0].mirror_axes
        return LoadedModel(
            configuration, settings, ensemble, self.atlases, locate, *about, learnt_mirrors=mirrors, target=self.target
        )

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the weights and of every option that can change a result."""
        ignored = ("reference", "atlas", "localizer", "device", "show_progress", "save_probabilities")
        options = {name: value for name, value in vars(self.options).items() if name not in ignored}
        options["calibration"] = (
            self.target and self.target.calibration and self.target.calibration.model_dump(mode="json")
        )
        files = [file_digest(Path(path)) if path else None for path in (self.options.atlas, self.options.localizer)]
        reference = self.reference.model_dump(mode="json") if self.reference else None
        weights = [fold.digest for fold in self.model.folds]
        return digest([weights, self.model.plans, self.model.dataset, options, files, reference])

    def predict(self, scan: GivenScan | Sequence[GivenScan], previous_stage: GivenScan | None = None) -> Any:
        """Return the `labels` of `run`, which has the same arguments and errors."""
        return self.run(scan, previous_stage).labels

    def run(self, scan: GivenScan | Sequence[GivenScan], previous_stage: GivenScan | None = None) -> Prediction:
        """Label a scan, and tell what was measured and done.

        Args:
            scan: A CT in HU, or a list of the model's channels on one grid. Each may be a file, a DICOM folder, a
                SimpleITK or nibabel image, or `(array, affine)` with nibabel's axes.
            previous_stage: For a cascade, its previous stage's labels on that grid.

        Returns:
            The `labels` in the kind given, or for a path as a SimpleITK image; the `verdict` and its `reasons`; the
            `record` that docs/formats.md describes; and `probabilities` if they were asked for.

        Raises:
            FBPError: If the values are not HU, the geometry is not a CT's, or a channel is missing.
        """
        given = cast(list[GivenScan], [scan] if is_one_scan(scan) else scan)
        if len(given) != len(self.configuration.channels):
            raise FBPError(f"The model takes {len(self.configuration.channels)} channels, not {len(given)}.")
        self.check_previous_stage(previous_stage)

        def read() -> InputScan:
            scans: list[Scan] = []
            for number, channel in enumerate(given):
                scans.append(as_scan(channel, *scans[:1], is_ct=number in self.configuration.ct_channels))
            previous = None if previous_stage is None else as_scan(previous_stage, scans[0], is_ct=False).image
            return InputScan([scan.image for scan in scans], previous, scans[0].remarks)

        prediction = run_pipeline(read, lambda: self.loaded)
        return replace(prediction, labels=in_kind_of(given[0], prediction.labels))

    def check_previous_stage(self, given: object) -> None:
        """Refuse a cascade without its previous stage's labels, and any other model with them."""
        if bool(self.configuration.previous_stage) != (given is not None):
            raise FBPError("-prev_stage_predictions is needed by a cascade's last stage, and taken by no other model.")
