"""The batches of strong augmentation, in the form that nnU-Net's training step takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnunet_fbp._support.files import Json
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.plugin.training.kernel_augmentation import KernelTransform
from nnunet_fbp.plugin.training.patches import Pool
from nnunet_fbp.plugin.training.strong_augmentation import augment

_POOL_VOXELS = 2**29  # 2 GB. A larger dataset passes through it.
_BATCHES_OF_A_POOL = 250


@dataclass(frozen=True)
class Batches:
    """How batches are made.

    Attributes:
        scales: The size of each target of deep supervision, as a share of the patch.
        ignored: The label of voxels that were not annotated, if there is one.
    """

    configuration: Configuration
    size: int
    organ_share: float
    scales: list[list[float]]
    ignored: int | None
    varies_kernel: bool

    def of(self, dataset: Any, device: torch.device, *, augmented: bool) -> Iterator[Json]:
        """Yield batches for ever."""
        while True:
            pool = Pool.of(dataset, device, _POOL_VOXELS // (1 if augmented else 4))
            for _ in count() if len(pool.starts) == len(dataset.identifiers) else range(_BATCHES_OF_A_POOL):
                data, labels = pool.draw(self.size, self.configuration, self.organ_share)
                if augmented:
                    augment(data, labels, self.configuration)
                    for patch in data if self.varies_kernel else ():
                        KernelTransform(self.configuration)(image=patch)
                yield {"data": data, "target": self._targets(labels.clamp_(min=0))}
            del pool

    def _targets(self, labels: Tensor) -> list[Tensor]:
        sizes = [
            [round(side * share) for side, share in zip(labels.shape[1:], own, strict=True)] for own in self.scales
        ]
        levels = [functional.interpolate(labels[:, None].float(), size, mode="nearest-exact").short() for size in sizes]
        if not self.configuration.labels.has_regions:
            return levels
        regions = [*self.configuration.labels.members, *([] if self.ignored is None else [(self.ignored,)])]
        members = [torch.tensor(values, device=labels.device) for values in regions]
        return [torch.cat([torch.isin(level, own) for own in members], 1) for level in levels]
