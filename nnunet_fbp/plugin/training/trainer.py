"""FBPTrainer: nnU-Net's training on FBPPlanner's data, fit for a CPU."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import distributed
from torch.nn.modules.batchnorm import _BatchNorm

from atlas import Atlas, AtlasError
from nnunet_fbp._support import hardware
from nnunet_fbp._support.cores import cpu_count
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, replacing, write_json
from nnunet_fbp._support.memory import keep_freed_memory
from nnunet_fbp.model.checkpoint import as_attachment, build_network
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.model.folder import ATLAS_KEY, Model
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.model.plans import PluginPlans
from nnunet_fbp.plugin import workspace
from nnunet_fbp.plugin.training import cpu
from nnunet_fbp.plugin.training.batches import Batches
from nnunet_fbp.plugin.training.finetuning import fit_heads, inherited_atlas, load_weights, take_over_loading
from nnunet_fbp.plugin.training.kernel_augmentation import with_kernel_transform
from nnunet_fbp.plugin.training.optimizer import Muon
from nnunet_fbp.plugin.training.schedule import FOLDS, Clock, small_split
from nnunet_fbp.plugin.training.validation import Preprocessed
from nnunet_fbp.predict.devices.choosing import load_runner
from nnunet_fbp.predict.engines.conversion import Network
from nnunet_fbp.predict.inputs import LoadedModel
from nnunet_fbp.predict.settings import Options

_LEARNING_RATES = {"muon": (6e-3, 5e-4), "sgd": (1e-2, 1e-3)}  # from scratch, and in fine-tuning
_MUON_DECAY = 0.03
_FREEZE_NORM_AFTER = 0.3  # of the epochs
_SECONDS_BETWEEN_PLOTS = 120
_LOADERS = "nnUNet_n_proc_DA"
_CASES_BETWEEN_BARRIERS = 20  # as in nnU-Net. GPUs that drift further apart run into the timeout of NCCL.
_CORES_PER_LOADER = 4  # On a CPU, the network needs most of the cores itself.
_CUDA = torch.device("cuda")


class FBPTrainer(nnUNetTrainer):
    """Trains without mirroring, in channels-last bfloat16, and only on data adapted as the plans say."""

    # nnU-Net records the arguments by introspection, so the signature must stay its own.
    def __init__(
        self, plans: Json, configuration: str, fold: int | str, dataset_json: Json, device: torch.device = _CUDA
    ) -> None:
        if device.type == "cuda":
            device = hardware.choose_device()
        if device.type == "cpu":
            torch.set_num_threads(cpu_count())  # nnU-Net has set one thread, expecting a GPU.
            keep_freed_memory()
        # The model folder travels to other people, and these sections name paths and cases.
        dataset_json = {key: value for key, value in dataset_json.items() if key not in ("fbp", "dataset")}
        super().__init__(workspace.plans_for_training(plans), configuration, fold, dataset_json, device)
        plans = self.plans_manager.plans
        workspace.check_same_plans(Path(self.output_folder_base), plans)
        workspace.check_preprocessed(
            Path(self.preprocessed_dataset_folder),
            workspace.data_digest(plans, self.configuration_manager.configuration),
        )
        section = PluginPlans.model_validate(plans["fbp"])
        self._schedule = schedule = section.schedule
        self.num_epochs = schedule.epochs
        self.num_iterations_per_epoch = schedule.steps_per_epoch
        self.num_val_iterations_per_epoch = max(1, schedule.steps_per_epoch // 10)
        self.oversample_foreground_percent = schedule.organ_share
        self.probabilistic_oversampling = True
        self._base, self._varies_kernel = section.base_model, section.adaptation.method == "augment"
        self._lacks_base_weights = bool(self._base)
        self._heads_to_fit: list[int | None] = []
        take_over_loading(lambda network: network is self.network, self._load_pretrained)
        self.initial_lr = schedule.learning_rate or _LEARNING_RATES[schedule.optimizer][bool(self._base)]
        self._clock = Clock(schedule.minutes, schedule.epochs) if schedule.minutes else None
        self.save_every, self._plotted = 1, time.monotonic()
        self.logger.plot_progress_png = partial(self._plot_seldom, self.logger.plot_progress_png)
        self._reseed()

    @property
    def _rank(self) -> int:
        """This process's number among all of the run, on whatever computer."""
        return distributed.get_rank() if self.is_ddp else 0

    def _reseed(self) -> None:
        if self._schedule.seed is not None:
            fold = self.fold if isinstance(self.fold, int) else 0
            parts = [self._schedule.seed, self._rank, self.current_epoch, fold]
            seed = np.random.SeedSequence(parts).generate_state(1)
            np.random.seed(seed)
            torch.manual_seed(int(seed[0]))

    def _load_pretrained(self, path: Path) -> None:
        outputs = range(self.label_manager.num_segmentation_heads)
        base = self._base
        heads = list(outputs if base and base.same_labels else base.heads if base else ())
        is_whole = load_weights(self._bare_network(), path, heads)
        self._heads_to_fit = heads if any(heads) and not is_whole else []
        kept = sum(head is not None for head in heads)
        self.print_to_log_file(
            f"Starting from pretrained weights, with their heads for {kept} of {len(outputs)} outputs."
        )
        self._lacks_base_weights = False

    def _base_model(self) -> Model | None:
        """Return the model that the plans fine-tune, if it is at hand."""
        path = workspace.base_checkpoint(self.plans_manager.plans) if self._base else None
        return Model.open(path.parents[1], [path.parent.name.removeprefix("fold_")], path.name) if path else None

    def _bare_network(self) -> torch.nn.Module:
        """Return the network without the wrappers of training."""
        module: torch.nn.Module = self.network.module if self.is_ddp else self.network
        return getattr(module, "_orig_mod", module)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, PolyLRScheduler]:
        """Return Muon or nnU-Net's SGD, on nnU-Net's schedule."""
        # This is nnU-Net's only call between building the network and wrapping it for several GPUs.
        self.network.to(memory_format=torch.channels_last_3d)
        precision = torch.bfloat16 if hardware.has_bf16(self.device) else torch.float32
        if self.device.type == "cpu":
            cpu.keep_channels_last(self.network)
            if precision == torch.bfloat16:
                cpu.compute_in_bf16(self.network)
        elif self._configuration().normalises_tiles:  # torch's instance norm would turn each feature map back.
            self.network.to(memory_format=torch.contiguous_format)
        if self._schedule.optimizer == "sgd":
            return super().configure_optimizers()  # type: ignore[no-any-return]
        optimizer = Muon(self.network.parameters(), self.initial_lr, _MUON_DECAY, precision)
        return optimizer, PolyLRScheduler(optimizer, self.initial_lr, self.num_epochs)

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:  # noqa: N802
        """Turn mirroring off. A small patch tells left from right only by how the anatomy is handed."""
        *rest, _ = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        self.inference_allowed_mirroring_axes = None
        return *rest, None

    def on_train_epoch_start(self) -> None:
        """Freeze batch norm early. A few small patches have statistics unlike those of prediction."""
        super().on_train_epoch_start()
        self._reseed()
        if self._clock:
            self._plan_epoch(self._clock)
        if self._base or self.current_epoch >= _FREEZE_NORM_AFTER * self.num_epochs:
            for module in self.network.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()

    def _plan_epoch(self, clock: Clock) -> None:
        """Set an epoch's steps by the time left. Its end is timed here, so that writing its checkpoint counts."""
        starts, ends = (self.logger.get_value(f"epoch_{kind}_timestamps", None) for kind in ("start", "end"))
        if clock.has_started:
            ends[-1] = starts[-1]
        steps = clock.steps(np.subtract(ends, starts[: len(ends)]).tolist())
        steps = min(self._gathered(steps))
        self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = steps, max(1, steps // 30)
        self.print_to_log_file(f"Steps: {steps}")

    def _gathered(self, value: int) -> list[int]:
        """Return a number from every GPU of the run."""
        values = [value] * (distributed.get_world_size() if self.is_ddp else 1)
        if self.is_ddp:
            distributed.all_gather_object(values, value)
        return values

    def do_split(self) -> Any:
        """Make a split of fewer cases than nnU-Net's five folds need."""
        names, path = self._preprocessed().names, Path(self.preprocessed_dataset_folder_base, "splits_final.json")
        if len(names) < FOLDS and not path.exists():
            write_json(small_split(names), path)
        return super().do_split()

    def get_dataloaders(self) -> Any:
        """Return our batches for strong augmentation. nnU-Net's loaders leave a CPU's cores to the network."""
        if self._schedule.augmentation == "strong":
            how = self.batch_size, self._schedule.organ_share, self._get_deep_supervision_scales()
            batches = Batches(self._configuration(), *how, self.label_manager.ignore_label, self._varies_kernel)
            training, validation = self.get_tr_and_val_datasets()
            return batches.of(training, self.device, augmented=True), batches.of(
                validation, self.device, augmented=False
            )
        if self.device.type != "cpu" or _LOADERS in os.environ:
            return super().get_dataloaders()
        os.environ[_LOADERS] = str(cpu_count() // _CORES_PER_LOADER)
        try:
            return super().get_dataloaders()
        finally:
            del os.environ[_LOADERS]

    def get_training_transforms(self, *args: Any, **kwargs: Any) -> Any:
        """Add to nnU-Net's augmentation the change of kernel, if the plans ask for it."""
        transforms, configuration = super().get_training_transforms(*args, **kwargs), self._configuration()
        if self._varies_kernel:
            transforms.transforms = with_kernel_transform(transforms.transforms, configuration)
        return transforms

    def on_train_start(self) -> None:
        """Take the base's weights, and give the fold its atlas. Every checkpoint then carries that."""
        base = self._base_model() if self.current_epoch == 0 else None
        if self._lacks_base_weights and self.current_epoch == 0:
            if base is None:
                raise FBPError("The base_model is no longer where it was planned. Give it with -pretrained_weights.")
            if not self.was_initialized:
                self.initialize()
            self._load_pretrained(base.folds[0].path)
        super().on_train_start()
        if self._heads_to_fit and not (self.label_manager.has_regions or self.is_ddp):
            fit_heads(self._bare_network(), self.dataloader_train, self._heads_to_fit, self.label_manager.ignore_label)
        if ATLAS_KEY not in self.my_init_kwargs and (atlas := self._atlas(base)):
            self.my_init_kwargs[ATLAS_KEY] = as_attachment(atlas.to_bytes())
            unlimited = f" It puts no limit on {', '.join(atlas.unlimited)}." if atlas.unlimited else ""
            self.print_to_log_file(f"The model has an atlas from {atlas.scans} training scans.{unlimited}")

    def _atlas(self, base: Model | None) -> Atlas | None:
        names, labels = sorted(set(self.do_split()[0])), self._configuration().labels
        try:
            inherited = base and inherited_atlas(base, labels, len(names))
            return inherited or self._preprocessed().atlas(names, labels.by_name)
        except AtlasError as error:
            self.print_to_log_file(f"The model will have no atlas. {error}")
            return None

    def _plot_seldom(self, plot: Callable[[str], None], folder: str) -> None:
        """nnU-Net's plot takes seconds, which is as long as a short epoch."""
        if time.monotonic() - self._plotted > _SECONDS_BETWEEN_PLOTS or self.current_epoch == self.num_epochs - 1:
            plot(folder)
            self._plotted = time.monotonic()

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """Predict the validation cases as nnUNetv2_predict_fbp would, and score them as nnU-Net does."""
        output, data = Path(self.output_folder, "validation"), self._preprocessed()
        model = self._trained(Options(save_probabilities=save_probabilities))
        names, ranks = self.do_split()[1], distributed.get_world_size() if self.is_ddp else 1
        for first in range(0, len(names), ranks * _CASES_BETWEEN_BARRIERS):
            for name in names[first + self._rank : first + ranks * _CASES_BETWEEN_BARRIERS : ranks]:
                self.print_to_log_file(f"predicting {name}")
                data.predict(model, name, output)
            if self.is_ddp:
                distributed.barrier()
        if self._rank == 0:
            labels, added = self.label_manager, self._base.added_labels.values() if self._base else ()
            metrics = compute_metrics_on_folder(
                str(data.truth_folder),
                str(output),
                str(output / "summary.json"),
                self.plans_manager.image_reader_writer_class(),
                data.ending,
                labels.foreground_regions
                if labels.has_regions
                else [v for v in labels.foreground_labels if v not in added],
                labels.ignore_label,
                num_processes=max(1, cpu_count() // _CORES_PER_LOADER),
            )
            self.logger.log_summary("final_val/foreground_dice", metrics["foreground_mean"]["Dice"])
            self.print_to_log_file("Mean Validation Dice: ", metrics["foreground_mean"]["Dice"])
            if (base := self._base_model()) and (unseen := sorted(set(names) - set(self.do_split()[0]))):
                self._compare_with(base, model, unseen)

    def _compare_with(self, base: Model, tuned: LoadedModel, names: list[str]) -> None:
        before = self._loaded(Options(), partial(base.network, base.folds[0]), base.configuration.labels, base.atlases)
        for line in self._preprocessed().compare(before, tuned, names):
            self.print_to_log_file(line)

    def _configuration(self) -> Configuration:
        return Configuration.from_plans(self.plans_manager.plans, self.configuration_name, self.dataset_json)

    def _preprocessed(self) -> Preprocessed:
        completed = (
            workspace.completed_folder(self.plans_manager.plans) if self._base and self._base.added_labels else None
        )
        return Preprocessed(Path(self.preprocessed_dataset_folder), self.dataset_json["file_ending"], completed)

    def _trained(self, options: Options) -> LoadedModel:
        """Return a plain copy of the network, as the pipeline takes it."""
        configuration, weights = self._configuration(), self._bare_network().state_dict()
        content = {"network_weights": weights, "trainer_name": type(self).__name__, "init_args": self.my_init_kwargs}
        build = partial(build_network, content, configuration, self.plans_manager.plans, self.dataset_json)
        stored = self.my_init_kwargs.get(ATLAS_KEY)
        atlases = [] if stored is None else [Atlas.from_bytes(stored.cpu().numpy().tobytes())]
        return self._loaded(options, build, configuration.labels, atlases)

    def _loaded(
        self, options: Options, build: Callable[[], torch.nn.Module], labels: Labels, atlases: list[Atlas]
    ) -> LoadedModel:
        configuration = replace(self._configuration(), labels=labels)
        # The data are preprocessed already, in the orientation that the network was trained on.
        settings = replace(options.resolve(configuration), turn=False, find_orientation=False)
        networks = [Network(build, (configuration.input_count, *configuration.patch_size))]
        return LoadedModel.of(configuration, settings, load_runner(networks, str(self.device)), atlases)

    def save_checkpoint(self, filename: str) -> None:
        """Write a checkpoint whole, so that a run that is killed can always continue."""
        if filename.endswith(".safetensors"):  # nnU-Net writes those whole itself.
            super().save_checkpoint(filename)
        elif self._rank == 0 and not self.disable_checkpointing:
            with replacing(Path(filename)) as path:
                super().save_checkpoint(str(path))

    def plot_network_architecture(self) -> None:
        """Draw nothing: nnU-Net's drawing needs a package that it does not install."""
