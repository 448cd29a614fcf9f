"""FBPTrainer: nnU-Net's training on FBPPlanner's data, fit for a CPU."""

import os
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
from nnunet_fbp._support.files import Json, replacing
from nnunet_fbp._support.memory import keep_freed_memory
from nnunet_fbp.model.checkpoint import as_attachment, build_network
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.model.folder import ATLAS_KEY
from nnunet_fbp.model.plans import PluginPlans
from nnunet_fbp.plugin import workspace
from nnunet_fbp.plugin.training import cpu
from nnunet_fbp.plugin.training.finetuning import load_weights, take_over_loading
from nnunet_fbp.plugin.training.kernel_augmentation import with_kernel_transform
from nnunet_fbp.plugin.training.optimizer import Muon
from nnunet_fbp.plugin.training.strong_augmentation import strong_transforms
from nnunet_fbp.plugin.training.validation import Preprocessed
from nnunet_fbp.predict.engines.conversion import Network
from nnunet_fbp.predict.engines.ensemble import Ensemble
from nnunet_fbp.predict.engines.loading import load_engine
from nnunet_fbp.predict.inputs import LoadedModel
from nnunet_fbp.predict.settings import Options

_LEARNING_RATE = 6e-3
_FINE_TUNING_RATE = 5e-4
_WEIGHT_DECAY = 0.03
_FREEZE_NORM_AFTER = 0.3  # of the epochs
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
        take_over_loading(lambda network: network is self.network, self._load_pretrained)
        self.initial_lr = schedule.learning_rate or (_FINE_TUNING_RATE if self._base else _LEARNING_RATE)
        self.weight_decay = _WEIGHT_DECAY
        self.save_every = 1
        self._reseed()

    def _reseed(self) -> None:
        if self._schedule.seed is not None:
            fold = self.fold if isinstance(self.fold, int) else 0
            parts = [self._schedule.seed, self.local_rank, self.current_epoch, fold]
            seed = np.random.SeedSequence(parts).generate_state(1)
            np.random.seed(seed)
            torch.manual_seed(int(seed[0]))

    def _load_pretrained(self, path: Path) -> None:
        with_heads = bool(self._base and self._base.same_labels)
        load_weights(self._bare_network(), path, with_heads=with_heads)
        self.print_to_log_file(f"Starting from pretrained weights, with {'their' if with_heads else 'new'} heads.")
        self._lacks_base_weights = False

    def _bare_network(self) -> torch.nn.Module:
        """Return the network without the wrappers of training."""
        module: torch.nn.Module = self.network.module if self.is_ddp else self.network
        return getattr(module, "_orig_mod", module)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, PolyLRScheduler]:
        """Return Muon on nnU-Net's schedule. Its SGD needs more steps than a CPU user can give."""
        # This is nnU-Net's only call between building the network and wrapping it for several GPUs.
        self.network.to(memory_format=torch.channels_last_3d)
        precision = torch.bfloat16 if hardware.has_bf16(self.device) else torch.float32
        if self.device.type == "cpu":
            cpu.keep_channels_last(self.network)
            if precision == torch.bfloat16:
                cpu.compute_in_bf16(self.network)
        optimizer = Muon(self.network.parameters(), self.initial_lr, self.weight_decay, precision)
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
        if self._base or self.current_epoch >= _FREEZE_NORM_AFTER * self.num_epochs:
            for module in self.network.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()

    def get_dataloaders(self) -> Any:
        """Leave a CPU's cores to the network, unless the user has set the number of loaders."""
        if self.device.type != "cpu" or _LOADERS in os.environ:
            return super().get_dataloaders()
        os.environ[_LOADERS] = str(cpu_count() // _CORES_PER_LOADER)
        try:
            return super().get_dataloaders()
        finally:
            del os.environ[_LOADERS]

    def get_training_transforms(self, *args: Any, **kwargs: Any) -> Any:
        """Add to nnU-Net's augmentation what the plans ask for."""
        transforms, configuration = super().get_training_transforms(*args, **kwargs), self._configuration()
        if self._schedule.augmentation == "strong":
            transforms.transforms = strong_transforms(transforms.transforms, configuration)
        if self._varies_kernel:
            transforms.transforms = with_kernel_transform(transforms.transforms, configuration)
        return transforms

    def on_train_start(self) -> None:
        """Build the fold's atlas from its training cases. Every checkpoint then carries it."""
        if self._lacks_base_weights and self.current_epoch == 0:
            raise FBPError("These plans fine-tune a base_model. Give its checkpoint with -pretrained_weights.")
        super().on_train_start()
        if ATLAS_KEY not in self.my_init_kwargs:
            try:
                atlas = self._preprocessed().atlas(self.do_split()[0], self._configuration().labels.by_name)
            except AtlasError as error:
                self.print_to_log_file(f"The model will have no atlas. {error}")
                return
            self.my_init_kwargs[ATLAS_KEY] = as_attachment(atlas.to_bytes())
            unlimited = f" It puts no limit on {', '.join(atlas.unlimited)}." if atlas.unlimited else ""
            self.print_to_log_file(f"Built an atlas from {atlas.scans} training scans.{unlimited}")

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """Predict the validation cases as nnUNetv2_predict_fbp would, and score them as nnU-Net does."""
        output, data = Path(self.output_folder, "validation"), self._preprocessed()
        model = self._loaded(Options(save_probabilities=save_probabilities))
        names, ranks = self.do_split()[1], distributed.get_world_size() if self.is_ddp else 1
        for first in range(0, len(names), ranks * _CASES_BETWEEN_BARRIERS):
            for name in names[first + self.local_rank : first + ranks * _CASES_BETWEEN_BARRIERS : ranks]:
                self.print_to_log_file(f"predicting {name}")
                data.predict(model, name, output)
            if self.is_ddp:
                distributed.barrier()
        if self.local_rank == 0:
            labels = self.label_manager
            metrics = compute_metrics_on_folder(
                str(data.truth_folder),
                str(output),
                str(output / "summary.json"),
                self.plans_manager.image_reader_writer_class(),
                data.ending,
                labels.foreground_regions if labels.has_regions else labels.foreground_labels,
                labels.ignore_label,
                num_processes=max(1, cpu_count() // _CORES_PER_LOADER),
            )
            self.logger.log_summary("final_val/foreground_dice", metrics["foreground_mean"]["Dice"])
            self.print_to_log_file("Mean Validation Dice: ", metrics["foreground_mean"]["Dice"])

    def _configuration(self) -> Configuration:
        return Configuration.from_plans(self.plans_manager.plans, self.configuration_name, self.dataset_json)

    def _preprocessed(self) -> Preprocessed:
        return Preprocessed(Path(self.preprocessed_dataset_folder), self.dataset_json["file_ending"])

    def _loaded(self, options: Options) -> LoadedModel:
        """Return a plain copy of the network, as the pipeline takes it."""
        configuration, weights = self._configuration(), self._bare_network().state_dict()
        content = {"network_weights": weights, "trainer_name": type(self).__name__, "init_args": self.my_init_kwargs}
        build = partial(build_network, content, configuration, self.plans_manager.plans, self.dataset_json)
        engine = load_engine(Network(build, (configuration.input_count, *configuration.patch_size)), str(self.device))
        stored = self.my_init_kwargs.get(ATLAS_KEY)
        atlases = [] if stored is None else [Atlas.from_bytes(stored.cpu().numpy().tobytes())]
        # The data are preprocessed already, in the orientation that the network was trained on.
        settings = replace(options.resolve(configuration), turn=False, find_orientation=False)
        return LoadedModel(configuration, settings, Ensemble([engine]), atlases)

    def save_checkpoint(self, filename: str) -> None:
        """Write a checkpoint whole, so that a run that is killed can always continue."""
        if self.local_rank == 0 and not self.disable_checkpointing:
            with replacing(Path(filename)) as path:
                super().save_checkpoint(str(path))

    def plot_network_architecture(self) -> None:
        """Draw nothing: nnU-Net's drawing needs a package that it does not install."""
