"""A run's table, with a row for each scan."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunet_fbp.files import Json, write_csv

Outcome = Json | str  # a record, or why the case failed

_FAILED, _NOT_REACHED = "failed", "not reached"
# A column -> its key in a record's "adaptation"
_KERNEL = {
    "kernel_name": "kernel_name",
    "kernel_measured_in": "measured_in",
    "filter": "filter",
    "sigma_mm": "sigma_mm",
}


def write_summary(
    outcomes: Mapping[str, Outcome | None], organs: Sequence[str], folder: Path, part: int, parts: int
) -> None:
    """Write the table of one part of a run. A case that was not reached has no outcome."""
    rows: list[list[object]] = [["case", "status", *_KERNEL, *(f"{organ}_ml" for organ in organs), "notes"]]
    for name, outcome in outcomes.items():
        if isinstance(outcome, dict):
            cells = *map(outcome["adaptation"].get, _KERNEL.values()), *map(outcome["volumes_ml"].get, organs)
            rows.append([name, "done", *cells, "; ".join(outcome["flags"])])
        else:
            rows.append([name, _FAILED if outcome else _NOT_REACHED, *[None] * (len(rows[0]) - 3), outcome])
    write_csv(rows, folder / ("summary.csv" if parts == 1 else f"summary_part_{part}_of_{parts}.csv"))


def read_failures(folder: Path) -> dict[str, str]:
    """Return why each scan that a run's tables list has no labels."""
    found: dict[str, str] = {}
    for path in sorted(folder.glob("summary*.csv")):
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            rows = (row for row in csv.DictReader(file) if row.get("status") in (_FAILED, _NOT_REACHED))
            found |= {row["case"]: row["notes"] or "the run stopped before it" for row in rows}
    return found
