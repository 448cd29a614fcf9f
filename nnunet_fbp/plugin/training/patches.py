"""Drawing whole batches of turned and stretched patches on the training device, with no loader processes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from nnunet_fbp.model.configuration import Configuration

PADDING = -1  # nnU-Net's label beyond a scan's edge
_MOST_TURN_DEGREES = 15
_LOG_STRETCH, _CHILD = (-0.25, 0.25), (1.25, 2.3)  # An infant's trunk is 2.3 times as narrow as an adult's.
_WARP_CELLS, _WARP_SHARE = 4, 0.03  # of a patch's side


@dataclass(frozen=True)
class Pool:
    """Preprocessed cases end to end on a device, so that one lookup serves a batch from several of them.

    Attributes:
        data: The channels, as (channel, voxel).
        starts: Each case's first voxel.
        locations: For each case, some voxels of each class that it has, as rows of (z, y, x).
    """

    data: Tensor
    labels: Tensor
    starts: NDArray[np.int64]
    shapes: NDArray[np.int64]
    locations: list[list[NDArray[np.int64]]]

    @classmethod
    def of(cls, dataset: Any, device: torch.device, most_voxels: int) -> Self:
        """Load as many of a dataset's cases as fit, in random order, and at least one.

        A case that a split lists several times is held once, and drawn that much more often.
        """
        data: list[Tensor] = []
        labels, cases, start, counts = [], [], 0, Counter(dataset.identifiers)
        for name in np.random.permutation(list(counts)):
            image, truth, *_ = dataset.load_case(name)
            if data and sum(own.numel() for own in data) + np.prod(image.shape) > most_voxels:
                break
            data.append(torch.from_numpy(image[:]).flatten(1).to(device, torch.float16))
            labels.append(torch.from_numpy(truth := truth[:]).flatten().to(device, torch.int16))
            cases += [(start, image.shape[1:], _locations(truth[0]))] * counts[name]
            start += truth.size
        starts, shapes, locations = zip(*cases, strict=True)
        return cls(torch.cat(data, 1), torch.cat(labels), np.array(starts), np.array(shapes), list(locations))

    def draw(self, count: int, configuration: Configuration, organ_share: float) -> tuple[Tensor, Tensor]:
        """Return patches as (batch, channel, z, y, x), and their labels as (batch, z, y, x)."""
        cases, patch = np.random.randint(len(self.starts), size=count), np.array(configuration.patch_size)
        maps = np.array([_distortion(configuration.spacing_mm) for _ in cases])
        centres = [
            self._centre(case, patch * np.abs(own.diagonal()), organ_share)
            for case, own in zip(cases, maps, strict=True)
        ]
        lines = [torch.arange(side, device=self.data.device) - side // 2 for side in patch]
        offsets = torch.stack(torch.meshgrid(*lines, indexing="ij")).flatten(1).float()
        places = self._tensor(maps).float() @ offsets + self._tensor(np.round(centres)).float()[..., None]
        is_warped = np.random.random((count, 1, 1, 1, 1)) < 0.25
        knots = np.random.normal(0, _WARP_SHARE * patch.min(), (count, 3, *[_WARP_CELLS] * 3)) * is_warped
        places += functional.interpolate(self._tensor(knots).float(), patch.tolist(), mode="trilinear").flatten(2)
        data, labels = self.sample(cases, places)
        return data.unflatten(-1, patch.tolist()), labels.unflatten(-1, patch.tolist())

    def sample(self, cases: NDArray[np.int64], places: Tensor) -> tuple[Tensor, Tensor]:
        """Interpolate each case linearly at its (axis, voxel) `places`. The label with the most weight wins."""
        last, start = self._tensor(self.shapes[cases] - 1)[..., None], self._tensor(self.starts[cases])[:, None]
        is_outside = ((places < -0.5) | (places > last + 0.5)).any(1)
        places = torch.minimum(places.clamp(min=0), last)
        low = places.long()
        strides = self._tensor(np.array([[y * x, x, 1] for _, y, x in self.shapes[cases]]))[..., None]
        steps = low * strides, torch.minimum(low + 1, last) * strides
        shares = 1 - (places - low), places - low
        corners = list(product((0, 1), repeat=3))
        index = torch.stack([start + steps[z][:, 0] + steps[y][:, 1] + steps[x][:, 2] for z, y, x in corners])
        weights = torch.stack([shares[z][:, 0] * shares[y][:, 1] * shares[x][:, 2] for z, y, x in corners])
        data, near = (self.data[:, index] * weights).sum(1).movedim(0, 1), self.labels[index]
        labels, mixed = near[0].clone(), (near != near[0]).any(0).nonzero(as_tuple=True)
        near, weights = near[:, mixed[0], mixed[1]], weights[:, mixed[0], mixed[1]]
        winner = ((near[:, None] == near) * weights).sum(1).argmax(0, keepdim=True)
        labels[mixed] = near.gather(0, winner)[0]
        return data, labels.masked_fill_(is_outside, PADDING)

    def _centre(self, case: int, extent: NDArray[np.float64], organ_share: float) -> NDArray[np.float64]:
        """Return a place near an organ or anywhere, from which a patch overhangs the scan by little."""
        shape, classes = self.shapes[case], self.locations[case]
        centre = np.random.uniform(0, shape)
        if classes and np.random.random() < organ_share:
            rows = classes[np.random.randint(len(classes))]
            centre = rows[np.random.randint(len(rows))] + np.random.uniform(-0.25, 0.25, 3) * extent
        margin = np.minimum(extent * np.random.uniform(0.35, 0.5), shape / 2)
        return np.asarray(centre.clip(margin, shape - margin))

    def _tensor(self, values: NDArray[Any]) -> Tensor:
        values = values.astype(np.float32) if values.dtype == float else values
        return torch.from_numpy(values).to(self.data.device, non_blocking=True)


def _locations(labels: NDArray[np.integer]) -> list[NDArray[np.intp]]:
    """Return every other voxel of each label that has some."""
    voxels = np.argwhere(labels[::2, ::2, ::2] > 0) * 2
    values = labels[*voxels.T]
    return [voxels[values == value] for value in np.unique(values)]


def _distortion(spacing_mm: Sequence[float]) -> NDArray[np.float64]:
    """Return a random map from a patch's voxels to a scan's. It turns in millimetres, whatever the spacing."""
    angles = np.random.uniform(-1, 1, 3) * _MOST_TURN_DEGREES * (np.random.random() < 0.4)
    scale = np.exp(np.random.uniform(*_LOG_STRETCH, 3) * (np.random.random() < 0.5))
    if np.random.random() < 0.1:
        scale = np.sqrt(scale) * np.random.uniform(*_CHILD)
    turn = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    return np.asarray(turn * scale * spacing_mm / np.array(spacing_mm)[:, None])
