"""Tiny stock nnU-Net model folders with random weights."""

import copy
import json

import numpy as np
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

LABELS = {"background": 0, "first": 1, "second": 2}
STATISTICS = {"mean": -100.0, "std": 400.0, "percentile_00_5": -900.0, "percentile_99_5": 300.0}


def _architecture(dimensions, residual, stages):
    depth = {"n_blocks_per_stage" if residual else "n_conv_per_stage": [1] * stages}
    return {
        "network_class_name": "dynamic_network_architectures.architectures.unet."
        + ("ResidualEncoderUNet" if residual else "PlainConvUNet"),
        "arch_kwargs": depth
        | {
            "n_stages": stages,
            "features_per_stage": [4, 8, 8][:stages],
            "conv_op": f"torch.nn.modules.conv.Conv{dimensions}d",
            "kernel_sizes": [[3] * dimensions] * stages,
            "strides": [[1] * dimensions] + [[2] * dimensions] * (stages - 1),
            "n_conv_per_stage_decoder": [1] * (stages - 1),
            "conv_bias": True,
            "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dimensions}d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "dropout_op": None,
            "dropout_op_kwargs": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


def stock_model(
    folder,
    *,
    patch=(16, 16, 16),
    spacing=(3.0, 2.0, 2.0),
    residual=False,
    stages=2,
    labels=LABELS,
    regions_order=None,
    schemes=("CTNormalization",),
    masked=False,
    reader="SimpleITKIO",
    transpose=(0, 1, 2),
    folds=1,
    cascade=False,
    trainer="nnUNetTrainer",
    gain=10.0,
    mirror_axes=None,
):
    configuration = {
        "patch_size": patch,
        "spacing": spacing,
        "preprocessor_name": "DefaultPreprocessor",
        "normalization_schemes": schemes,
        "use_mask_for_norm": [masked] * len(schemes),
        "architecture": _architecture(len(patch), residual, stages),
    }
    for kind, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        kwargs = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{kind}_kwargs"] = kwargs
    plans = {
        "dataset_name": "Dataset001_Toy",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": reader,
        "transpose_forward": transpose,
        "transpose_backward": np.argsort(transpose).tolist(),
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(i): STATISTICS for i in range(len(schemes))},
        "configurations": {
            "base": configuration,
            "used": {"inherits_from": "base"} | ({"previous_stage": "base"} if cascade else {}),
        },
    }
    dataset = {"channel_names": {str(i): "CT" for i in range(len(schemes))}, "labels": labels, "file_ending": ".nii.gz"}
    dataset |= {"regions_class_order": regions_order} if regions_order else {}
    return _with_weights(folder, plans, dataset, "used", folds, trainer, gain, mirror_axes)


def narrowed_model(folder, plans, dataset, name):
    """Someone's plans, with a few features in each stage."""
    plans = copy.deepcopy(plans)
    for values in plans["configurations"].values():
        if "architecture" in values:
            kwargs = values["architecture"]["arch_kwargs"]
            kwargs["features_per_stage"] = [4] * kwargs["n_stages"]
        elif "UNet_base_num_features" in values:
            values |= {"UNet_base_num_features": 4, "unet_max_num_features": 4}
    return _with_weights(folder, plans, dataset | {"file_ending": ".nii.gz"}, name)


def _with_weights(folder, plans, dataset, name, folds=1, trainer="nnUNetTrainer", gain=10.0, mirror_axes=None):
    manager = PlansManager(copy.deepcopy(plans))
    architecture = manager.get_configuration(name).configuration["architecture"]
    counts = (
        determine_num_input_channels(manager, name, dataset),
        manager.get_label_manager(dataset).num_segmentation_heads,
    )
    for fold in range(folds):
        torch.manual_seed(fold)
        network = get_network_from_plans(*architecture.values(), *counts)
        # Each head follows a feature of its own, so that every label turns up.
        weight = network.decoder.seg_layers[-1].weight.data
        weight[:4] = gain * torch.eye(*weight[:4].shape[:2]).reshape(weight[:4].shape)
        weight[4:] *= gain
        (folder / f"fold_{fold}").mkdir(parents=True)
        content = {
            "network_weights": network.state_dict(),
            "init_args": {"configuration": name, "device": torch.device("cpu")},
            "trainer_name": trainer,
            "inference_allowed_mirroring_axes": mirror_axes,
            "logging": {"losses": [np.float32(1), np.float64(2)]},
        }
        torch.save(content, folder / f"fold_{fold}/checkpoint_final.pth")
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    return folder
