"""Running tiles in batches on one of torch's devices, where the input and the scores stay too."""

import logging
from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.floats import Floats
from nnunet_fbp._support.hardware import has_bf16
from nnunet_fbp.predict.devices.seam import TileLabels, mirrorings, sampled
from nnunet_fbp.predict.engines.conversion import Network
from nnunet_fbp.predict.scores.compression import NOT_FINITE, Compression
from nnunet_fbp.predict.scores.resident import ResidentScores, decide
from nnunet_fbp.preprocessing.boxes import Box, overlap, shape_of, whole, within

log = logging.getLogger(__name__)

_BATCH_VOXELS = 2**21  # fill a large GPU
_HOST = torch.device("cpu")


class TorchRunner:
    """Some folds, each under every mirroring of `mirror_axes`. On a GPU they compute in float16, as in nnU-Net."""

    workers = 1

    def __init__(
        self, networks: Sequence[Network], device: str, mirror_axes: Sequence[int], full_precision: bool
    ) -> None:
        self._folds, self._flips = [network.build() for network in networks], mirrorings(mirror_axes, 2)
        self._is_2d, self._full_precision = len(networks[0].input_shape) == 3, full_precision
        # torch's instance norm copies what is channels-last back, which costs more than the convolutions gain.
        self._is_channels_last = not any("InstanceNorm" in type(own).__name__ for own in self._folds[0].modules())
        self.batch_size = max(1, _BATCH_VOXELS // prod(networks[0].input_shape[1:]))
        try:
            self.move_to(torch.device(device))
        except torch.OutOfMemoryError:
            log.warning("The GPU has no memory left for the network, so the CPU will run it.")
            self.move_to(_HOST)

    @property
    def name(self) -> str:
        """The device and its precision."""
        return f"torch {self.device.type} {str(self._precision).removeprefix('torch.')}"

    def move_to(self, device: torch.device) -> None:
        """Put the folds on a device."""
        self.device, self._precision = device, torch.float16 if device.type == "cuda" else torch.float32
        if device.type == "cpu" and has_bf16(device) and not self._full_precision:
            self._precision = torch.bfloat16
        layout = torch.channels_last if self._is_2d else torch.channels_last_3d
        for fold in self._folds:
            fold.to(device, memory_format=layout if self._is_channels_last else torch.preserve_format)  # type: ignore[call-overload]

    def logits(self, tile: Floats, box: Box) -> Floats:
        """Return part of one tile's mean logits."""
        return np.asarray(self.run(torch.from_numpy(tile)[None])[0][0][:, *box].cpu().numpy())

    def begin(self, data: Floats, weight: Floats, compression: Compression) -> _ResidentSum:
        """Take a scan's input, and the weight of each voxel of a tile."""
        return _ResidentSum(self, data, weight, compression)

    @torch.no_grad()
    def run(self, batch: Tensor, sample: Box | None = None) -> tuple[Tensor, list[Tensor]]:
        """Return a batch's mean logits, and if there are several folds, each one's in `sample`."""
        batch, total, samples = batch.to(self.device), torch.zeros(()), []
        for number, fold in enumerate(self._folds):
            own = self._mirrored(fold, batch)
            if not own.sum().isfinite() and self._precision == torch.float16:  # Some models overflow it.
                self._precision = torch.float32
                own = self._mirrored(fold, batch)
            samples += [own[:, :, *sample].clone()] if sample and len(self._folds) > 1 else []
            total = total.add_(own) if number else own
        if not total.sum().isfinite():
            raise FBPError(NOT_FINITE)
        return total.div_(len(self._folds) * (len(self._flips) + 1)), samples

    def _mirrored(self, fold: torch.nn.Module, batch: Tensor) -> Tensor:
        batch = batch[:, :, 0] if self._is_2d else batch
        with torch.autocast(self.device.type, self._precision, enabled=self._precision != torch.float32):
            total: Tensor = fold(batch).to(torch.float32, memory_format=torch.contiguous_format)
            for flip in self._flips:
                total += fold(batch.flip(flip)).flip(flip)
        return total[:, :, None] if self._is_2d else total


class _ResidentSum:
    """If memory runs out, batches are halved, then the scores go to the host, and at last the network does."""

    def __init__(self, runner: TorchRunner, data: Floats, weight: Floats, compression: Compression) -> None:
        self._runner, self._data, self._weight = runner, torch.from_numpy(data), torch.from_numpy(weight)
        try:
            self.scores = ResidentScores(data.shape[1:], compression, runner.device)
            self._data, self._weight = self._data.to(runner.device), self._weight.to(runner.device)
        except torch.OutOfMemoryError:
            log.warning("The GPU has too little memory for this scan's scores, so they are kept on the host.")
            self.scores = ResidentScores(data.shape[1:], compression, _HOST)

    def add(self, boxes: Sequence[Box]) -> Iterator[TileLabels]:
        done = 0
        while done < len(boxes):
            try:
                for labels in self._add_batch(boxes[done : done + self._runner.batch_size]):
                    done += 1
                    yield labels
                continue
            except torch.OutOfMemoryError:
                if self._runner.device == _HOST and self._runner.batch_size == 1:
                    raise
            self._make_room()  # The error held the batch's tensors until here.

    def _add_batch(self, boxes: Sequence[Box]) -> Iterator[TileLabels]:
        insides, compression = [overlap(box, whole(self.scores.shape)) for box in boxes], self.scores.compression
        # Only a scan that is smaller than a tile is padded, and then all its tiles are alike.
        index, batch = (
            within(insides[0], boxes[0]),
            self._data.new_zeros(len(boxes), len(self._data), *shape_of(boxes[0])),
        )
        for tile, inside in zip(batch, insides, strict=True):
            tile[:, *index] = self._data[:, *inside]
        logits, samples = self._runner.run(batch, sampled(index))
        for number, inside in enumerate(insides):
            labels, *by_fold = (decide(own[number], compression) for own in (logits, *samples))
            self.scores.add(inside, logits[number][:, *index], self._weight[index])
            yield TileLabels(labels, by_fold)

    def _make_room(self) -> None:
        if self._runner.batch_size > 1:
            self._runner.batch_size //= 2
        elif self.scores.device != _HOST:
            log.warning("The GPU ran out of memory, so this scan's scores are kept on the host.")
            self.scores.move_to(_HOST)
            self._data, self._weight = self._data.cpu(), self._weight.cpu()
        else:
            log.warning("The GPU has too little memory for one tile, so the CPU will run the network.")
            self._runner.move_to(_HOST)
