"""Boxes of voxels, as tuples of slices."""

from collections.abc import Iterator, Sequence
from itertools import product

Box = tuple[slice, ...]


def whole(shape: Sequence[int]) -> Box:
    """Return the box of a whole array."""
    return tuple(slice(0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    """Return the shape of an array cut to the box."""
    return tuple(side.stop - side.start for side in box)


def overlap(a: Box, b: Box) -> Box:
    """Return the part that two overlapping boxes share."""
    return tuple(slice(max(p.start, q.start), min(p.stop, q.stop)) for p, q in zip(a, b, strict=True))


def within(box: Box, outer: Box) -> Box:
    """Return `box` as an index into an array that holds only `outer`."""
    return tuple(slice(p.start - q.start, p.stop - q.start) for p, q in zip(box, outer, strict=True))


def blocks(box: Box, block_shape: Sequence[int]) -> Iterator[Box]:
    """Yield the cells of a regular grid that meet `box`. They may reach beyond it."""
    return product(
        *(
            [slice(start, start + size) for start in range(side.start // size * size, side.stop, size)]
            for side, size in zip(box, block_shape, strict=True)
        )
    )


def chunks(shape: Sequence[int], chunk_shape: Sequence[int]) -> Iterator[Box]:
    """Yield boxes that cover an array once."""
    return (overlap(block, whole(shape)) for block in blocks(whole(shape), chunk_shape))
