"""Why a scan deserves a look, as far as that can be told without true labels."""

from collections.abc import Iterator, Mapping

import numpy as np

from nnunet_fbp._support.files import Json

_POOR_CORRELATION = 0.78  # Under 0.7 the prior is skipped, and says so itself.
_LARGE_STRAY_ML = 100  # nearly a kidney
_LEAST_COHORT, _DEVIATIONS = 8, 3.5  # Fewer scans give no spread, and chance seldom reaches this far.
# Of the log volume. Healthy organs spread this much, however alike a small cohort happens to be.
_LEAST_SPREAD, _SPREAD_AROUND_ATLAS = 0.15, 0.3


def record_warnings(record: Json) -> Iterator[str]:
    """Yield what prediction flagged, a poor registration and large strays, but not notes on the filter's fit."""
    notes = record.get("adaptation", {}).get("flags", [])
    yield from (flag for flag in record.get("flags", []) if flag not in notes)
    prior = record.get("prior", {})
    if prior.get("applied") and (best := max(prior["correlation"])) < _POOR_CORRELATION:
        yield f"the atlas fits poorly (correlation {best:.2f})"
    for organ, ml in prior.get("removed_ml", {}).items():
        if ml > _LARGE_STRAY_ML:
            yield f"the prior removed {ml:.0f} ml of {organ}"


def outlying_volumes(
    volumes_ml: Mapping[str, Mapping[str, float]], typical_ml: Mapping[str, float]
) -> Iterator[tuple[str, str]]:
    """Yield each case with an organ far from the cohort's median, or in a small cohort from the atlas's.

    `volumes_ml` is by case, and holds only the organs that the scan shows whole.
    """
    for organ in dict.fromkeys(organ for organs in volumes_ml.values() for organ in organs):
        found = {case: organs[organ] for case, organs in volumes_ml.items() if organ in organs}
        logs = np.log(list(found.values()))
        if len(logs) >= _LEAST_COHORT:
            centre = np.median(logs)
            spread = max(_LEAST_SPREAD, 1.48 * np.median(np.abs(logs - centre)))
        elif organ in typical_ml:
            centre, spread = np.log(typical_ml[organ]), _SPREAD_AROUND_ATLAS
        else:
            continue
        for (case, ml), log in zip(found.items(), logs, strict=True):
            if abs(log - centre) > _DEVIATIONS * spread:
                yield case, f"{organ} has {ml:.0f} ml, where {np.exp(centre):.0f} ml is usual"
