"""Where tiles lie. Each owns a core, the part of the grid to which it is the nearest tile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import ceil, prod
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nnunet_fbp._support.floats import Floats
from nnunet_fbp.preprocessing.boxes import Box

Tile = tuple[int, ...]  # its number along each axis

_WEIGHT_SIGMA = 1 / 8  # of the tile, as in nnU-Net


@dataclass(frozen=True)
class Region:
    """A mask over the network's grid, with one cell for each `cell` voxels along each axis."""

    mask: NDArray[np.bool_]
    cell: tuple[int, ...]

    def meets(self, box: Box) -> bool:
        """Tell whether any of the region is in a box."""
        cells = (slice(side.start // size, -(-side.stop // size)) for side, size in zip(box, self.cell, strict=True))
        return bool(self.mask[tuple(cells)].any())

    def extent(self) -> Box | None:
        """Return the region's box in voxels, or None if it is empty."""
        if not self.mask.any():
            return None
        lines = [np.flatnonzero(np.moveaxis(self.mask, axis, 0).any((1, 2))) for axis in range(3)]
        return tuple(slice(int(line[0]) * n, int(line[-1] + 1) * n) for line, n in zip(lines, self.cell, strict=True))


@dataclass(frozen=True)
class TileGrid:
    """Tiles over a whole grid, spaced as nnU-Net would within one box, and on outward for growth."""

    tile_shape: tuple[int, ...]
    starts: tuple[list[int], ...]
    borders: tuple[list[int], ...]

    @classmethod
    def around(cls, box: Box, shape: Sequence[int], tile_shape: Sequence[int], step_share: float) -> Self:
        """Return the tile_grid that covers `box` with the cores of the fewest tiles."""
        lines = [_line(*axis, step_share) for axis in zip(box, shape, tile_shape, strict=True)]
        return cls(tuple(tile_shape), tuple(starts for starts, _ in lines), tuple(borders for _, borders in lines))

    def __len__(self) -> int:
        return prod(map(len, self.starts))

    def tiles(self, region: Region | None = None) -> list[Tile]:
        """Return the tiles whose cores meet a region, or all."""
        every = product(*(range(len(starts)) for starts in self.starts))
        return [tile for tile in every if region is None or region.meets(self.core(tile))]

    def box(self, tile: Tile) -> Box:
        """Return a tile's box, which reaches beyond a grid that is smaller than it."""
        return tuple(slice(s[i], s[i] + size) for i, s, size in zip(tile, self.starts, self.tile_shape, strict=True))

    def core(self, tile: Tile) -> Box:
        """Return the box that a tile owns."""
        return tuple(slice(borders[i], borders[i + 1]) for i, borders in zip(tile, self.borders, strict=True))

    def walls(self, tile: Tile) -> Iterator[tuple[Tile, Box]]:
        """Yield each neighbour of a tile, with the plane of the tile's core that touches it."""
        core = self.core(tile)
        for axis, side in enumerate(core):
            for step, plane in ((-1, side.start), (1, side.stop - 1)):
                if 0 <= tile[axis] + step < len(self.starts[axis]):
                    neighbour = (*tile[:axis], tile[axis] + step, *tile[axis + 1 :])
                    yield neighbour, (*core[:axis], slice(plane, plane + 1), *core[axis + 1 :])

    def weight(self) -> Floats:
        """Return nnU-Net's Gaussian over a tile."""
        z, y, x = (np.exp(-0.5 * ((np.arange(n) - n // 2) / (n * _WEIGHT_SIGMA)) ** 2) for n in self.tile_shape)
        return np.asarray(z[:, None, None] * y[:, None] * x, np.float32)


def _line(side: slice, size: int, tile: int, step_share: float) -> tuple[list[int], list[int]]:
    if size <= tile:
        return [-((tile - size) // 2)], [0, size]
    step = max(1.0, tile * step_share)
    rim = int(tile - step) // 2
    first, last = max(side.start - rim, 0), min(side.stop + rim, size) - tile
    if last <= first:
        first = last = min(max((first + last) // 2, 0), size - tile)
    inner = np.linspace(first, last, ceil((last - first) / step) + 1).round().astype(int).tolist()
    before = [max(start, 0) for start in range(first - int(step), -int(step), -int(step))][::-1]
    after = [min(start, size - tile) for start in range(last + int(step), size - tile + int(step), int(step))]
    starts = before + inner + after
    # Each border lies `rim` inside the tile nearer to the box, so that the box needs no outer tile.
    borders = [start + rim for start in starts[1 : len(before) + 1]]
    borders += [(a + b + tile) // 2 for a, b in pairwise(inner)]
    borders += [start + tile - rim for start in starts[len(before) + len(inner) - 1 : -1]]
    return starts, [0, *borders, size]
