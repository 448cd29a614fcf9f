"""Parting the slices of one series into phases, which are passes over the same positions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from nnunet_fbp.scans.dicom.headers import PHASE_TAGS, SAME_POSITION_MM, Slice

_MOSTLY = 0.5  # of the shorter pass. The steps of one acquisition overlap by less.
_LEAST_REGULAR = 0.9  # of the distances between a phase's slices
_MOST_VALUES = 200  # A tag with more numbers the slices, and not the phases.
_SLACK = 1.25  # between distances that are meant to be equal

_order = attrgetter("instance", "path", "frame")


def split_phases(slices: Sequence[Slice], tags: Sequence[int] = range(len(PHASE_TAGS))) -> list[list[Slice]]:
    """Return the phases of a series. A tag tells them apart only if it parts the slices into whole passes."""
    slices = sorted(slices, key=_order)
    visits = _visits(slices)
    # Where the numbers show one sweep after another, no tag may cut across them.
    are_sweeps = len(visits) > 1 and list(chain(*visits)) == slices and all(map(_is_in_order, visits))
    for index in tags:
        passes: list[list[Slice]] = []
        parts = _split(slices, lambda item, index=index: item.phase[index])  # type: ignore[misc]
        for part in parts if len(parts) <= _MOST_VALUES else ():
            if passes and not _covers_again(part, passes[-1]):
                passes[-1] += part
            else:
                passes.append(part)
        number_of = {item: number for number, own in enumerate(passes) for item in own} if passes[1:] else {}
        cuts_sweep = are_sweeps and any(len({number_of.get(item) for item in own}) > 1 for own in visits)
        if passes[1:] and not cuts_sweep and all(_is_whole(own, slices) for own in passes):
            passes.sort(key=lambda own: own[0].phase[index])
            return [phase for own in passes for phase in split_phases(own, [tag for tag in tags if tag != index])]
    return visits


def _visits(slices: Sequence[Slice]) -> list[list[Slice]]:
    """Return the first slice at each height, the second, and so on. Unequal counts leave the series in one piece."""
    visits: dict[Slice, int] = {}
    count: Counter[int] = Counter()
    for item in slices:
        visits[item] = count[place := round(item.height_mm / SAME_POSITION_MM)]
        count[place] += 1
    return _split(slices, visits.__getitem__) if len(set(count.values())) == 1 else [list(slices)]


def _is_in_order(slices: Sequence[Slice]) -> bool:
    """Tell whether the slices' numbers run along the body in one direction."""
    steps = np.diff([item.height_mm for item in sorted(slices, key=_order)])
    return bool((steps > 0).all() or (steps < 0).all())


def _split(slices: Sequence[Slice], key: Callable[[Slice], Hashable]) -> list[list[Slice]]:
    parts = defaultdict(list)
    for item in slices:
        parts[key(item)].append(item)
    return list(parts.values())


def _heights(slices: Sequence[Slice]) -> NDArray[np.float64]:
    """Return the distinct heights of some slices, in order."""
    heights = np.sort([item.height_mm for item in slices])
    return np.asarray(heights[np.diff(heights, prepend=-np.inf) >= SAME_POSITION_MM])


def _covers_again(part: Sequence[Slice], earlier: Sequence[Slice]) -> bool:
    """Tell whether a part passes over the positions of another, and neither follows it nor fills its gaps."""
    a, b, both = _heights(part), _heights(earlier), _heights([*part, *earlier])
    if len(a) + len(b) - len(both) > _MOSTLY * min(len(a), len(b)):
        return True
    if min(len(a), len(b)) < 2 or min(a[-1], b[-1]) - max(a[0], b[0]) <= _MOSTLY * min(np.ptp(a), np.ptp(b)):
        return False
    # Their slices lie between each other. In a second pass, they are out of order and cover the body on their own.
    is_even = np.mean(np.diff(both) * _SLACK > np.diff(both).mean()) >= _LEAST_REGULAR
    is_thick = _SLACK * part[0].thickness_mm > np.diff(a).mean()
    return bool(is_thick or not is_even) and not _is_in_order([*part, *earlier])


def _is_whole(own: Sequence[Slice], series: Sequence[Slice]) -> bool:
    """Tell whether a pass has its slices at regular distances, or at all the heights of its series."""
    gaps = np.diff(heights := _heights(own))
    if not len(gaps):
        return False
    return bool(np.mean(gaps <= _SLACK * np.median(gaps)) >= _LEAST_REGULAR) or len(heights) == len(_heights(series))
