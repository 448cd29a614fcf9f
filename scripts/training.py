"""Training for the studies: one preprocessed dataset, and any number of runs on it, each of which resumes."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from common import DATASET, LABELS
from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints, plan_experiments, preprocess
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from nnunet_fbp._support.cores import cpu_count
from nnunet_fbp._support.files import Json, read_json, write_json
from nnunet_fbp.model.checkpoint import read_checkpoint
from nnunet_fbp.model.folder import CHECKPOINT
from nnunet_fbp.predict.devices.choosing import find_device
from nnunet_fbp.simulation.sites import Labelled
from nnunet_fbp.workflows.workspace import Workspace

Weights = dict[str, torch.Tensor]
STRONG = {"adaptation": "none", "augmentation": "strong", "seed": 0}


def prepared(
    folder: Path, cases: Callable[[], Mapping[str, Labelled]], options: Json, labels: Mapping[str, int] = LABELS
) -> Workspace:
    """Return a workspace with its dataset planned and preprocessed."""
    workspace = Workspace(folder)
    os.environ.update(workspace.environment)
    if not (folder / "preprocessed" / DATASET / "gt_segmentations").exists():
        workspace.write_dataset(DATASET, cases(), labels, STRONG | options)
        extract_fingerprints([1], "FBPFingerprintExtractor", cpu_count())
        preprocess([1], plan_experiments([1], "FBPPlanner"), ["3d_fullres"], [cpu_count()])
    return workspace


def trained(
    workspace: Workspace,
    name: str,
    schedule: Json,
    *,
    batch_size: int = 2,
    copies: Callable[[str], int] = lambda case: 1,
    atlas: bool = False,
) -> Path:
    """Return the folder of a run on every case, each of which is drawn as often as it has `copies`."""
    os.environ.update(workspace.environment)
    folder, model = workspace.folder / "preprocessed" / DATASET, workspace.model(DATASET, name)
    if not (model / "fold_0" / CHECKPOINT).exists():
        plans = read_json(folder / "FBPPlans.json") | {"plans_name": name}
        plans["fbp"]["schedule"] |= schedule
        plans["configurations"]["3d_fullres"]["batch_size"] = batch_size
        write_json(plans, folder / f"{name}.json")
        resume = any(model.glob("fold_0/checkpoint_*"))
        trainer = get_trainer_from_args(
            "1", "3d_fullres", 0, "FBPTrainer", name, resume, torch.device(find_device(None))
        )
        cases = [path.name.removesuffix(".nii.gz") for path in sorted(folder.glob("gt_segmentations/*"))]
        trainer.do_split = lambda: ([case for case in cases for _ in range(copies(case))], cases[:1])
        if not atlas:
            trainer._atlas = lambda base: None
        torch.backends.cudnn.benchmark = True
        maybe_load_checkpoint(trainer, resume, False)
        trainer.run_training()
    return model


def stock_plans(spacing_mm: float, patch: Sequence[int], features: Sequence[int], window_hu: Sequence[int]) -> Json:
    """Return plans as nnU-Net's planner writes them for isotropic CT."""
    stages = len(features)
    arguments = {
        "n_stages": stages,
        "features_per_stage": list(features),
        "conv_op": "torch.nn.modules.conv.Conv3d",
        "kernel_sizes": [[3] * 3] * stages,
        "strides": [[1] * 3] + [[2] * 3] * (stages - 1),
        "n_conv_per_stage": [2] * stages,
        "n_conv_per_stage_decoder": [2] * (stages - 1),
        "conv_bias": True,
        "norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    configuration = {
        "data_identifier": "nnUNetPlans_3d_fullres",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "patch_size": list(patch),
        "spacing": [spacing_mm] * 3,
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": arguments,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }
    for kind, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        kwargs = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{kind}_kwargs"] = kwargs
    statistics = {"percentile_00_5": window_hu[0], "percentile_99_5": window_hu[1], "mean": -100, "std": 350}
    return {
        "dataset_name": DATASET,
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "NibabelIOWithReorient",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {"0": statistics},
        "configurations": {"3d_fullres": configuration},
    }


def save_model(
    folder: Path, plans: Json, labels: Mapping[str, int], weights: Weights | None = None, trainer: str = "nnUNetTrainer"
) -> Path:
    """Write a plain nnU-Net model, by default with random weights."""
    dataset = {"channel_names": {"0": "CT"}, "labels": {"background": 0, **labels}, "file_ending": ".nii.gz"}
    write_json(plans, folder / "plans.json")
    write_json(dataset, folder / "dataset.json")
    content = {
        "network_weights": weights or random_weights(plans, len(labels) + 1),
        "init_args": {"configuration": "3d_fullres"},
        "trainer_name": trainer,
        "inference_allowed_mirroring_axes": None,
    }
    (folder / "fold_0").mkdir(exist_ok=True)
    torch.save(content, folder / "fold_0" / CHECKPOINT)
    return folder.resolve()


def random_weights(plans: Json, classes: int, gain: float = 1) -> Weights:
    """Return a new network's weights, with its logits multiplied by `gain`."""
    torch.manual_seed(0)
    network = get_network_from_plans(*plans["configurations"]["3d_fullres"]["architecture"].values(), 1, classes)
    for head in network.decoder.seg_layers:
        head.weight.data *= gain
    return network.state_dict()


def weights_of(model: Path) -> Weights:
    """Return a model's weights in half precision. A layer is listed under several names, which go on sharing it."""
    weights = read_checkpoint(model / "fold_0" / CHECKPOINT)["network_weights"]
    unique = {own.data_ptr(): own.half().contiguous() if own.ndim > 1 else own for own in weights.values()}
    return {name: unique[own.data_ptr()] for name, own in weights.items()}
