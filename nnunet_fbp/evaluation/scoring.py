"""Scoring folders of predictions against a folder of labels."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from nnunet_fbp.batch import Failures
from nnunet_fbp.errors import FBPError
from nnunet_fbp.evaluation.metrics import METRICS, compare_masks
from nnunet_fbp.evaluation.statistics import mean_with_interval
from nnunet_fbp.files import Json, read_json, write_csv, write_json
from nnunet_fbp.predict.configuration import Labels
from nnunet_fbp.scans.cases import Case, find_cases, read_labels

_ALL = "all"
_STATES = {(True, True): "found", (False, True): "missed", (True, False): "spurious", (False, False): "absent"}


@dataclass(frozen=True)
class Evaluation:
    """One row for each method, case and organ."""

    rows: list[Json]

    @cached_property
    def _columns(self) -> dict[tuple[str, str], dict[str, dict[str, float]]]:
        """The value of each case, by organ and metric and then by method."""
        columns: dict[tuple[str, str], dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
        by_case = defaultdict(list)
        for row in self.rows:
            for metric in METRICS:
                columns[row["organ"], metric][row["method"]][row["case"]] = row[metric]
                by_case[metric, row["method"], row["case"]].append(row[metric])
        for (metric, method, case), values in by_case.items():
            columns[_ALL, metric][method][case] = mean_with_interval(values)["mean"]
        return columns

    @cached_property
    def summary(self) -> list[Json]:
        """Each mean with its interval, and how often the organ was missed or spurious."""
        states = Counter((row["method"], organ, row["state"]) for row in self.rows for organ in (row["organ"], _ALL))
        return [
            {"method": method, "organ": organ, "metric": metric}
            | {key: value for key, value in mean_with_interval(list(cases.values())).items() if key != "p"}
            | {state: states[method, organ, state] for state in ("missed", "spurious")}
            for (organ, metric), methods in self._columns.items()
            for method, cases in methods.items()
        ]

    @cached_property
    def tests(self) -> list[Json]:
        """The paired difference between each two methods."""
        return [
            {"method": b, "minus": a, "organ": organ, "metric": metric}
            | mean_with_interval([methods[b].get(case, np.nan) - value for case, value in methods[a].items()])
            for (organ, metric), methods in self._columns.items()
            for a, b in combinations(methods, 2)
        ]

    def describe(self) -> Iterator[str]:
        """Yield the Dice of each organ, and the tests of the mean Dice."""
        for row in self.summary:
            if row["metric"] == "dice" and row["cases"]:
                interval = f" ({row['low']:.3f} to {row['high']:.3f})" if row["cases"] > 1 else ""
                yield f"{row['organ']:20} {row['method']:20} Dice {row['mean']:.3f}{interval}, n = {row['cases']}"
        for row in self.tests:
            if (row["organ"], row["metric"]) == (_ALL, "dice"):
                yield f"{row['method']} minus {row['minus']}: {row['mean']:+.4f} in mean Dice, p = {row['p']:.2g}"

    def save(self, folder: Path) -> None:
        """Write the three tables as CSV, and together as JSON. What is undefined is left empty."""
        tables = {
            name: [{k: None if isinstance(v, float) and np.isnan(v) else v for k, v in row.items()} for row in rows]
            for name, rows in (("cases", self.rows), ("means", self.summary), ("tests", self.tests))
        }
        for name, rows in tables.items():
            write_csv([*(row.keys() for row in rows[:1]), *(row.values() for row in rows)], folder / f"{name}.csv")
        write_json({"format": "nnunet-fbp-evaluation", "version": 1, **tables}, folder / "evaluation.json")


def evaluate(labels: Path, predictions: Sequence[Path], failures: Failures, *, tolerance_mm: float = 2.0) -> Evaluation:
    """Score each method on the cases that all of them have. Two single files are matched whatever their names."""
    truths = find_cases(labels)
    resolved = [path.absolute() for path in predictions]
    root = os.path.commonpath([path.parent for path in resolved])
    methods = {str(path.relative_to(root)): {case.name: case for case in find_cases(path)} for path in resolved}
    if labels.is_file() and all(path.is_file() for path in predictions):
        methods = {method: {truths[0].name: next(iter(cases.values()))} for method, cases in methods.items()}
    described = [folder / "dataset.json" for folder in (labels, labels.parent, *predictions)]
    dataset = next((read_json(path) for path in described if path.is_file()), {})
    organs = Labels.from_dataset(dataset).organs if "labels" in dataset else None

    def score(case: Case) -> list[Json]:
        truth, rows = read_labels(case.sources[0].paths[0]).image, []
        for method, cases in methods.items():
            if case.name not in cases:
                raise FBPError(f"{method} has no prediction of this name.")
            found = read_labels(cases[case.name].sources[0].paths[0], truth).image
            scores = _score(found, truth, organs, dataset.get("labels", {}).get("ignore"), tolerance_mm)
            rows += [{"method": method, "case": case.name} | row for row in scores]
        return rows

    return Evaluation([row for rows in failures.each(truths, "Scoring", score).values() for row in rows])


def _score(
    found: sitk.Image,
    truth: sitk.Image,
    organs: dict[str, tuple[int, ...]] | None,
    ignore: int | None,
    tolerance_mm: float,
) -> Iterator[Json]:
    arrays = [sitk.GetArrayViewFromImage(image) for image in (found, truth)]
    if ignore is not None:
        arrays = [np.where(arrays[1] == ignore, 0, array) for array in arrays]
    extents = [(i + 1, box) for array in arrays for i, box in enumerate(ndimage.find_objects(array)) if box]
    for organ, values in (
        organs or {f"label {value}": (value,) for value, _ in sorted(extents, key=lambda e: e[0])}
    ).items():
        boxes = [box for value, box in extents if value in values] or [(slice(0, 0),) * 3]
        box = tuple(
            slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*boxes, strict=True)
        )
        ours, theirs = (np.isin(array[box], values) for array in arrays)
        state = _STATES[bool(ours.any()), bool(theirs.any())]
        yield {"organ": organ, "state": state} | compare_masks(ours, theirs, truth.GetSpacing()[::-1], tolerance_mm)
