"""FBPPlanner: measures both sites' kernels, and plans one small-patch 3-D configuration."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from numpy.typing import NDArray

from nnunet_fbp.adaptation import measure, names_profile, profile, stack_of
from nnunet_fbp.batch import progress
from nnunet_fbp.datasets import Dataset
from nnunet_fbp.errors import FBPError
from nnunet_fbp.files import Json, read_json, validate, write_json
from nnunet_fbp.kernel.filtering import KernelFilter
from nnunet_fbp.kernel.histogram import quantiles
from nnunet_fbp.kernel.profile import Profile
from nnunet_fbp.plugin import workspace
from nnunet_fbp.plugin.architecture import plan_architecture
from nnunet_fbp.plugin.census import Facts, Sample, intensities, sample_of, take_census
from nnunet_fbp.plugin.finetuning import taken_from
from nnunet_fbp.plugin.options import Options, Schedule
from nnunet_fbp.plugin.treatment import Treatment
from nnunet_fbp.predict.model import PLANS_VERSION, Model
from nnunet_fbp.scans.cases import Case, find_cases
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.threads import thread_imap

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
        self.raw = Dataset.open(self.raw_dataset_folder)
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
        facts = list(take_census(self.raw).values())
        measurements = [fact.kernels[self.raw.ct_channels[0]] for fact in facts]
        treatment = self._treatment(Profile.of(measurements), target)
        filters = list(map(treatment.filter_for, measurements))
        spacings, shapes = np.array([fact.grid.turned("LPS") for fact in facts]).swapaxes(0, 1)
        configuration = self._configuration(spacings, shapes, shared_configuration)
        statistics = {} if base else self._intensities(facts, treatment, filters)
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
            "fbp": {
                "version": PLANS_VERSION,
                "adaptation": treatment.model_dump(mode="json"),
                "profile": treatment.trained_profile().model_dump(mode="json"),
                "schedule": self.options.model_dump(include=set(Schedule.model_fields)),
                "boxes": self.options.boxes,
            },
        }
        if base:
            self.plans["fbp"]["base_model"] = {"same_labels": base.configuration.labels == self.raw.labels}
            if base.configuration.orientation is None:  # It takes scans as they are stored.
                self.plans["fbp"]["profile"]["orientation"] = treatment.training.orientation
        write_json(
            read_json(self.raw.folder / "dataset.json"),
            workspace.preprocessed_folder(self.dataset_name) / "dataset.json",
        )
        path = workspace.save_plans(self.plans)
        spacing = " × ".join(f"{mm:g}" for mm in configuration["spacing"][::-1])
        print(*_describe(treatment, filters), sep="\n")
        patch = " × ".join(map(str, configuration["patch_size"][::-1]))
        print(f"The network will see patches of {patch} voxels at {spacing} mm.\nPlans: {path}")
        if base:
            print(f"Train with -pretrained_weights {shlex.quote(str(base.folds[0].path))}")
        return self.plans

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

    def _treatment(self, training: Profile, target: Path | str | None) -> Treatment:
        method = self.options.adaptation or ("fbp" if target else "none")
        treatment = Treatment(method=method, training=training)
        if method == "blur":
            return treatment.model_copy(update={"blur_sigma_mm": self.options.blur_sigma_mm})
        if method == "common":
            return treatment.toward(Profile.soft())
        if method in ("none", "augment"):
            return treatment
        is_profile = target is not None and names_profile(target)
        if target is None or (method == "histogram" and is_profile):
            raise FBPError(f'The adaptation "{method}" needs target scans: fill imagesTs, or set "target".')
        if method == "histogram":
            mean = np.mean([quantiles(stack_of(scan)) for scan in map(self._read_ct, self._target_scans(target))], 0)
            return treatment.model_copy(update={"target_quantiles": tuple(mean.round(1).tolist())})
        if is_profile:
            measured = profile(target)
        else:
            cases = self._target_scans(target)
            results = thread_imap(lambda case: measure(self._read_ct(case)), cases)
            measured = Profile.of(list(progress(results, "Measuring target scans", len(cases))))
        print("Target site:", *measured.describe(), sep="\n  ")
        return treatment.toward(measured) if measured.groups else treatment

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
            configuration[f"resampling_fn_{kind}_kwargs"] = {
                "is_seg": kind == "seg",
                "force_separate_z": False,
            }
        return configuration | shared

    def _intensities(
        self, facts: Sequence[Facts], treatment: Treatment, filters: Sequence[KernelFilter | None]
    ) -> Json:
        """Return each channel's statistics. Unlike the fingerprint's, they are of the scans once adapted."""

        def adapted_sample(case: Case, plain: Sample, kernel_filter: KernelFilter | None) -> Sample:
            if not (plain.size and (kernel_filter or treatment.target_quantiles)):
                return plain
            scan, labels = self.raw.read_ct(case)
            stack, masks = stack_of(scan), stack_of(labels).slices
            labelled = np.flatnonzero(masks.any((1, 2)))
            few = labelled[:: -(-len(labelled) // _SAMPLED_SLICES)]
            spacing_mm, upright = (*stack.pixel_mm[::-1], stack.thickness_mm), tuple(np.eye(3).flat)
            part = Grid((len(few), *masks.shape[1:]), spacing_mm, (0, 0, 0), upright).image(stack.slices[few])
            adapted = treatment.apply(part, kernel_filter, whole=scan)
            return sample_of(sitk.GetArrayViewFromImage(adapted)[masks[few] > 0], self.raw)

        channels, first = list(zip(*(fact.samples for fact in facts), strict=True)), self.raw.ct_channels[0]
        jobs = zip(self.raw.cases, channels[first], filters, strict=True)
        channels[first] = tuple(thread_imap(lambda job: adapted_sample(*job), jobs))
        return {str(number): intensities(samples) for number, samples in enumerate(channels)}


def _describe(treatment: Treatment, filters: Sequence[KernelFilter | None]) -> list[str]:
    sigmas = [found.sigma_mm for found in filters if found]
    if treatment.method == "histogram":
        action = "Each training scan's histogram will be matched to the target's."
    elif treatment.method == "augment":
        action = "No scan will be filtered. Training will vary the kernel, so that one model serves many sites."
    elif sigmas:
        sizes = " to ".join(dict.fromkeys(f"{sigma:.2f}" for sigma in (min(sigmas), max(sigmas))))
        action = f"{len(sigmas)} of {len(filters)} training scans will be smoothed in plane (σ = {sizes} mm)."
    elif treatment.target:
        action = "No training scan is measurably sharper than the target, so none will be filtered."
    else:
        action = "No scan will be filtered."
    advice = "Predict with --adapt, which filters other kernels toward the model's."
    if not treatment.training.groups:
        advice = "The model will not know its kernel, so --adapt will need a --reference."
    return ["Training site:", *(f"  {line}" for line in treatment.training.describe()), action, advice]
