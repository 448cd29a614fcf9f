"""The network that FBPPlanner plans for a patch size."""

from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from nnunet_fbp.files import Json
from nnunet_fbp.plugin.options import Options

_SMALLEST_FEATURE_MAP = 4
_MOST_POOLINGS = 4  # Patch sizes are multiples of 2 to this power.
_WIDEST = 10  # times the first stage, as nnU-Net's 320 is of 32


def plan_architecture(options: Options, spacing_mm: list[float]) -> Json:
    """Return the plans' "architecture": nnU-Net's U-Net, made cheap to run on a CPU.

    Batch norm folds into the convolutions at prediction. The largest feature maps, which cost the most
    time and hold the fewest weights, get one convolution where nnU-Net has two.
    """
    _, strides, kernels, _, _ = get_pool_and_conv_props(
        spacing_mm, [options.patch_size] * 3, _SMALLEST_FEATURE_MAP, _MOST_POOLINGS
    )
    stages = range(len(strides))
    return {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": {
            "n_stages": len(stages),
            "features_per_stage": [options.features * min(2**stage, _WIDEST) for stage in stages],
            "conv_op": "torch.nn.modules.conv.Conv3d",
            "kernel_sizes": [list(kernel) for kernel in kernels],
            "strides": [list(stride) for stride in strides],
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
