"""From presence curves to walls."""

import numpy as np
from numpy.typing import NDArray

_PRESENT = 0.5


def longest_run(curve: NDArray[np.floating]) -> tuple[float, float, float] | None:
    """Return the start and end of the longest run above 0.5, and the mean of its middle; or None.

    Sample i spans i to i + 1. A wall lies where the line between two samples crosses 0.5.

    >>> longest_run(np.array([0, 0.5, 1, 1, 0]))
    (1.5, 4.0, 1.0)
    """
    padded = np.concatenate([[0], curve, [0]])
    edges = np.flatnonzero(np.diff(padded > _PRESENT)).reshape(-1, 2)
    if not len(edges):
        return None
    first, last = edges[np.diff(edges).argmax()]
    start, stop = (i - 0.5 + (_PRESENT - padded[i]) / (padded[i + 1] - padded[i]) for i in (first, last))
    rim = (last - first) // 4
    return float(start), float(stop), float(curve[first + rim : last - rim].mean())
