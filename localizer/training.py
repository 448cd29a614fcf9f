"""Training a localizer, with validation and a checkpoint to resume from."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
import SimpleITK as sitk
import torch
from numpy.typing import NDArray
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from localizer.augmentation import Augmentation, draw_sample
from localizer.boxes import LocalizerError, OrganBox
from localizer.design import Design
from localizer.inputs import View, channels
from localizer.model import Localizer
from localizer.network import TripleBranch, curves

log = logging.getLogger(__name__)

_CHECK_EVERY = 250
_WARM_UP = 0.03
_FREEZE_NORM_AFTER = 0.7


@dataclass(frozen=True)
class Example:
    """A scan, averaged down, with its true boxes. An organ without one is out of view, unless it is `unknown`."""

    view: View
    boxes: Mapping[str, OrganBox]
    unknown: frozenset[str] = frozenset()

    @classmethod
    def of(cls, scan: sitk.Image, annotation: Mapping[str, OrganBox | None], design: Design) -> Self:
        """Keep what training needs of a scan."""
        view, boxes = View.of(scan, design), {name: box for name, box in annotation.items() if box}
        for name, box in boxes.items():
            low, high = view.to_voxels(box)
            if (high <= 0).any() or (low >= view.hu.shape).any():
                raise LocalizerError(f"the box of {name} lies outside the scan. Boxes are in LPS millimetres.")
        return cls(view, boxes, frozenset(annotation) - boxes.keys())

    def corners(self, organs: Sequence[str]) -> NDArray[np.float64]:
        """Return the boxes in voxels, with an empty one for each organ that has none."""
        return np.array([self.view.to_voxels(self.boxes[o]) if o in self.boxes else np.zeros((2, 3)) for o in organs])


@dataclass(frozen=True)
class Recipe:
    """How to train."""

    steps: int = 6000
    batch_size: int = 2
    learning_rate: float = 2e-3
    augmentation: Augmentation = "strong"
    seed: int = 0


@dataclass(frozen=True)
class _Batches(Dataset[list[torch.Tensor]]):
    """Each step's inputs, true corners, and whether each organ counts. They depend on the step's number alone."""

    examples: Sequence[Example]
    organs: Sequence[str]
    design: Design
    recipe: Recipe

    def __getitem__(self, step: int) -> list[torch.Tensor]:
        rng, rows = np.random.default_rng([self.recipe.seed, step]), []
        for number in rng.integers(len(self.examples), size=self.recipe.batch_size):
            example = self.examples[number]
            sample = draw_sample(example.view, example.corners(self.organs), self.design, self.recipe.augmentation, rng)
            is_known = [organ not in example.unknown for organ in self.organs]
            rows.append((channels(sample.hu, self.design), sample.corners, sample.counts & is_known))
        return [torch.from_numpy(np.stack(column)).float() for column in zip(*rows, strict=True)]


def mean_iou(localizer: Localizer, examples: Iterable[Example]) -> float:
    """Return the mean over organs of their mean IoU. A miss counts as 0."""
    scores: dict[str, list[float]] = {}
    for example in examples:
        found = localizer.locate_in(example.view)
        for name, box in example.boxes.items():
            scores.setdefault(name, []).append(box.iou(found[name]) if name in found else 0)
    return float(np.mean([np.mean(values) for values in scores.values()]))


def train(
    examples: Sequence[Example],
    design: Design,
    recipe: Recipe,
    *,
    validation: Sequence[Example] = (),
    checkpoint: Path | None = None,
    device: str = "cpu",
    bf16: bool = False,
    loaders: int = 0,
) -> Localizer:
    """Return a trained localizer, going on from `checkpoint` if that exists. Validation only reports.

    `loaders` processes draw the samples, which does not change them.
    """
    organs = tuple(sorted({name for example in examples for name in example.boxes}))
    if not organs:
        raise LocalizerError("The training scans have no boxes.")
    torch.manual_seed(recipe.seed)
    network = TripleBranch(design, len(organs)).to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    corners = [example.corners(organs) for example in examples]
    run = [design.model_dump_json(), asdict(recipe), organs, hashlib.sha256(np.array(corners).tobytes()).hexdigest()]
    first = 0
    if checkpoint and checkpoint.exists():
        state = torch.load(checkpoint, device, weights_only=True)
        if state["run"] != run:
            raise LocalizerError(f"{checkpoint} is from a run with other data or options. Delete it to start anew.")
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["step"]
        log.info("Resuming at step %d.", first)

    batches = DataLoader(
        _Batches(examples, organs, design, recipe), None, sampler=range(first, recipe.steps), num_workers=loaders
    )
    shown = tqdm(batches, "Training", recipe.steps, initial=first, unit="step", mininterval=1)
    for step, drawn in enumerate(shown, first):
        share, (batch, true_corners, counts) = (step + 1) / (recipe.steps + 1), (part.to(device) for part in drawn)
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * min(share / _WARM_UP, 1, 1.5 * (1 - share))
        network.train(share < _FREEZE_NORM_AFTER)
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=bf16):
            maps = network.maps(batch.contiguous(memory_format=torch.channels_last_3d))
        optimizer.zero_grad()
        _loss([logits.float() for logits in maps], true_corners, counts, design.shape_zyx).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        if (step + 1) % _CHECK_EVERY == 0 or step + 1 == recipe.steps:
            if checkpoint:
                state = {
                    "run": run,
                    "step": step + 1,
                    "network": network.state_dict(),
                    "optimizer": optimizer.state_dict(),
                }
                torch.save(state, partial := checkpoint.with_suffix(".partial"))
                partial.replace(checkpoint)
            if validation:
                log.info(
                    "Step %d: validation IoU %.3f", step + 1, mean_iou(_finished(network, design, organs), validation)
                )
    return _finished(network, design, organs)


def _finished(network: TripleBranch, design: Design, organs: tuple[str, ...]) -> Localizer:
    weights = {name: values.cpu().contiguous().numpy().copy() for name, values in network.state_dict().items()}
    return Localizer(design, organs, weights)


def _loss(maps: list[torch.Tensor], corners: torch.Tensor, counts: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return the cross-entropy of the curves against the share of each slice that is in the box.

    A maximum passes the gradient to one cell only. So where cells remain, each also learns whether it is
    in the box, which teaches far more in a step.
    """
    device = maps[0].device

    def coverage(axis: int, cells: int) -> torch.Tensor:
        low, high = (corners[:, :, end, axis, None] * cells / shape[axis] for end in (0, 1))
        starts = torch.arange(cells, device=device)
        return (torch.minimum(high, starts + 1) - torch.maximum(low, starts)).clamp(0, 1)

    total = torch.zeros((), device=device)
    for axis, (logits, curve) in enumerate(zip(maps, curves(maps), strict=True)):
        total = total + binary_cross_entropy_with_logits(curve, coverage(axis, shape[axis]), counts[..., None])
        if logits.numel() > curve.numel():
            z, y, x = (coverage(i, cells) for i, cells in enumerate(logits.shape[2:]))
            inside = z[..., None, None] * y[:, :, None, :, None] * x[:, :, None, None]
            # Small organs would otherwise count for little.
            weight = counts / (inside.sum((2, 3, 4)) + 0.01 * inside[0, 0].numel())
            errors = binary_cross_entropy_with_logits(logits, inside, reduction="none").sum((2, 3, 4))
            total = total + 0.5 * (errors * weight).mean()
    return total
