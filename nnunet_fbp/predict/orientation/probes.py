"""What a network makes of the same few places of a scan, when it is given them in one orientation or another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from atlas import Body
from atlas.space import Matrix, affine_of, transformed
from localizer import OrganBox
from nnunet_fbp._support.floats import Floats
from nnunet_fbp.predict.devices.seam import Runner
from nnunet_fbp.predict.inputs import LoadedNetwork
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.preprocessing.geometry import Geometry

_STEP = 2  # between the voxels of a tile that are looked at
_WIDE_TILE_MM = 150.0  # Two such tiles show enough of a trunk. Of smaller ones, four are needed.
_BOX_FILL = 0.35  # An organ takes about this much of its box, or more.
_LEAST_OF_TILE = 0.01  # A box that takes less of a tile is not in it.
_SURENESS = 8  # A voxel counts by this power of its probability, so by half at 0.92.
_WITHOUT_AGREEMENT = 0.1  # of the evidence


class Probe(NamedTuple):
    """A sample of one tile's voxels, each of which stands for `ml`."""

    points_mm: Matrix
    labels: NDArray[np.integer]
    probabilities: Floats
    ml: float


@dataclass(frozen=True)
class Score:
    """How well an orientation suits a network.

    Attributes:
        sure_ml: The volume that it labels, weighted by how sure it is.
        confidence: The mean probability of that volume.
        agreement: From 0 to 1, how well the organs fill their boxes and stay in them; or None without boxes.
    """

    sure_ml: float
    confidence: float
    agreement: float | None

    @property
    def evidence(self) -> float:
        """The one number by which orientations are ranked."""
        return self.sure_ml * (1 if self.agreement is None else _WITHOUT_AGREEMENT + self.agreement)


@dataclass(frozen=True)
class Prober:
    """A network with its input `data`, which lies in the scan as `stored` says, and the sure boxes of its organs."""

    data: Floats
    stored: Geometry
    boxes: Mapping[str, OrganBox]
    network: LoadedNetwork
    runner: Runner

    @property
    def _shape(self) -> tuple[int, ...]:
        return (1, *self.network.configuration.patch_size)[-3:]

    def geometry(self, code: str) -> Geometry:
        """Return how the scan would be given to a network that was trained in some orientation."""
        return Geometry.on(self.stored.grid, replace(self.network.configuration, orientation=code))

    def centres_mm(self, body: Body) -> list[Matrix]:
        """Return the places to look at, from the head down: among the boxes, or else along the body."""
        middles = np.array([box.corners_mm.mean(0) for box in self.boxes.values()])
        if not self.boxes:
            middles = transformed(affine_of(body.mask), np.argwhere(sitk.GetArrayViewFromImage(body.mask))[:, ::-1])
        tile_mm = float(np.median(np.multiply(self._shape, self.stored.upright_grid.spacing_mm[::-1])))
        count, centres = min(2 if tile_mm >= _WIDE_TILE_MM else 4, len(middles)), []
        for group in np.array_split(middles[np.argsort(-middles[:, 2], kind="stable")], count):
            nearest = group[np.linalg.norm(group - group.mean(0), axis=1).argmin()]
            centres.append(nearest + (group.mean(0) - nearest).clip(-tile_mm / 4, tile_mm / 4))
        return centres

    def probe(self, code: str, centre_mm: Matrix) -> Probe:
        """Run the network on the tile around a point."""
        grid, shape = self.geometry(code).upright_grid, np.array(self._shape)
        spare = np.array(grid.shape_zyx) - shape
        wanted = transformed(np.linalg.inv(grid.affine), centre_mm)[::-1] - (shape - 1) / 2
        start = np.where(spare < 0, -(-spare // 2), wanted.round().clip(0, np.maximum(spare, 0)))
        to_mm = grid.affine
        to_mm[:3, 3] = transformed(grid.affine, start[::-1])
        to_data = np.linalg.inv(self.stored.upright_grid.affine) @ to_mm
        how = to_data[2::-1, 2::-1], to_data[2::-1, 3], self._shape
        tile = np.array([ndimage.affine_transform(plane, *how, order=0, mode="grid-constant") for plane in self.data])
        logits = self.runner.logits(tile, (slice(None, None, _STEP),) * 3)
        index = np.indices(logits.shape[1:]).reshape(3, -1).T * _STEP
        ml = grid.voxel_ml * shape.prod() / len(index)
        seen = ((index + start >= 0) & (index + start < grid.shape_zyx)).all(1)
        logits, compression = logits.reshape(len(logits), -1)[:, seen], Compression(self.network.configuration.labels)
        labels = compression.decide(range(len(logits)), logits)
        return Probe(transformed(to_mm, index[seen, ::-1]), labels, compression.probabilities(logits).max(0), ml)

    def score(self, probes: Sequence[Probe]) -> Score:
        """Return the score of one orientation's probes."""
        points_mm, labels = np.concatenate([p.points_mm for p in probes]), np.concatenate([p.labels for p in probes])
        found = np.concatenate([probe.probabilities for probe in probes])[labels > 0]
        agreements = []
        for name, box in self.boxes.items():
            inside = ((points_mm >= box.min_mm) & (points_mm <= box.max_mm)).all(1)
            if inside.sum() > _LEAST_OF_TILE * inside.size / len(probes):
                own = np.isin(labels, self.network.organs[name])
                hits = np.count_nonzero(own & inside)
                agreements.append(hits / max(int(own.sum()), 1) * min(1, hits / (_BOX_FILL * inside.sum())))
        agreement = float(np.mean(agreements or 0)) if self.boxes else None
        return Score(float((found**_SURENESS).sum() * probes[0].ml), float(found.sum() / max(len(found), 1)), agreement)
