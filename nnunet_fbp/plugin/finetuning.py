"""Planning from an existing model, and starting from its weights."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch

from nnunet_fbp.errors import FBPError
from nnunet_fbp.files import Json
from nnunet_fbp.predict.checkpoint import read_checkpoint
from nnunet_fbp.predict.configuration import inherited
from nnunet_fbp.predict.model import Model

# Weights mean nothing unless scans are turned, scaled and normalised as they were.
_PLANS_KEYS = (
    "image_reader_writer",
    "transpose_forward",
    "transpose_backward",
    "foreground_intensity_properties_per_channel",
)
_CONFIGURATION_KEYS = ("spacing", "patch_size", "architecture", "normalization", "use_mask", "resampling_fn")
_HEADS = ".seg_layers."
_STOCK_COMMAND = "nnunetv2.run.run_training"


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


def load_weights(network: torch.nn.Module, path: Path, *, with_heads: bool) -> None:
    """Load a checkpoint's weights. Heads that stand for other labels keep their random start."""
    weights, own = read_checkpoint(path)["network_weights"], network.state_dict()
    wanted = [key for key in own if with_heads or _HEADS not in key]
    if unfit := [key for key in wanted if key not in weights or weights[key].shape != own[key].shape]:
        raise FBPError(
            f"{path} does not fit the planned network, first at {unfit[0]}. "
            'Name its model as "base_model" in the "fbp" section of dataset.json, and plan again.'
        )
    network.load_state_dict(own | {key: weights[key] for key in wanted})


def take_over_loading(is_ours: Callable[[torch.nn.Module], bool], load: Callable[[Path], None]) -> None:
    """Have nnUNetv2_train give one network's -pretrained_weights to `load`.

    nnU-Net offers a trainer no hook for this. Its own loader drops the heads, runs any code in the file,
    and cannot open a GPU's checkpoint on a CPU.
    """
    if command := sys.modules.get(_STOCK_COMMAND):
        from nnunetv2.run.load_pretrained_weights import load_pretrained_weights

        def dispatch(network: torch.nn.Module, fname: str, verbose: bool = False) -> None:
            load(Path(fname)) if is_ours(network) else load_pretrained_weights(network, fname, verbose)

        vars(command)["load_pretrained_weights"] = dispatch
