"""FBPPlanner: measures both sites' kernels, and plans one small-patch 3-D configuration."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from numpy.typing import NDArray

from nnunet_fbp._support.batch import progress
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, validate, write_json
from nnunet_fbp._support.threads import thread_imap
from nnunet_fbp.adaptation.measuring import measure_scan, names_profile, profile, stack_of
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.adaptation.steps import wanted_values
from nnunet_fbp.adaptation.training import TrainingAdaptation
from nnunet_fbp.kernel.filtering import KernelFilter
from nnunet_fbp.kernel.histogram import quantiles
from nnunet_fbp.model.configuration import REORIENTING_READERS
from nnunet_fbp.model.dataset import Dataset
from nnunet_fbp.model.folder import Model
from nnunet_fbp.model.plans import FineTuning, PluginPlans, Schedule
from nnunet_fbp.plugin import workspace
from nnunet_fbp.plugin.planning.architecture import plan_architecture, taken_from
from nnunet_fbp.plugin.planning.base_model import complete_labels, fine_tuning, joined_profile
from nnunet_fbp.plugin.planning.measuring import CaseFingerprint, Sample, fingerprint_cases, intensities, sample_of
from nnunet_fbp.plugin.planning.options import Options
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.grid import Grid

_CONFIGURATION = "3d_fullres"
_PAPER_SPACING_MM = 1.5
_SAMPLED_SLICES = 12


class FBPPlanner(ExperimentPlanner):
    """Writes FBPPlans.json. Its options are in the "fbp" section of dataset.json."""

    def __init__(self, dataset_name_or_id: str | int, plans_name: str = workspace.PLANS_NAME, **kwargs: Any) -> None:
        super().__init__(dataset_name_or_id, plans_name=plans_name, **kwargs)
        if self.preprocessor_name not in ("DefaultPreprocessor", "FBPPreprocessor"):
            raise FBPError("FBPPlanner's data need FBPPreprocessor. Leave -preprocessor_name out.")
        workspace.check_plans_name(self.dataset_name, plans_name)
        self.raw = Dataset.named(self.dataset_name)
        source = f'The "fbp" section of {self.raw.folder / "dataset.json"}'
        self.options = validate(Options, self.raw.description.get("fbp", {}), source)
        if misspelt := [key for key in self.raw.description if key != "fbp" and key.strip().lower() == "fbp"]:
            raise FBPError(f'dataset.json has a section "{misspelt[0]}". It must be spelt "fbp".')
        if self.options.base_model and self.overwrite_target_spacing is not None:
            raise FBPError('"base_model" sets the spacing. Leave -overwrite_target_spacing out.')
        if not self.raw.ct_channels:
            raise FBPError(
                f"FBPPlanner is for CT, but no channel of {self.dataset_name} is named CT. "
                'If the scans are in HU, set "channel_names" to {"0": "CT"} in dataset.json.'
            )

    def plan_experiment(self) -> Json:
        """Measure, decide, tell the user and save the plans."""
        target, base = self._target(), self._base_model()
        shared, shared_configuration = taken_from(base, self.raw.channel_count) if base else ({}, {})
        tuning = fine_tuning(base, self.raw, keep_base_labels=self.options.keep_base_labels) if base else None
        scans = list(fingerprint_cases(self.raw).values())
        measurements = [scan.kernels[self.raw.ct_channels[0]] for scan in scans]
        adaptation = self._adaptation(Profile.of(measurements), target)
        filters = list(map(adaptation.filter_for, measurements))
        spacings, shapes = np.array([scan.grid.turned("LPS") for scan in scans]).swapaxes(0, 1)
        configuration = self._configuration(spacings, shapes, shared_configuration)
        statistics = {} if base else self._intensities(scans, adaptation)
        self.plans: Json = {
            "dataset_name": self.dataset_name,
            "plans_name": self.plans_identifier,
            "original_median_spacing_after_transp": np.median(spacings, 0).tolist(),
            "original_median_shape_after_transp": np.median(shapes, 0).astype(int).tolist(),
            "image_reader_writer": "SimpleITKIOWithReorient",
            "transpose_forward": [0, 1, 2],
            "transpose_backward": [0, 1, 2],
            "configurations": {_CONFIGURATION: configuration},
            "experiment_planner_used": type(self).__name__,
            "label_manager": "LabelManager",
            "foreground_intensity_properties_per_channel": statistics,
            **shared,
            "fbp": self._section(adaptation, base, tuning).as_json(),
        }
        labelled = self.raw
        if base and tuning and tuning.added_labels:
            labelled = complete_labels(self.raw, base, tuning.added_labels, workspace.completed_folder(self.plans))
        write_json(labelled.description, workspace.preprocessed_folder(self.dataset_name) / "dataset.json")
        path = workspace.save_plans(self.plans)
        spacing = " × ".join(f"{mm:g}" for mm in configuration["spacing"][::-1])
        print(*_describe(adaptation, filters), sep="\n")
        patch = " × ".join(map(str, configuration["patch_size"][::-1]))
        print(f"The network will see patches of {patch} voxels at {spacing} mm.\nPlans: {path}")
        if base and tuning:
            workspace.note_base_model(self.plans, base.folds[0].path)
            new = [name for name, head in zip(labelled.labels.names, tuning.heads, strict=True) if head is None]
            print("Training will start from the base model.", f"New to it: {', '.join(new)}." if new else "")
        return self.plans

    def _section(self, adaptation: TrainingAdaptation, base: Model | None, tuning: FineTuning | None) -> PluginPlans:
        seen = joined_profile(adaptation.trained_profile(), base.profile if base else None)
        if base and base.plans["image_reader_writer"] not in REORIENTING_READERS:
            orientation = base.configuration.orientation or adaptation.training.orientation
            seen = seen.model_copy(update={"orientation": orientation})
        return PluginPlans(
            adaptation=adaptation,
            profile=seen,
            schedule=Schedule(**self.options.model_dump(include=set(Schedule.model_fields))),
            boxes=self.options.boxes,
            base_model=tuning,
        )

    def _base_model(self) -> Model | None:
        name = self.options.base_model
        if name is None:
            return None
        return Model.open(name if name == "starter" else self.raw.folder / Path(name).expanduser())

    def _target(self) -> Path | str | None:
        if self.options.target is None:
            folder = self.raw.folder / "imagesTs"
            return folder if any(folder.glob("[!.]*")) else None
        if self.options.target == "soft":
            return "soft"
        path = self.raw.folder / Path(self.options.target).expanduser()
        if not path.exists():
            raise FBPError(f"The target {path}, named in dataset.json, does not exist.")
        return path

    def _target_scans(self, target: Path | str) -> list[Case]:
        return find_cases(target, channels=self.raw.channel_count)

    def _read_ct(self, case: Case) -> sitk.Image:
        return case.read(self.raw.ct_channels)[self.raw.ct_channels[0]].image

    def _adaptation(self, training: Profile, target: Path | str | None) -> TrainingAdaptation:
        method = self.options.adaptation or ("fbp" if target else "none")
        adaptation = TrainingAdaptation(method=method, training=training)
        if self.options.match and method not in ("fbp", "gaussian"):
            raise FBPError('"match" needs a target, and the adaptation "fbp" or "gaussian".')
        if method == "blur":
            return adaptation.model_copy(update={"blur_sigma_mm": self.options.blur_sigma_mm})
        if method == "common":
            return adaptation.toward(Profile.soft())
        if method in ("none", "augment"):
            return adaptation
        is_profile = target is not None and names_profile(target)
        if target is None or (method == "histogram" and is_profile):
            raise FBPError(f'The adaptation "{method}" needs target scans: fill imagesTs, or set "target".')
        if method == "histogram":
            mean = np.mean([quantiles(stack_of(scan)) for scan in map(self._read_ct, self._target_scans(target))], 0)
            return adaptation.model_copy(update={"target_quantiles": tuple(mean.round(1).tolist())})
        if is_profile:
            measured = profile(target)
        else:
            cases = self._target_scans(target)
            results = thread_imap(lambda case: measure_scan(self._read_ct(case)), cases)
            measured = Profile.of(list(progress(results, "Measuring target scans", len(cases))))
        print("Target site:", *measured.describe(), sep="\n  ")
        adaptation = adaptation.model_copy(update={"matched": wanted_values(self.options.match, measured) or None})
        return adaptation.toward(measured) if measured.groups else adaptation

    def _configuration(self, spacings: NDArray[np.float64], shapes: NDArray[np.float64], shared: Json) -> Json:
        if shared:
            spacing = shared["spacing"]
        elif self.overwrite_target_spacing is not None:
            spacing = list(self.overwrite_target_spacing)
        elif self.options.spacing_mm:
            spacing = np.broadcast_to(self.options.spacing_mm, 3)[::-1].astype(float).tolist()
        else:
            spacing = np.maximum(np.median(spacings, 0), _PAPER_SPACING_MM).round(3).tolist()
        configuration: Json = {
            "data_identifier": self.generate_data_identifier(_CONFIGURATION),
            "preprocessor_name": "FBPPreprocessor",
            "batch_size": self.options.batch_size,
            "patch_size": [self.options.patch_size] * 3,
            "median_image_size_in_voxels": np.median(spacings * shapes / spacing, 0).round().tolist(),
            "spacing": spacing,
            "architecture": plan_architecture(self.options, spacing),
            "batch_dice": True,
        }
        configuration["normalization_schemes"], configuration["use_mask_for_norm"] = (
            self.determine_normalization_scheme_and_whether_mask_is_used_for_norm()
        )
        # nnU-Net's own name for linear resampling, so that its predictor treats scans as ours does.
        for kind in ("data", "seg", "probabilities"):
            configuration[f"resampling_fn_{kind}"] = "resample_torch_fornnunet"
            configuration[f"resampling_fn_{kind}_kwargs"] = {"is_seg": kind == "seg", "force_separate_z": False}
        return configuration | shared

    def _intensities(self, scans: Sequence[CaseFingerprint], adaptation: TrainingAdaptation) -> Json:
        """Return each channel's statistics. Unlike the fingerprint's, they are of the scans once adapted."""

        def adapted_samples(job: tuple[Case, CaseFingerprint]) -> list[Sample]:
            (case, found), samples = job, list(job[1].samples)
            filters = {number: adaptation.filter_for(measurement) for number, measurement in found.kernels.items()}
            if not (samples[0].size and (any(filters.values()) or adaptation.target_quantiles)):
                return samples
            channels, labels = self.raw.read(case)
            masks = stack_of(labels).slices
            labelled = np.flatnonzero(masks.any((1, 2)))
            few = labelled[:: -(-len(labelled) // _SAMPLED_SLICES)]
            for number, kernel_filter in filters.items():
                stack = stack_of(channels[number])
                spacing_mm, upright = (*stack.pixel_mm[::-1], stack.spacing_mm), tuple(np.eye(3).flat)
                part = Grid((len(few), *masks.shape[1:]), spacing_mm, (0, 0, 0), upright).image(stack.slices[few])
                adapted = adaptation.apply(part, kernel_filter, whole=channels[number])
                samples[number] = sample_of(sitk.GetArrayViewFromImage(adapted)[masks[few] > 0], self.raw)
            return samples

        by_scan = thread_imap(adapted_samples, zip(self.raw.cases, scans, strict=True))
        return {str(number): intensities(samples) for number, samples in enumerate(zip(*by_scan, strict=True))}


def _describe(adaptation: TrainingAdaptation, filters: Sequence[KernelFilter | None]) -> list[str]:
    sigmas = [found.sigma_mm for found in filters if found]
    if adaptation.method == "histogram":
        action = "Each training scan's histogram will be matched to the target's."
    elif adaptation.method == "augment":
        action = "No scan will be filtered. Training will vary the kernel, so that one model serves many sites."
    elif sigmas:
        sizes = " to ".join(dict.fromkeys(f"{sigma:.2f}" for sigma in (min(sigmas), max(sigmas))))
        action = f"{len(sigmas)} of {len(filters)} training scans will be smoothed in plane (σ = {sizes} mm)."
    elif adaptation.target:
        action = "No training scan is measurably sharper than the target, so none will be filtered."
    else:
        action = "No scan will be filtered."
    advice = "Predict with --adapt, which filters other kernels toward the model's."
    if not adaptation.training.groups:
        advice = "The model will not know its kernel, so --adapt will need a --reference."
    return ["Training site:", *(f"  {line}" for line in adaptation.training.describe()), action, advice]
