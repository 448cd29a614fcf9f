"""A run's table, with a row for each scan."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunet_fbp._support.files import Json, write_csv
from nnunet_fbp.predict.record import Record

_FAILED, _NOT_REACHED = "failed", "not reached"
# A column -> its key in a record's "adaptation"
_KERNEL = {
    "kernel_name": "kernel_name",
    "kernel_measured_in": "measured_in",
    "filter": "filter",
    "sigma_mm": "sigma_mm",
}


def write_summary(
    names: Sequence[str],
    records: Mapping[str, Record],
    failures: Mapping[str, str],
    organs: Sequence[str],
    folder: Path,
    part: int,
    parts: int,
) -> None:
    """Write the table of one part of a run. A case with neither a record nor a failure was not reached."""
    rows: list[list[object]] = [["case", "status", *_KERNEL, *(f"{organ}_ml" for organ in organs), "notes"]]
    for name in names:
        if record := records.get(name):
            cells = *map(record["adaptation"].get, _KERNEL.values()), *map(record["volumes_ml"].get, organs)
            rows.append([name, "done", *cells, "; ".join(record["flags"])])
        else:
            status = _FAILED if name in failures else _NOT_REACHED
            rows.append([name, status, *[None] * (len(rows[0]) - 3), failures.get(name)])
    write_csv(rows, folder / ("summary.csv" if parts == 1 else f"summary_part_{part}_of_{parts}.csv"))


def read_failures(folder: Path) -> dict[str, str]:
    """Return why each scan that a folder's tables list has no labels. The latest table that lists it counts."""
    rows: dict[str, Json] = {}
    tables = *folder.glob("summary_part_*_of_*.csv"), *folder.glob("summary.csv")
    for path in sorted(tables, key=lambda path: path.stat().st_mtime_ns):
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            rows |= {row.get("case", ""): row for row in csv.DictReader(file)}
    failed = {name: row for name, row in rows.items() if row.get("status") in (_FAILED, _NOT_REACHED)}
    return {name: row["notes"] or "the run stopped before it" for name, row in failed.items()}
