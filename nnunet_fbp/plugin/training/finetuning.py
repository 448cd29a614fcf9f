"""Starting from an existing model's weights."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.model.checkpoint import read_checkpoint

_HEADS = ".seg_layers."
_STOCK_COMMAND = "nnunetv2.run.run_training"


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
