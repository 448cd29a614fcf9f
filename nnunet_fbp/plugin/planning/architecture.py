"""The network that FBPPlanner plans: a new one for a patch size, or a base model's."""

from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json
from nnunet_fbp.model.checkpoint import VNET
from nnunet_fbp.model.configuration import inherited
from nnunet_fbp.model.folder import Model
from nnunet_fbp.plugin.planning.options import Options

_SMALLEST_FEATURE_MAP = 4
_MOST_POOLINGS = 4  # Patch sizes are multiples of 2 to this power.
_WIDEST = 10  # times the first stage, as nnU-Net's 320 is of 32
# Weights mean nothing unless scans are turned, scaled and normalised as they were.
_PLANS_KEYS = (
    "image_reader_writer",
    "transpose_forward",
    "transpose_backward",
    "foreground_intensity_properties_per_channel",
)
_CONFIGURATION_KEYS = ("spacing", "patch_size", "architecture", "normalization", "use_mask", "resampling_fn")


def plan_architecture(options: Options, spacing_mm: list[float]) -> Json:
    """Return the plans' "architecture". Both networks have batch norm, which folds into the convolutions."""
    _, strides, kernels, _, _ = get_pool_and_conv_props(
        spacing_mm, [options.patch_size] * 3, _SMALLEST_FEATURE_MAP, _MOST_POOLINGS
    )
    shape = {
        "features_per_stage": [options.features * min(2**stage, _WIDEST) for stage in range(len(strides))],
        "kernel_sizes": [list(kernel) for kernel in kernels],
        "strides": [list(stride) for stride in strides],
    }
    return _vnet(shape) if options.network == "vnet" else _unet(shape)


def _vnet(shape: Json) -> Json:
    """Return V-Net's kernels of 5 wherever nnU-Net has 3, and its one, two and then three convolutions a stage."""
    kernels = [[2 * size - 1 for size in kernel] for kernel in shape["kernel_sizes"]]
    depths = [min(stage + 1, 3) for stage in range(len(kernels))]
    arguments = shape | {"kernel_sizes": kernels, "n_conv_per_stage": depths}
    return {"network_class_name": VNET, "arch_kwargs": arguments, "_kw_requires_import": []}


def _unet(shape: Json) -> Json:
    """Return nnU-Net's U-Net with one convolution, not two, on the largest feature maps.

    They cost the most time and hold the fewest weights.
    """
    stages = range(len(shape["strides"]))
    return {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": {
            **shape,
            "n_stages": len(stages),
            "conv_op": "torch.nn.modules.conv.Conv3d",
            "n_conv_per_stage": [1 if stage == 0 else 2 for stage in stages],
            "n_conv_per_stage_decoder": [1 if stage < 2 else 2 for stage in reversed(stages[:-1])],
            "conv_bias": False,
            "norm_op": "torch.nn.modules.batchnorm.BatchNorm3d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True, "momentum": 0.05},
            "dropout_op": None,
            "dropout_op_kwargs": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


def taken_from(base: Model, channels: int) -> tuple[Json, Json]:
    """Return what new plans, and their configuration, must share with a model whose weights they are to take."""
    configuration = base.configuration
    if len(configuration.patch_size) != 3 or configuration.previous_stage:
        raise FBPError(f"{base.folder} is 2-D or a cascade. Only a plain 3-D model can be fine-tuned.")
    if len(configuration.channels) != channels:
        raise FBPError(f"{base.folder} takes {len(configuration.channels)} channels, and the dataset has {channels}.")
    values = inherited(base.plans["configurations"], base.folds[0].configuration_name)
    return (
        {key: base.plans[key] for key in _PLANS_KEYS},
        {key: value for key, value in values.items() if key.startswith(_CONFIGURATION_KEYS)}
        | {"architecture": configuration.architecture},
    )
