"""What a report says of a scan: its record's verdict, and notes, of which some need the whole cohort."""

from collections.abc import Iterator, Mapping

import numpy as np

from nnunet_fbp._support.files import Json

_LEAST_COHORT, _DEVIATIONS = 8, 3.5  # Fewer scans give no spread, and chance seldom reaches this far.
_LEAST_SPREAD = 0.15  # of the log volume. Healthy organs spread this much, however alike a cohort happens to be.


def record_notes(record: Json) -> Iterator[str]:
    """Yield what prediction noted, but not the remarks on the filter's fit."""
    remarks = record.get("adaptation", {}).get("flags", [])
    yield from (flag for flag in record.get("flags", []) if flag not in remarks)


def outlying_volumes(volumes_ml: Mapping[str, Mapping[str, float]]) -> Iterator[tuple[str, str]]:
    """Yield each case with an organ far from the cohort's median.

    `volumes_ml` is by case, and holds only the organs that the scan shows whole.
    """
    for organ in dict.fromkeys(organ for organs in volumes_ml.values() for organ in organs):
        found = {case: organs[organ] for case, organs in volumes_ml.items() if organ in organs}
        logs = np.log(list(found.values()))
        centre = np.median(logs)
        spread = max(_LEAST_SPREAD, 1.48 * np.median(np.abs(logs - centre)))
        for (case, ml), log in zip(found.items(), logs, strict=True):
            if len(logs) >= _LEAST_COHORT and abs(log - centre) > _DEVIATIONS * spread:
                yield case, f"{organ} has {ml:.0f} ml, where {np.exp(centre):.0f} ml is usual in this folder"
