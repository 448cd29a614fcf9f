"""Intervals and paired tests over cases. NaN stands for a case without a score."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

_CONFIDENCE = 0.95


def mean_with_interval(values: ArrayLike) -> dict[str, float]:
    """Return the count, the mean, its t interval, and the two-sided p-value of its being zero."""
    known = np.asarray(values, float)[np.isfinite(values)]
    count, mean = len(known), float(known.mean()) if len(known) else np.nan
    if count < 2:
        return {"cases": count, "mean": mean, "low": np.nan, "high": np.nan, "p": np.nan}
    error = float(known.std(ddof=1) / np.sqrt(count))
    reach = float(special.stdtrit(count - 1, (1 + _CONFIDENCE) / 2)) * error
    p = 2 * float(special.stdtr(count - 1, -abs(mean) / error)) if error else float(mean == 0)
    return {"cases": count, "mean": mean, "low": mean - reach, "high": mean + reach, "p": p}
