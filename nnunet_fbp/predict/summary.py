"""The tables of a folder of results, which cover each scan, whichever run it was in."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from filelock import SoftFileLease

from nnunet_fbp._support.files import Json, read_csv, write_csv
from nnunet_fbp.predict.measurements import table_rows, write_measurements
from nnunet_fbp.predict.record import Record, reasons_of, records_in
from nnunet_fbp.scans.outputs import record_path

MEASUREMENTS = "measurements.csv"
_FAILED, _NOT_REACHED = "failed", "not reached"
# A column -> its key in a record's "adaptation"
_KERNEL = {
    "kernel_name": "kernel_name",
    "kernel_measured_in": "measured_in",
    "filter": "filter",
    "sigma_mm": "sigma_mm",
}
_FIRST, _LAST = ("case", "status", *_KERNEL), ("notes", "verdict", "reasons", "cut_organs")


def table_paths(folder: Path, part: int, parts: int) -> list[Path]:
    """Return the folder's table, and for one part of a run its own too."""
    return [folder / "summary.csv", *[folder / f"summary_part_{part}_of_{parts}.csv"] * (parts > 1)]


def write_summary(names: Sequence[str], failures: Mapping[str, str], organs: Sequence[str], tables: list[Path]) -> None:
    """Write the `table_paths` of a run of some cases. One with neither a record nor a failure was not reached."""
    folder = tables[0].parent
    with SoftFileLease(folder / ".summary.lock"):  # The parts of a run may end together.
        records = dict(sorted(records_in(folder)))
        measured = {name: record.get("measurements", {}) for name, record in records.items() if name not in failures}
        write_measurements(table_rows(measured), folder / MEASUREMENTS)
        rows = {name: _row(name, record) for name, record in records.items()}
        rows |= _unlabelled(folder)
        rows |= {name: {"case": name, "status": _NOT_REACHED} for name in names if name not in rows}
        rows |= {name: {"case": name, "status": _FAILED, "notes": why} for name, why in failures.items()}
        keys = dict.fromkeys([*(f"{organ}_ml" for organ in organs), *(key for row in rows.values() for key in row)])
        volumes, scores = ([key for key in keys if key.endswith(ending)] for ending in ("_ml", "_quality"))
        columns = [*_FIRST, *volumes, *_LAST, *scores]
        for path, cases in reversed(list(zip(tables, (sorted(rows), names), strict=False))):
            write_csv([columns, *(map(rows[name].get, columns) for name in cases)], path)


def is_summary(path: Path) -> bool:
    """Tell whether a file is such a table, and no one has added a column to it."""
    columns = next(csv.reader(path.read_text("utf-8-sig", "replace").splitlines()), []) if path.exists() else []
    is_known = (column in _FIRST + _LAST or column.endswith(("_ml", "_quality")) for column in columns)
    return tuple(columns[: len(_FIRST)]) == _FIRST and all(is_known)


def read_failures(folder: Path) -> dict[str, str]:
    """Return why each scan that a folder's tables list has no labels."""
    return {name: row["notes"] or "the run stopped before it" for name, row in _unlabelled(folder).items()}


def _row(name: str, record: Record) -> Json:
    organs = record.get("organs", {})
    return {
        "case": name,
        "status": "done",
        **{column: record["adaptation"].get(key) for column, key in _KERNEL.items()},
        **{f"{organ}_ml": ml for organ, ml in record["volumes_ml"].items()},
        "notes": "; ".join(filter(None, [record.get("unwritten"), *record["flags"]])),
        "verdict": record.get("verdict", "check"),
        "reasons": "; ".join(reasons_of(record)),
        "cut_organs": "; ".join(organ for organ, entry in organs.items() if entry["is_cut"]),
        **{f"{organ}_quality": entry["quality"] for organ, entry in organs.items()},
    }


def _unlabelled(folder: Path) -> dict[str, Json]:
    """Return the rows of the cases that failed or were not reached, unless a later table or record says otherwise."""
    rows: dict[str, tuple[int, Json]] = {}
    tables = *folder.glob("summary_part_*_of_*.csv"), *folder.glob("summary.csv")
    for path in sorted(tables, key=lambda path: path.stat().st_mtime_ns):
        written = path.stat().st_mtime_ns
        rows |= {row.get("case", ""): (written, row) for row in read_csv(path)}

    def still_holds(name: str, written: int, status: object) -> bool:
        if (record := record_path(folder, name)).exists():
            return status == _FAILED and record.stat().st_mtime_ns < written
        return status in (_FAILED, _NOT_REACHED)

    return {name: row for name, (written, row) in rows.items() if still_holds(name, written, row.get("status"))}
