"""A model, ready to label scans."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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
from nnunet_fbp.model.configuration import REORIENTING_READERS, Interpolation
from nnunet_fbp.model.folder import CHECKPOINT
from nnunet_fbp.model.labels import Organs
from nnunet_fbp.model.parts import Part, WholeModel
from nnunet_fbp.model.trainers import installed_trainers
from nnunet_fbp.predict.devices.choosing import find_device, load_runner
from nnunet_fbp.predict.devices.seam import Runner
from nnunet_fbp.predict.engines.conversion import Network
from nnunet_fbp.predict.inputs import InputScan, LoadedModel, LoadedNetwork
from nnunet_fbp.predict.locating import organ_locator
from nnunet_fbp.predict.pipeline import Prediction, run_pipeline
from nnunet_fbp.predict.settings import Options, Settings
from nnunet_fbp.preprocessing.custom import with_custom_preprocessor
from nnunet_fbp.scans.given import GivenScan, as_scan, in_kind_of, is_one_scan
from nnunet_fbp.scans.grid import check_orientation
from nnunet_fbp.scans.scan import Scan

log = logging.getLogger(__name__)


class Predictor:
    """Labels CT scans with any nnU-Net v2 model.

    Args:
        model: A model folder, "starter", "totalsegmentator", "totalsegmentator-fast", or a parts file.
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
        self.whole, self.folds = WholeModel.open(model, folds, checkpoint), folds
        self.model, description = self.whole.parts[0].model, self.whole.description
        if self.options.save_probabilities and description:
            raise FBPError("A model in parts has no probabilities of its own. Run a part's folder for that part's.")
        stated = replace(self.whole.parts[0].configuration, labels=self.whole.labels)
        self.settings = self.options.resolve(stated, description.step_size if description else None)
        self.reference = self.model.profile if self.options.reference is None else profile(self.options.reference)
        self.target = self._target()
        self._parts = list(map(self._prepared, self.whole.parts))
        self.configuration = replace(self._parts[0].configuration, labels=self.whole.labels)
        own_atlases = [] if description else self.model.atlases
        self.atlases = [Atlas.load(self.options.atlas)] if self.options.atlas else own_atlases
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
        if options.reference is None and not has_filter and not (self.reference and self.reference.groups):
            raise FBPError(
                "This model does not record its kernel. Give --reference: its training scans, their profile, or soft."
            )
        chosen = {name: getattr(options, name) for name in ("calibration", "sigma_mm", "match", "gaussian")}
        return Target.of(self.reference, **chosen)

    def _prepared(self, part: Part) -> Part:
        """Return a part as the options have it."""
        configuration = replace(part.configuration, orientation=self._orientation(part))
        if configuration.zooms and self.options.exact:  # TotalSegmentator takes the nearest voxel's label.
            configuration = replace(configuration, score_interpolation=Interpolation(0, 0, False))
        if not self.options.default_preprocessing:
            configuration = with_custom_preprocessor(configuration, part.model)
        return replace(part, configuration=configuration)

    def _orientation(self, part: Part) -> str | None:
        """Return the orientation of the training scans. A reference tells it only if the model does not."""
        if not self.options.model_orientation:
            return part.configuration.orientation or (self.reference.orientation if self.reference else None)
        given = check_orientation(self.options.model_orientation)
        if (
            fixed := "RAS"
            if part.configuration.zooms
            else REORIENTING_READERS.get(part.model.plans["image_reader_writer"], given)
        ) != given:
            raise FBPError(f"The model's plans fix its orientation as {fixed}. Leave --model-orientation out.")
        return given

    @cached_property
    def loaded(self) -> LoadedModel:
        """The model as the pipeline takes it. Its networks load in the background, from first use."""
        settings, loader = self.settings, ThreadPoolExecutor(1)
        device = loader.submit(find_device, self.options.device).result
        parts = [part for part in self._parts if part.configuration.labels.organs.keys() & settings.organs.keys()]
        coarse = self.whole.coarse if settings.crop else None

        def network(part: Part, organs: Organs) -> LoadedNetwork:
            own = {name: values for name, values in part.configuration.labels.organs.items() if name in organs}
            load = partial(_load, part, device, settings)
            # A CPU holds one of several parts at a time. Compiling it takes far less time than its tiles do.
            kept = loader.submit(lambda: None if (coarse or parts[1:]) and device() == "cpu" else load())
            return LoadedNetwork(
                part.configuration, own, lambda: kept.result() or load(), part.model.folds[0].mirror_axes
            )

        guide = network(coarse, self.whole.labels.organs) if coarse else None
        networks = [network(part, settings.organs) for part in parts]
        loader.shutdown(wait=False)
        if settings.crop and not coarse and self.whole.description and (fetch := self.whole.description.fetch_coarse):
            log.info("With the coarse model, each part would run only where its organs are. Fetch it with: %s", fetch)
        locate = organ_locator(self.model, self.options, self.whole.labels, settings.organs)
        about = self.reference, self.fingerprint, self.model.postprocessing is not None
        return LoadedModel(
            self.configuration, settings, networks, self.atlases, locate, *about, coarse=guide, target=self.target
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
        models = [part.model for part in (*self.whole.parts, self.whole.coarse) if part]
        weights = [[[fold.digest for fold in model.folds], model.plans] for model in models]
        description = self.whole.description and self.whole.description.model_dump(mode="json")
        return digest([weights, self.whole.dataset, description, options, files, reference])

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


def _load(part: Part, device: Callable[[], str], settings: Settings) -> Runner:
    model, configuration = part.model, part.configuration
    shape = configuration.input_count, *configuration.patch_size
    layers = configuration.architecture, len(configuration.labels.names), installed_trainers()
    folds = [Network(partial(model.network, fold), shape, [fold.digest, *layers]) for fold in model.folds]
    mirror_axes = model.folds[0].mirror_axes if settings.mirror else ()
    runner = load_runner(folds, device(), mirror_axes, full_precision=settings.full_precision)
    return_freed_memory()  # Compiling leaves over 100 MB.
    return runner
