"""Starting from an existing model's weights."""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atlas import Atlas
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json
from nnunet_fbp.model.checkpoint import read_checkpoint
from nnunet_fbp.model.folder import Model
from nnunet_fbp.model.labels import Labels, same_name

_HEADS = ".seg_layers."
_BATCHES, _SAMPLES = 8, 20_000
_PULL = 1e-5  # toward the start, which keeps an output finite if its label is not among the samples
_STOCK_COMMAND = "nnunetv2.run.run_training"


def load_weights(network: torch.nn.Module, path: Path, heads: Sequence[int | None]) -> bool:
    """Load a checkpoint's weights, and tell whether the network now has just its outputs, in whatever order.

    Each output takes the one that `heads` gives for it, or keeps its random start.
    """
    weights, own = read_checkpoint(path)["network_weights"], network.state_dict()
    for key, values in own.items():
        if key not in weights or weights[key].shape[_HEADS in key :] != values.shape[_HEADS in key :]:
            raise _unfit(path, key)
        if _HEADS not in key:
            own[key] = weights[key]
            continue
        for output, head in enumerate(heads):
            if head is not None and head >= len(weights[key]):
                raise _unfit(path, key)
            values[output] = values[output] if head is None else weights[key][head]
    network.load_state_dict(own)
    return all(set(heads) == set(range(len(values))) for key, values in weights.items() if _HEADS in key)


def _unfit(path: Path, key: str) -> FBPError:
    return FBPError(
        f"{path} does not fit the planned network, first at {key}. "
        'Name its model as "base_model" in the "fbp" section of dataset.json, and plan again.'
    )


def fit_heads(network: Any, batches: Iterator[Json], heads: Sequence[int | None], ignored: int | None) -> None:
    """Fit the background's output and the new ones to some batches, with all else fixed.

    Organs that the base knew and the dataset does not must turn into background, and not into their runner-up.
    """
    layers = list(network.decoder.seg_layers)[::-1]  # from the finest, as the targets are
    features: dict[Any, list[Tensor]] = {layer: [] for layer in layers}
    targets: dict[Any, list[Tensor]] = {layer: [] for layer in layers}

    def sample(values: Tensor) -> Tensor:
        rows = values.movedim(1, -1).flatten(0, -2)
        return rows[:: len(rows) // _SAMPLES | 1].to(layers[0].weight.device, torch.float32)

    hooks = [
        layer.register_forward_pre_hook(lambda own, given: features[own].append(sample(given[0]))) for layer in layers
    ]
    with torch.no_grad():
        for batch in islice(batches, _BATCHES):
            network.eval()(batch["data"].to(layers[0].weight.device))
            for layer, target in zip(layers, batch["target"], strict=True):
                targets[layer].append(sample(target)[:, 0].long())
    is_free = torch.tensor([not head for head in heads], device=layers[0].weight.device)
    for layer, hook in zip(layers, hooks, strict=True):
        hook.remove()
        _regress(layer, torch.cat(features[layer]), torch.cat(targets[layer]), is_free, ignored)


def _regress(layer: Any, features: Tensor, labels: Tensor, is_free: Tensor, ignored: int | None) -> None:
    start = torch.column_stack([layer.weight.flatten(1), layer.bias]).detach()
    features, change = torch.nn.functional.pad(features, (0, 1), value=1), torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = features @ (start + change * is_free[:, None]).T
        total = (
            torch.nn.functional.cross_entropy(logits, labels, ignore_index=ignored or -1)
            + _PULL * change.square().sum()
        )
        total.backward()
        return total

    optimizer.step(loss)
    with torch.no_grad():
        layer.weight += change[:, :-1].view_as(layer.weight)
        layer.bias += change[:, -1]


def inherited_atlas(base: Model, labels: Labels, scans: int) -> Atlas | None:
    """Return the base's atlas under a dataset's labels, unless the dataset's `scans` would make a better one."""
    atlas = next((atlas for atlas in base.atlases if atlas.scans > scans), None)
    own = labels.by_name
    matches = {name: match for name in base.configuration.labels.by_name if (match := same_name(name, own))}
    if atlas is None or labels.has_regions or not any(organ.name in matches for organ in atlas.organs):
        return None
    others = {name: value for name, value in own.items() if name not in matches.values()}
    return atlas.renamed({name: (match, own[match]) for name, match in matches.items()}, others)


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
